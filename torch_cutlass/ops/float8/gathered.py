"""What FSDP2's all-gather brought of a weight, and the products' operands from it.

A graph or an autograd node that held these tensors would keep the whole weight on every rank. So
it holds a handle instead: a CPU tensor of ids, with which it asks for what was gathered last.
"""

import itertools
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ... import compat
from ...planner.launcher.scale_blocks import scale_shape
from .operands import FP8, GROUPS, STRAIGHT, TRANSPOSED, Operand
from .reuse import Quantize

_BY_ID: WeakValueDictionary[int, "Gathered"] = WeakValueDictionary()
_IDS = itertools.count()


class Gathered:
    """Of an (N, K) weight or a stack of them. It holds either `quantized` or `wide`."""

    def __init__(
        self, k_major: bool, quantize: Quantize, gather_wide: Callable[[], Tensor]
    ) -> None:
        self.k_major, self.quantize, self._gather_wide = k_major, quantize, gather_wide
        # The recipe, and the straight form's bytes and scales.
        self.quantized: tuple[str, Tensor, Tensor] | None = None
        # In the parameter's own layout.
        self.wide: Tensor | None = None
        _BY_ID[key := next(_IDS)] = self
        self.handle = torch.tensor([key], device="cpu")

    def values(self) -> Tensor:
        """In high precision. If it came in FP8, every rank must ask, since this gathers again."""
        if self.wide is None or not self.wide.untyped_storage().nbytes():
            if self.operand() is None:
                raise RuntimeError(
                    "FSDP2 has freed this gathered weight; read the layer's weight during a call, "
                    "or after unshard()"
                )
            self.wide, self.quantized = self._gather_wide(), None  # The reader may write to it.
        return self.wide

    def operand(self, recipe: str | None = None) -> Operand | None:
        """The straight form, if it is here and is of that recipe."""
        if self.quantized is None:
            return None
        held, values, scales = self.quantized
        if recipe not in (None, held) or not values.untyped_storage().nbytes():
            return None
        return values, scales


def _named_by(handles: Sequence[Tensor]) -> list[Gathered]:
    return [_BY_ID[key] for handle in handles for key in handle.tolist()]


def _is_traced(handle: Tensor) -> bool:
    """Then one op must stand for the work, which depends on what each all-gather brings."""
    return type(handle) is not Tensor or compat.has_recording_mode()


def _operand(
    handles: Sequence[Tensor], recipe: str, is_transposed: bool, must_own: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the weights, one below another: the values, the scales, and one handle for them all."""
    weights, handle = _named_by(handles), torch.cat(list(handles))
    parts = [] if is_transposed else [part for x in weights if (part := x.operand(recipe))]
    if len(parts) < len(weights):
        wide = [x.values() if x.k_major else x.values().mT for x in weights]
        forms = weights[0].quantize(wide, recipe, TRANSPOSED if is_transposed else STRAIGHT)
        pair = forms.transposed or forms.straight
        assert pair is not None
        return *pair, handle
    values, scales = map(torch.cat, zip(*parts, strict=True)) if must_own or parts[1:] else parts[0]
    return values.view(FP8), scales, handle


def operand_of(
    handles: Sequence[Tensor],
    recipe: str,
    is_transposed: bool,
    shape: Sequence[int],
    device: torch.device,
    after: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`shape` is the operand's. A compiler cannot move the call ahead of `after`."""
    if not _is_traced(handles[0]):
        return _operand(handles, recipe, is_transposed)
    results: tuple[Tensor, Tensor, Tensor] = torch.ops.cutlass_gathered.operand(
        after, handles, recipe, is_transposed, shape, device
    )
    return results


def values_of(handle: Tensor, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The parameter's `count` values. Only a traced call gets a copy."""
    if not _is_traced(handle):
        return _named_by([handle])[0].values()
    values: Tensor = torch.ops.cutlass_gathered.values(handle, count, dtype, device)
    return values


# A compiler reuses the memory of an op's results, so these give tensors of their own.
_LIBRARY = torch.library.Library("cutlass_gathered", "DEF")


def _define(schema: str, run: Callable[..., object], fake: Callable[..., object]) -> None:
    name = _LIBRARY.define(schema, tags=[torch.Tag.cudagraph_unsafe])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)


def _own_operand(
    _: Tensor | None, handles: list[Tensor], recipe: str, is_transposed: bool, *_rest: object
) -> tuple[Tensor, ...]:
    return tuple(x.contiguous() for x in _operand(handles, recipe, is_transposed, must_own=True))


def _blank_operand(
    _: Tensor | None,
    handles: list[Tensor],
    recipe: str,
    is_transposed: bool,
    shape: list[int],
    device: torch.device,
) -> tuple[Tensor, ...]:
    scales = *shape[:-2], *scale_shape(tuple(shape[-2:]), GROUPS[recipe][1])
    return (
        torch.empty(shape, dtype=FP8, device=device),
        torch.empty(scales, dtype=torch.float32, device=device),
        torch.cat(handles),
    )


_define(
    "operand(Tensor? after, Tensor[] handles, str recipe, bool is_transposed, SymInt[] shape, "
    "Device device) -> (Tensor, Tensor, Tensor)",
    _own_operand,
    _blank_operand,
)
_define(
    "values(Tensor handle, SymInt count, ScalarType dtype, Device device) -> Tensor",
    lambda handle, *_: _named_by([handle])[0].values().flatten().clone(),
    lambda _, count, dtype, device: torch.empty(count, dtype=dtype, device=device),
)
