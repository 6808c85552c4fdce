"""The rules of the grouped ops, whose axes depend on the ranks of their operands."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from ...compat import OpOverload
from ..dispatch.autocast import follow_autocast
from ..dispatch.describe import describe_by_sample
from .checks import ragged_axis

# The last axes of each argument that may be split. An operand of rank 2 has no "g".
_LETTERS = {"a": "gmk", "b": "gkn", "b_up": "gkn", "bias": "gn"}


def describe_grouped(op: OpOverload) -> None:
    """As `describe`, for an op whose first three arguments are the operands and `offs`."""
    describe_by_sample(op, _products, _splits)
    follow_autocast(op, addends=["bias"], kept=["weights"], unless="scale_a")


def _products(arguments: Mapping[str, Any]) -> int:
    """Counts the whole ragged axis, since the host does not know where the last group ends."""
    a, b, offs, *_ = arguments.values()
    index = arguments.get("index")
    rows = prod(a.shape[:-1]) if offs is None else a.shape[-2] if index is None else index.shape[0]
    count: int = rows * prod(b.shape[-2:])
    return count if arguments.get("b_up") is None else 2 * count


def _splits(
    tensors: Mapping[str, Any], activation: str | None, results: int
) -> Iterator[list[Any]]:
    """Every rank has all of `offs`, so neither the ragged axis nor its groups can be split."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if "scale_a" in tensors or "gate" in tensors:
        return
    ragged = ragged_axis(tensors["a"], tensors["b"])
    product = "mn" if ragged in ("m", "n") else "gmn"
    axes = {name: _LETTERS.get(name, "")[-len(x.shape) :] for name, x in tensors.items()}
    is_linear = activation is None and "b_up" not in tensors
    for letter in "gmnk" if ragged is None else "mnk".replace(ragged, ""):
        placements: dict[str, Any] = {
            name: Shard(own.index(letter)) if letter in own else Replicate()
            for name, own in axes.items()
        }
        if letter != "k":
            yield [*results * [Shard(product.index(letter))], *placements.values()]
        elif is_linear:
            if "bias" in placements:  # DTensor divides it among the ranks, so it counts once.
                placements["bias"] = Partial()
            yield [*results * [Partial()], *placements.values()]
