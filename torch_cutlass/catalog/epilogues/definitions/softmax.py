"""The terms of a softmax over each row, and the plain products that take them back.

All of these may stop at a limit that lies in device memory: see `Operation.has_limit`.
"""

from functools import partial

from ..graph import ACCUMULATOR, COLUMN, ROW, Epilogue, Input, Output
from ..nodes import ONE, PRODUCT, Node, apply, tanh, where
from ..operation import Operation
from .linear import LINEAR

# In place of the target's score. Being finite, it keeps 0 * inf out of the moment.
NO_SCORE = -1e30
# A term with a lower exponent is 0. This floor does the same for a bias of -inf.
LEAST_EXPONENT = -2000

_of_row = partial(Input, kind=COLUMN, dtype=ACCUMULATOR)
_shift, _scale, _gain = _of_row("shift"), _of_row("scale"), _of_row("gain")
_target, _classes = Input("target", COLUMN, "s32"), Input("classes", ROW, "s32")
_bias = Input("bias", ROW)


def _terms(score: Node, slope: Node, *inputs: Input) -> Epilogue:
    """`2 ** (score * scale - shift)`, without the target's own term.

    `out` also has the score's slope, which makes it the softmax's gradient but for a row's factor.
    """
    rival = where(apply("eq", _classes.node, _target.node), NO_SCORE, score)
    exponent = rival * _scale.node - _shift.node
    term = apply("exp2", exponent)
    moment = term * (apply("maximum", exponent, LEAST_EXPONENT) if inputs else exponent)
    reduced = partial(Output, kind=COLUMN, dtype=ACCUMULATOR, reduction="sum")
    return Epilogue(
        (_shift, _scale, _target, _classes, *inputs),
        (
            Output("out", term * slope, is_optional=True),
            reduced("best", rival, reduction="max"),
            reduced("mass", term),
            reduced("moment", moment, is_optional=True),
            reduced("total", score, is_optional=True),
        ),
    )


_biased = PRODUCT + _bias.node
_capped = tanh(_biased * _gain.node)

_limited = partial(Operation, is_derived=False, has_limit=True)
OPERATIONS = {
    "softmax_gemm": _limited(_terms(PRODUCT, ONE)),
    "biased_softmax_gemm": _limited(_terms(_biased, ONE, _bias)),
    "capped_softmax_gemm": _limited(_terms(_capped, 1 - _capped * _capped, _bias, _gain)),
    "limited_gemm": _limited(LINEAR, is_linear=True),
}
