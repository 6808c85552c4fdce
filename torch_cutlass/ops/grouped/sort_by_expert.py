"""`_sort_by_expert`: turns a router's choices into the rows of a grouped GEMM.

It is one opaque op, so that a compiled graph cannot depend on how its length is best sorted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.describe import describe_by_sample
from ..dispatch.library import declare, kernel
from ..dispatch.storage import check_storage

_SORT_BY_EXPERT = declare(
    "_sort_by_expert(Tensor expert_ids, int experts)"
    " -> (Tensor choices, Tensor sources, Tensor positions, Tensor offs)"
)


class Routing(NamedTuple):
    """Each of the (T, k) choices has a row. Those of no expert come after all the groups."""

    # Each row's choice, counted through all of them.
    choices: Tensor
    # Each row's token.
    sources: Tensor
    # Each choice's row, or -1 if it has no expert.
    positions: Tensor
    # Where each expert's rows end.
    offs: Tensor


def sort_by_expert(expert_ids: Tensor, experts: int) -> Routing:
    return Routing(*_SORT_BY_EXPERT(expert_ids, experts))


def _keys(expert_ids: Tensor, experts: int) -> Tensor:
    """The ids, with `experts` for any out of range. A radix sort makes a pass for each byte."""
    bounded = expert_ids.clamp(-1, experts).flatten()
    dtype = torch.uint8 if experts <= torch.iinfo(torch.uint8).max else torch.int16
    return torch.remainder(bounded, experts + 1, out=torch.empty_like(bounded, dtype=dtype))


@kernel(_SORT_BY_EXPERT, "CompositeExplicitAutograd")
def _sort(expert_ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    check_storage("nn.Experts", expert_ids=expert_ids)
    device = expert_ids.device
    keys, choices = _keys(expert_ids, experts).sort(stable=True)
    every_expert = torch.arange(experts, dtype=keys.dtype, device=device)
    offs = torch.searchsorted(keys, every_expert, right=True, out_int32=True)
    rows = torch.arange(len(keys), dtype=torch.int32, device=device)
    positions = rows.new_empty(expert_ids.shape)
    positions.view(-1).scatter_(0, choices, rows.masked_fill_(keys == experts, -1))
    sources = torch.floor_divide(choices, expert_ids.shape[1], out=rows)
    return choices, sources, positions, offs


@kernel(_SORT_BY_EXPERT, "Meta")
def _fake(expert_ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    rows = (expert_ids.numel(),)
    indices = (
        expert_ids.new_empty(x, dtype=torch.int32) for x in (rows, expert_ids.shape, (experts,))
    )
    return expert_ids.new_empty(rows, dtype=torch.int64), *indices


describe_by_sample(_SORT_BY_EXPERT)
