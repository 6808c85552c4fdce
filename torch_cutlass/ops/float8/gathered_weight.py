"""The tensor that stands for an FP8 layer's weight while FSDP2 has it gathered."""

from collections.abc import Sequence
from copy import deepcopy
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from ... import compat
from .gathered import values_of

_aten = torch.ops.aten
# They read no values. FSDP2 calls some of them on one rank only.
_FACTORIES = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones, _aten.new_full),
}


class Whole(NamedTuple):
    """The parameter, of which a `GatheredWeight` may be a view."""

    shape: tuple[int, ...]
    # Whether its last axes are (N, K), and not the reverse.
    k_major: bool
    dtype: torch.dtype
    device: torch.device


class GatheredWeight(Tensor):
    """FP8 products take what was gathered. Any other op gets the exact, high-precision values.

    It has no memory of its own, and nor has a view of it. So what autograd saves of it is freed,
    and gathered again, with the parameter.
    """

    handle: Tensor
    whole: Whole

    def __new__(
        cls,
        handle: Tensor,
        whole: Whole,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int = 0,
    ) -> "GatheredWeight":
        self: GatheredWeight = compat.make_wrapper_subclass(
            cls, shape, strides, offset, dtype=whole.dtype, device=whole.device
        )
        self.handle, self.whole = handle, whole
        return self

    def is_operand(self) -> bool:
        """Whether it is the whole parameter, with N and K last."""
        shape, k_major, _, _ = self.whole
        axes = [(size, prod(shape[i + 1 :])) for i, size in enumerate(shape)]
        expected = axes if k_major else [*axes[:-2], axes[-1], axes[-2]]
        return list(zip(self.shape, self.stride(), strict=True)) == expected

    def _laid_over(self, memory: Tensor) -> Tensor:
        return memory.as_strided(self.shape, self.stride(), self.storage_offset())

    def _values(self) -> Tensor:
        shape, _, dtype, device = self.whole
        return self._laid_over(values_of(self.handle, prod(shape), dtype, device))

    def _blank(self, device: torch.device | str) -> Tensor:
        return self._laid_over(torch.empty(prod(self.whole.shape), dtype=self.dtype, device=device))

    def _alias(self, like: Any) -> "GatheredWeight":
        layout = like.shape, like.stride(), like.storage_offset()
        # Autograd gives a view its base's version counter, which an inference tensor cannot take.
        with torch.inference_mode(self.is_inference()):
            return GatheredWeight(self.handle, self.whole, *layout)

    @classmethod
    @compat.hidden_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if op is _aten.detach.default:
            return first._alias(first)
        # Inference mode hands over composite ops, which may or may not be views.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(first, cls):
            if op.overloadpacket in _FACTORIES:
                return op(first._blank(first.device), *args[1:], **kwargs)
            if op.is_view and op is not _aten.view.dtype:
                views = op(first._blank("meta"), *args[1:], **kwargs)
                is_one = isinstance(views, Tensor)
                return first._alias(views) if is_one else [first._alias(x) for x in views]
            if compat.schema_of(op).is_mutable and type(first.handle) is not Tensor:
                raise RuntimeError("compiled code cannot write to a weight that FSDP2 has gathered")
        given: Any = map_aggregate(
            (args, kwargs), lambda x: x._values() if isinstance(x, cls) else x
        )
        return op(*given[0], **given[1])

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Whole, int]]:
        return ["handle"], (self.whole, int(self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> "GatheredWeight":
        return GatheredWeight(inner["handle"], context[0], shape, strides, context[1])

    def _stable_hash_for_caching(self) -> str:
        """For AOTAutograd's cache."""
        return repr((self.shape, self.stride(), self.requires_grad, self.__tensor_flatten__()))

    def _plain(self) -> Tensor:
        values = self._values().detach()
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(values, self.requires_grad) if is_parameter else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return deepcopy(self._plain(), memo)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._values().copy_(values.detach())

    def data_ptr(self) -> int:
        """For a kernel that is no op, such as Triton's."""
        return self._values().data_ptr()

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={tuple(self.shape)}, dtype={self.dtype})"
