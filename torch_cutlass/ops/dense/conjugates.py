"""Lets `gemm`, `gemm_` and `linear` read conjugated views in place.

PyTorch's fallback would copy such a view, and the launcher cannot see its bit. So the kernels on
the Conjugate key pass what the views hold to two private ops, which take the bits as arguments.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import Tensor

from ...catalog.dtypes import COMPLEX_TYPES
from ...compat import OpOverload, dispatch_below_autograd, dispatch_below_in_place
from ...planner.views import View
from ..dispatch.autograd import differentiate_as
from ..dispatch.describe import describe
from ..dispatch.library import declare, implement, kernel
from ..dispatch.storage import check_storage
from . import gemm, gemm_in_place, linear

_KEYWORDS = "float alpha=1., float beta=1., bool conjugate_a=False, bool conjugate_b=False"
CONJUGATE_GEMM = declare(
    f"_conjugate_gemm(Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, *, {_KEYWORDS})"
    " -> Tensor"
)
CONJUGATE_GEMM_IN_PLACE = declare(
    f"_conjugate_gemm_(Tensor(a!) out, Tensor a, Tensor b, *, {_KEYWORDS}) -> ()"
)
_PLAIN: dict[str, Any] = {"activation": None, "out_dtype": None}


def _stored(x: Tensor) -> Tensor:
    return x.conj() if x.is_conj() else x


@kernel(gemm.GEMM, "Conjugate")
def _gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    **others: Any,
) -> Any:
    if others:  # Complex operands take only their defaults, so check them.
        gemm.check(a, b, bias, c, alpha, beta, **_PLAIN | others)
    check_storage("gemm", bias=bias, c=c)
    bits = {"conjugate_a": a.is_conj(), "conjugate_b": b.is_conj()}
    with dispatch_below_autograd():
        addends = (x if x is None else x.resolve_conj() for x in (bias, c))
        return CONJUGATE_GEMM(_stored(a), _stored(b), *addends, alpha=alpha, beta=beta, **bits)


@kernel(linear.LINEAR, "Conjugate")
def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Any:
    linear.check(x, weight, bias, activation)
    with dispatch_below_autograd():
        return _gemm(x, weight.t(), c=bias)


@kernel(gemm_in_place.GEMM_IN_PLACE, "Conjugate")
def _gemm_in_place(out: Tensor, a: Tensor, b: Tensor, **scalars: float) -> None:
    """A conjugated `out` holds the product of the conjugates, since the scalars are real."""
    bits = {f"conjugate_{name}": x.is_conj() != out.is_conj() for name, x in (("a", a), ("b", b))}
    with dispatch_below_in_place():
        CONJUGATE_GEMM_IN_PLACE(_stored(out), _stored(a), _stored(b), **scalars, **bits)


def _public(
    a: Any, b: Any, conjugate_a: bool = False, conjugate_b: bool = False, **others: Any
) -> dict[str, Any]:
    """The arguments of the public op, as tensors or as the planner's views."""
    return {"a": _conjugated(a, conjugate_a), "b": _conjugated(b, conjugate_b), **others}


def _conjugated(x: Tensor | View, is_wanted: bool) -> Tensor | View:
    if not is_wanted:
        return x
    if isinstance(x, View):
        return replace(x, is_conjugate=x.dtype.name in COMPLEX_TYPES)
    return x.conj()


def _implement(op: OpOverload, public: ModuleType, **fixed: Any) -> None:
    """By the functions of the `public` op, whose other arguments are `fixed`."""
    implement(
        op,
        lambda conjugate_a, conjugate_b, **arguments: public.check(**arguments, **fixed),
        lambda **arguments: public.reference(**_public(**arguments), **fixed),
        lambda **arguments: public.problem(**_public(**arguments), **fixed),
    )


def _as_gemm(**arguments: Any) -> Tensor:
    return gemm.gemm(**_public(**arguments))


_implement(CONJUGATE_GEMM, gemm, **_PLAIN)
differentiate_as(CONJUGATE_GEMM, _as_gemm)
describe(CONJUGATE_GEMM, "...mk, ...kn, +n, +...mn -> ...mn", general=_as_gemm)

_implement(CONJUGATE_GEMM_IN_PLACE, gemm_in_place)
gemm_in_place.track_writes(CONJUGATE_GEMM_IN_PLACE)
describe(CONJUGATE_GEMM_IN_PLACE, "+...mn, ...mk, ...kn ->")
