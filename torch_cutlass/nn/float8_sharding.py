"""Has FSDP2 gather the weights of FP8 layers and experts in FP8, with the bits of one process.

The sharded parameters stay as they are, and only the gathered one is a `GatheredWeight`. What an
all-gather carries depends on nothing that could differ between ranks.

A block's scale serves both forms, so "block" sends FP8 each time. The transposed form of "row" has
other values, whose scales span the shards and the layers that a rank happens to merge. Sending both
forms would save nothing, so it sends FP8 only for a forward pass after which it is resharded.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from .. import compat
from ..catalog.quantized import SCALE_BLOCK
from ..compat import ShardedParameter
from ..ops.dispatch.imports import after_import
from ..ops.float8.gathered import Gathered
from ..ops.float8.gathered_weight import GatheredWeight, Whole
from ..ops.float8.operands import STRAIGHT, Operand, of_weights
from ..ops.grouped.float8_passes import of_stack
from ..runtime.dtypes import FLOAT_DTYPES
from .experts import RECIPE
from .float8_linear import Float8Layer

# Where FSDP2's record of a parameter holds ours, from the model's first call on.
_EXTENSION = "cutlass_extension"


def _recipe_of(module: nn.Module, name: str) -> str | None:
    """If FP8 products take that parameter."""
    if isinstance(module, Float8Layer):
        return module.recipe if name == "weight" else None
    return vars(module).get(RECIPE) if name in ("gate_up_proj", "down_proj") else None


def _is_k_major(module: nn.Module) -> bool:
    is_layer = isinstance(module, Float8Layer)
    return bool(module.k_major) if is_layer else not getattr(module, "is_transposed", False)


def _why_wide(weight: ShardedParameter) -> str | None:
    recipe, k_major = _recipe_of(weight.module, weight.name), _is_k_major(weight.module)
    if len(weight.modules) > 1:
        return "it is tied"
    if recipe is None:
        return "no FP8 product takes it"
    shape, dtype = weight.shape, weight.gathered_dtype
    causes = {
        "it has only one shard": weight.shards == 1,
        "it is offloaded": weight.is_offloaded,
        "it is not a plain dense parameter": type(weight.local) is not Tensor,
        f"it is gathered as {dtype}": dtype not in FLOAT_DTYPES,
        "its shards are not equal parts of its first axis": weight.axis or shape[0] % weight.shards,
        "it is resharded to fewer ranks": weight.reshards_to_fewer,
    }
    if recipe == "row":
        causes["one gather serves backward too, which needs other scales"] = not weight.reshards
    if len(shape) > 2:
        causes["it is split by expert parallelism too"] = weight.is_distributed
    elif recipe == "row":
        causes["the scales of a Conv1D's rows span the shards"] = not k_major
    else:  # A block might then span merged layers.
        outputs = shape[0 if k_major else 1]
        causes[f"its outputs are no multiple of {SCALE_BLOCK}"] = outputs % SCALE_BLOCK
    return next((cause for cause, holds in causes.items() if holds), None)


def _quantized(x: Tensor, recipe: str) -> Operand:
    pair = (of_weights if x.dim() == 2 else of_stack)([x], recipe, STRAIGHT).straight
    assert pair is not None
    return pair


def _most_blocks(rows: int) -> int:
    """How many rows of blocks a shard may touch."""
    return (rows + 2 * (SCALE_BLOCK - 1)) // SCALE_BLOCK


def _in_shared_blocks(shard: Tensor, mesh: Any) -> Operand:
    """Of a shard whose first or last blocks lie partly on other ranks, with all that it may touch.

    The shard is put in its place among zeros. In a shared block, a spare row then takes the maximum
    over all ranks, which gives the block its scale.
    """
    rows, columns = shard.shape
    first, start = divmod(mesh.get_local_rank() * rows, SCALE_BLOCK)
    count, end = _most_blocks(rows), start + rows
    padded = functional.pad(shard, (0, -columns % SCALE_BLOCK, start, count * SCALE_BLOCK - end))
    blocks = padded.view(count, SCALE_BLOCK, -1, SCALE_BLOCK)
    down = mesh.size() * rows // SCALE_BLOCK + count
    maxima = shard.new_zeros(down, blocks.shape[2], dtype=torch.float32)
    maxima[first : first + count] = blocks.abs().amax((1, 3))
    # As integers, the bits of sizes keep their order, and NaN is the largest.
    bits = maxima.abs_().view(torch.int32)
    distributed.all_reduce(bits, distributed.ReduceOp.MAX, mesh.get_group())
    if start:
        blocks[0, 0, :, 0] = maxima[first]
    if end % SCALE_BLOCK:
        blocks[end // SCALE_BLOCK, -1, :, 0] = maxima[first + end // SCALE_BLOCK]
    values, scales = _quantized(padded, "block")
    return values[start:end, :columns], scales


class _Extension:
    """FSDP2's two hooks for one parameter, and what they share."""

    def __init__(self, weight: ShardedParameter) -> None:
        self._weight = weight
        self._is_stack = len(weight.shape) > 2
        quantize = of_stack if self._is_stack else of_weights
        self._gathered = Gathered(_is_k_major(weight.module), quantize, self._gather_again)
        # FSDP2 frees the storages of this very list when it reshards.
        self._extras: list[Tensor] = []
        self._was_read = False

    def why_wide(self) -> str | None:
        if self._was_read:
            return "something reads it in high precision"
        return _why_wide(self._weight)

    def _recipe(self) -> str | None:
        """Of this all-gather. After the user's own `unshard()`, any rank may read the weight."""
        weight = self._weight
        if weight.phase == "IDLE" or self.why_wide():
            return None
        recipe = _recipe_of(weight.module, weight.name)
        is_for_forward = weight.phase == "FORWARD" and not compat.is_in_backward()
        return recipe if recipe == "block" or is_for_forward else None

    def _shard(self) -> Tensor:
        return self._weight.local.detach().to(self._weight.gathered_dtype)

    def _shares_blocks(self, recipe: str) -> bool:
        is_ragged = len(self._weight.local) % SCALE_BLOCK > 0
        return recipe == "block" and is_ragged and not self._is_stack

    def fsdp_pre_all_gather(
        self, mesh: Any, size: object, stride: object, module: object, policy: object
    ) -> tuple[tuple[Tensor, ...], str | None]:
        self._weight.forget_outputs()
        self._extras.clear()
        shard, recipe = self._shard(), self._recipe()
        if recipe is None:
            return (shard.contiguous(),), None
        if self._is_stack:  # A shard has whole experts.
            values, scales = _quantized(shard if self._gathered.k_major else shard.mT, recipe)
        elif self._shares_blocks(recipe):
            values, scales = _in_shared_blocks(shard, mesh)
        else:
            values, scales = _quantized(shard, recipe)
        return (values.view(torch.uint8).contiguous(), scales.contiguous()), recipe

    def fsdp_post_all_gather(
        self,
        outputs: tuple[Tensor, ...],
        recipe: str | None,
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]] | None:
        gathered = self._gathered
        if recipe is None:
            gathered.wide, gathered.quantized = outputs[0], None
        else:
            values, scales = outputs
            if self._shares_blocks(recipe):
                scales = scales.index_select(0, self._scale_rows)
            if not (gathered.k_major or self._is_stack):
                values, scales = values.mT, scales.mT
            gathered.wide, gathered.quantized = None, (recipe, values, scales)
        if out is not None:
            return None
        whole = Whole(tuple(self._weight.shape), gathered.k_major, dtype, outputs[0].device)
        strides = torch.empty(whole.shape, device="meta").stride()
        return GatheredWeight(gathered.handle, whole, whole.shape, strides), self._extras

    @cached_property
    def _scale_rows(self) -> Tensor:
        """Where each row of blocks has its scales, among those of the rank on which it starts."""
        rows, total = len(self._weight.local), self._weight.shape[0]
        blocks = torch.arange(-(-total // SCALE_BLOCK), device=self._weight.local.device)
        ranks = blocks * SCALE_BLOCK // rows
        return ranks * _most_blocks(rows) + blocks - ranks * rows // SCALE_BLOCK

    def _gather_again(self) -> Tensor:
        """All ranks get here, so all gather it in high precision from now on."""
        shard, mesh = self._shard().contiguous(), self._weight.mesh
        whole = shard.new_empty(self._weight.shape)
        distributed.all_gather(list(whole.split(len(shard))), shard, mesh.get_group())
        self._extras.append(whole)
        self._was_read = True
        return whole


def _extend(weight: ShardedParameter) -> None:
    if not _why_wide(weight):
        extension = weight.notes[_EXTENSION] = _Extension(weight)
        weight.extend(extension.fsdp_pre_all_gather, extension.fsdp_post_all_gather)


def how_gathered(model: nn.Module) -> dict[nn.Module, str]:
    """What FSDP2 does with the weights of each sharded FP8 module, for the report."""
    found: dict[nn.Module, dict[str, str]] = {}
    for weight in compat.sharded_parameters(model):
        if any(_recipe_of(x, weight.name) for x in weight.modules):
            extension = weight.notes.get(_EXTENSION)
            reason = extension.why_wide() if extension else _why_wide(weight)
            if weight.was_called and not (reason or extension):
                reason = "it was not fit for FP8 when the model first ran"
            if reason:
                how = f"in high precision, as {reason}"
            elif _recipe_of(weight.module, weight.name) == "row":
                how = "in FP8 for forward, and in high precision for backward"
            else:
                how = "in FP8"
            for module in weight.modules:
                found.setdefault(module, {})[weight.name] = how
    return {module: _described(ways) for module, ways in found.items()}


def _described(ways: dict[str, str]) -> str:
    named = ways if len(set(ways.values())) > 1 else dict.fromkeys(["it"], *set(ways.values()))
    return "; ".join(f"FSDP2 gathers {name} {how}" for name, how in named.items())


after_import(compat.FSDP, lambda: compat.before_fsdp_gathers(_extend))
