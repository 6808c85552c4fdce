"""The DTensor rule of every op: each mesh axis may split any one of the op's axes."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from ..library import by_name
from .axes import Axes, Label, LabelledCall


def shard(axes: Axes) -> None:
    def strategy(schema: OpSchema) -> OpStrategy:
        arguments = by_name(axes.op, schema.args_schema, schema.kwargs_schema)
        return expand_to_full_mesh_op_strategy(
            schema.get_mesh_from_args(),
            schema,
            [list(placements) for placements in _choices(axes, arguments)],
            input_index=len(axes.results),
            inplace_op=bool(axes.written),
        )

    # DTensor caches its choice by these keywords. `register_sharding` would name only integers,
    # and so reuse a partial sum for a call with an activation.
    keywords = [x.name for x in axes.op._schema.arguments if x.kwarg_only]
    keywords = [name for name in keywords if name not in ("alpha", "beta")]
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
        axes.op, strategy, RuntimeSchemaInfo(static_kwargkey=keywords or None)
    )


def _choices(axes: Axes, arguments: Mapping[str, Any]) -> Iterator[list[Placement]]:
    """For one mesh axis, the placements of the results and then of the tensor arguments."""
    call = axes.label(arguments)
    yield [Replicate()] * (len(call.results) + len(call.operands))
    product = call.results[0] if call.results else call.operands[axes.written[0]]
    for label in call.sizes:
        is_summed = label not in product
        if not is_summed or _may_stay_partial(axes, arguments):
            yield [
                *(Shard(x.index(label)) if label in x else Partial() for x in call.results),
                *(
                    # DTensor divides a replicated addend among the ranks, so it counts once.
                    Partial()
                    if is_summed and name in axes.addends
                    else _split(call, label, name, arguments[name])
                    for name in call.operands
                ),
            ]


def _may_stay_partial(axes: Axes, arguments: Mapping[str, Any]) -> bool:
    if axes.activated and arguments["activation"] is not None:
        return False
    divided = (arguments[name] for name in axes.addends if name not in axes.written)
    return all(x is None or x.tensor_meta.dtype.is_floating_point for x in divided)


def _split(call: LabelledCall, label: Label, name: str, operand: OpStrategy) -> Placement:
    """Shards the operand on the axis with this label, unless it is broadcast along it."""
    labels = call.operands[name]
    if label in labels and operand.shape[labels.index(label)] == call.sizes[label]:
        return Shard(labels.index(label))
    return Replicate()
