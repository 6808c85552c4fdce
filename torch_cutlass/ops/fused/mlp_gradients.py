"""The ops that take a gradient `a @ b` back through an MLP's activation or gate.

`_activation_grad` is `(a @ b) * act'(pre)`, and `_activation_bias_grad` adds its row sum.
`_gate_grad` gives the gradients of `act(gate) * up`.
"""

from typing import Any

from torch import Tensor

from ...catalog.operations import OPERATIONS
from ...compat import OpOverload, name_of
from ...planner.problem import Problem
from ...planner.views import View
from ..dense.gemm import gemm
from ..dispatch.arithmetic import wide_product, widened
from ..dispatch.autograd import differentiate_as
from ..dispatch.checks import Checks
from ..dispatch.describe import describe
from ..dispatch.epilogues import run_epilogue
from ..dispatch.library import Result, declare, implement, returned
from .epilogue_call import output_shape

_ARGUMENTS = "Tensor a, Tensor b, Tensor pre, *, str activation"
ACTIVATION_GRAD = declare(f"_activation_grad({_ARGUMENTS}) -> Tensor")
ACTIVATION_BIAS_GRAD = declare(f"_activation_bias_grad({_ARGUMENTS}) -> (Tensor, Tensor)")
GATE_GRAD = declare(
    "_gate_grad(Tensor a, Tensor b, Tensor gate, Tensor up, *, str activation)"
    " -> (Tensor grad_gate, Tensor grad_up)"
)
# The input of the epilogue that each saved tensor is.
_PORTS = {"pre": "pre", "gate": "pre", "up": "pre_up"}


def _install(op: OpOverload, operation: str, *wanted: str) -> None:
    epilogue, checks = OPERATIONS[operation].epilogue, Checks(name_of(op))
    outputs = [x for x in epilogue.outputs if not x.is_optional or x.name in wanted]

    def check(a: Tensor, b: Tensor, activation: str, **saved: Tensor) -> list[Result]:
        checks.operands(a=a, b=b, **saved)
        shape = checks.product(a, b)
        for name, tensor in saved.items():
            checks.exact_shape(name, tensor, shape, "the product's")
        checks.activation(activation, a)
        if wanted and b.dim() == 1:
            checks.fail("b is a vector, but must be (..., K, N)")
        return [Result(output_shape(port, shape), a.dtype) for port in outputs]

    def reference(a: Tensor, b: Tensor, activation: str, **saved: Tensor) -> list[Tensor]:
        inputs = {_PORTS[name]: widened(x) for name, x in saved.items()}
        return run_epilogue(epilogue, [wide_product(a, b)], inputs, activation, wanted)

    def composed(a: Tensor, b: Tensor, activation: str, **saved: Tensor) -> Any:
        inputs = {_PORTS[name]: x for name, x in saved.items()}
        return returned(run_epilogue(epilogue, [gemm(a, b)], inputs, activation, wanted))

    def problem(a: View, b: View, activation: str, **saved: View) -> Problem:
        inputs = {_PORTS[name]: x for name, x in saved.items()}
        return Problem(
            operation, a, b, a.dtype, inputs=inputs, wanted=wanted, activation=activation
        )

    implement(op, check, reference, problem)
    differentiate_as(op, composed)


def _with_sum(**arguments: Any) -> tuple[Tensor, Tensor]:
    grad = ACTIVATION_GRAD(**arguments)
    # Without its dtype, autocast would widen the sum.
    return grad, grad.unsqueeze(0).sum(tuple(range(grad.dim())), dtype=grad.dtype)


_install(ACTIVATION_GRAD, "activation_grad")
describe(ACTIVATION_GRAD, "...mk, ...kn, ...mn -> ...mn")

_install(ACTIVATION_BIAS_GRAD, "activation_grad", "sums_rows")
describe(ACTIVATION_BIAS_GRAD, "...mk, ...kn, ...mn -> ...mn, n", general=_with_sum)

_install(GATE_GRAD, "gate_grad")
describe(GATE_GRAD, "...mk, ...kn, ...mn, ...mn -> ...mn, ...mn")
