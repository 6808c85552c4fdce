"""Arguments that have no derivative. Asking for one raises, where autograd would give zeros."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ...compat import DispatchKeySet, OpOverload, may_be_fake, name_of, schema_of
from .autograd import Context, Gradients, below_autograd, differentiate, recorder
from .library import declare, kernel

# A compiler traces the backward pass even if it will never run. This op raises only if it does.
_NO_GRADIENT = declare(
    "_no_gradient(Tensor grad, SymInt[] shape, ScalarType dtype, str message) -> Tensor"
)

_Form = tuple[Sequence[int], torch.dtype]


@kernel(_NO_GRADIENT, "Meta")
def _fake(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


@kernel(_NO_GRADIENT, "CompositeExplicitAutograd")
def _raise(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> NoReturn:
    raise RuntimeError(message)


class Constants(NamedTuple):
    """Tensor arguments of an op that it cannot be differentiated for."""

    op: str
    names: Sequence[str]
    advice: str

    @staticmethod
    def form(x: Tensor | None) -> _Form | None:
        return None if x is None else (x.shape, x.dtype)

    def gradients(
        self, grad: Tensor, needs: Iterable[bool], forms: Iterable[_Form | None]
    ) -> Gradients:
        """What `backward` returns for these arguments, if it may return."""
        refuse = _NO_GRADIENT if may_be_fake(grad) else _raise
        return tuple(
            refuse(grad, *form, self._message(name)) if needed and form else None
            for name, needed, form in zip(self.names, needs, forms, strict=False)
        )

    def refuse_tangents(self, tangents: Iterable[Tensor | None]) -> None:
        for name, tangent in zip(self.names, tangents, strict=False):
            if tangent is not None:
                raise RuntimeError(self._message(name))

    def _message(self, name: str) -> str:
        return f"cutlass.{self.op}: {name} has no gradient, but one is required; {self.advice}"


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        call: tuple[Constants, OpOverload, DispatchKeySet, dict[str, Any]],
        *tensors: Tensor | None,
    ) -> Any:
        ctx.constants, op, keyset, keywords = call
        ctx.forms = [Constants.form(x) for x in tensors]
        ctx.set_materialize_grads(False)
        return below_autograd(op, keyset, *tensors, **keywords)

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.constants.gradients(grad, ctx.needs_input_grad[1:], ctx.forms)

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Tensor | None) -> None:
        ctx.constants.refuse_tangents(tangents)


_record = recorder(NoGradient)


def refusal(op: OpOverload, advice: str) -> Callable[..., Any]:
    """Records a call of an op with one result, whose positional arguments are all tensors."""
    constants = Constants(name_of(op), [x.name for x in schema_of(op).arguments], advice)
    return lambda keyset, *xs, **keywords: _record((constants, op, keyset, keywords), *xs)


def refuse_gradients(op: OpOverload, advice: str) -> None:
    differentiate(op, refusal(op, advice))
