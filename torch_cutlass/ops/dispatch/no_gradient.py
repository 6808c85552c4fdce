"""Arguments that have no derivative. Asking for one raises, where autograd would give zeros."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ...compat import OpOverload, may_be_fake, name_of, schema_of
from .derivatives import Derivatives, record_by
from .library import declare, kernel

# A compiler traces the backward pass even if it will never run. This op raises only if it does.
_NO_GRADIENT = declare(
    "_no_gradient(Tensor grad, SymInt[] shape, ScalarType dtype, str message) -> Tensor"
)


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

    def gradient(self, grad: Tensor, name: str, x: Tensor) -> Tensor:
        """What `backward` returns for this argument, if it may return."""
        refuse: Callable[..., Tensor] = _NO_GRADIENT if may_be_fake(grad) else _raise
        return refuse(grad, x.shape, x.dtype, self._message(name))

    def gradients(self, grad: Tensor, needs: Collection[str], /, **arguments: Any) -> Derivatives:
        return {x: self.gradient(grad, x, arguments[x]) for x in self.names if x in needs}

    def refuse_tangents(self, _out: Tensor, tangents: Derivatives, /, **_: Any) -> None:
        for name in self.names:
            if name in tangents:
                raise RuntimeError(self._message(name))

    def _message(self, name: str) -> str:
        return f"cutlass.{self.op}: {name} has no gradient, but one is required; {self.advice}"


def refusal(op: OpOverload, advice: str, public_name: str | None = None) -> Callable[..., Any]:
    """A `record` for an op that has no derivative at all."""
    names = [x.name for x in schema_of(op).arguments]
    constants = Constants(public_name or name_of(op), names, advice)
    return record_by(op, constants.gradients, constants.refuse_tangents)
