"""A gate, and the gradients of a gate and of an activation, whose own gradient is the product."""

from functools import partial

from ..derivative import gradients
from ..graph import MATRIX, RESULT, ROW, Epilogue, Input, Output
from ..nodes import PRODUCT, UP_PRODUCT, Node, activate, narrow
from ..operation import Operation


def _gated(gate: Node, up: Node) -> Node:
    return activate(gate) * up


_product, _up_product = narrow(PRODUCT), narrow(UP_PRODUCT)
GATE = Epilogue(
    (),
    (
        Output("out", _gated(_product, _up_product), dtype=RESULT),
        Output("pre", _product, dtype=RESULT, is_optional=True),
        Output("pre_up", _up_product, dtype=RESULT, is_optional=True),
    ),
)

_pre, _pre_up = Input("pre", MATRIX), Input("pre_up", MATRIX)
_grad = narrow(*gradients([(activate(_pre.node), _product)], [_pre.node]))
# The sum is the gradient of the bias.
ACTIVATION_GRAD = Epilogue(
    (_pre,),
    (Output("out", _grad), Output("sums_rows", _grad, ROW, reduction="sum", is_optional=True)),
)

_saved = [_pre.node, _pre_up.node]
_grad_gate, _grad_up = gradients([(_gated(*_saved), _product)], _saved)
GATE_GRAD = Epilogue((_pre, _pre_up), (Output("out", _grad_gate), Output("out_up", _grad_up)))

_by_hand = partial(Operation, is_derived=False)
OPERATIONS = {
    "gated_gemm": _by_hand(GATE, has_groups=True),
    "activation_grad": _by_hand(ACTIVATION_GRAD),
    "gate_grad": _by_hand(GATE_GRAD, has_groups=True),
}
