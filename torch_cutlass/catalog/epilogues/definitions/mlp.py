"""A gate, and the gradients of a gate and of an activation, whose own gradient is the product."""

from functools import partial

from ..derivative import gradients
from ..graph import ACCUMULATOR, COLUMN, MATRIX, RESULT, ROW, Epilogue, Input, Output
from ..nodes import PRODUCT, UP_PRODUCT, Node, activate, narrow
from ..operation import Operation


def _gated(gate: Node, up: Node) -> Node:
    return activate(gate) * up


_bias, _bias_up = (Input(name, ROW, is_optional=True) for name in ("bias", "bias_up"))
_gate, _up = narrow(PRODUCT + _bias.node), narrow(UP_PRODUCT + _bias_up.node)
GATE = Epilogue(
    (_bias, _bias_up),
    (
        Output("out", _gated(_gate, _up), dtype=RESULT),
        Output("pre", _gate, dtype=RESULT, is_optional=True),
        Output("pre_up", _up, dtype=RESULT, is_optional=True),
    ),
)

_product = narrow(PRODUCT)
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
# `hidden` is the factor of the down weight's gradient, which so need not be saved.
_hidden = _gated(*_saved)
RECOMPUTING_GATE_GRAD = Epilogue(GATE_GRAD.inputs, (*GATE_GRAD.outputs, Output("hidden", _hidden)))

# The same for an expert, whose output each row's routing weight scales. `dots` is that weight's
# gradient, so the expert's output need not be saved either.
_weight = Input("weight", COLUMN, ACCUMULATOR)
_routed_gate, _routed_up = gradients([(_hidden, _product * _weight.node)], _saved)
ROUTED_GATE_GRAD = Epilogue(
    (_pre, _pre_up, _weight),
    (
        Output("out", _routed_gate),
        Output("out_up", _routed_up),
        Output("dots", _product * _hidden, COLUMN, ACCUMULATOR, reduction="sum"),
        Output("hidden", _hidden * _weight.node),
    ),
)

_by_hand = partial(Operation, is_derived=False)
OPERATIONS = {
    "gated_gemm": _by_hand(GATE, has_groups=True),
    "activation_grad": _by_hand(ACTIVATION_GRAD),
    "gate_grad": _by_hand(GATE_GRAD),
    "recomputing_gate_grad": _by_hand(RECOMPUTING_GATE_GRAD),
    "grouped_gate_grad": _by_hand(ROUTED_GATE_GRAD, "grouped", is_grouped=True),
}
