"""The DTensor rule of every op: each mesh axis may split any one of the op's axes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from ...catalog.quantized import SCALE_BLOCK, WEIGHT_GROUPS
from ...compat import OpOverload, dtensor, register_strategy, schema_of
from .axes import Axes, Label, LabelledCall, Labels
from .library import by_name
from .microscaling import MICROSCALE_DTYPES


def shard(axes: Axes) -> None:
    # The tensors come first, and any other positional argument counts too.
    _register(axes.op, partial(_choices, axes), first_static=len(axes.operands))


def shard_by(op: OpOverload, splits: Callable[..., Iterable[list[Placement]]]) -> None:
    results = len(schema_of(op).returns)
    _register(op, lambda given, _: splits(_tensors(given), given.get("activation"), results), 0)


def _tensors(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arguments.items() if hasattr(x, "shape")}


def _register(
    op: OpOverload, choices: Callable[..., Iterable[list[Placement]]], first_static: int
) -> None:
    """`choices` may depend on the positional arguments from `first_static` on."""

    def strategy(schema: Any) -> Any:
        arguments = by_name(op, schema.args_schema, schema.kwargs_schema)
        mesh = schema.get_mesh_from_args()
        replicated = [Replicate()] * (len(schema_of(op).returns) + len(_tensors(arguments)))
        return dtensor.expand_to_mesh(
            mesh,
            schema,
            [replicated, *choices(arguments, mesh.size())],
            input_index=len(schema_of(op).returns),
            inplace_op=schema_of(op).is_mutable,
        )

    # DTensor caches its choice by these keywords. `register_sharding` would name only integers,
    # and so reuse a partial sum for a call with an activation.
    keywords = [x.name for x in schema_of(op).arguments if x.kwarg_only]
    keywords = [name for name in keywords if name not in ("alpha", "beta")]
    register_strategy(op, strategy, first_static, keywords)


def _choices(axes: Axes, arguments: Mapping[str, Any], ranks: int) -> Iterator[list[Placement]]:
    """For one mesh axis, the placements of the results and then of the tensor arguments."""
    call = axes.label(arguments)
    scales = (arguments[name] for name in axes.scales if name in call.operands)
    if any(scale.tensor_meta.dtype in MICROSCALE_DTYPES for scale in scales):
        return  # No axis of swizzled scales follows one of their operand's.
    product = call.results[0] if call.results else call.operands[axes.written[0]]
    for label in call.sizes:
        is_summed = label not in product
        if not _can_split(axes, call, label, arguments, ranks):
            continue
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


def _block_axis(labels: Labels, label: Label) -> int | None:
    """The axis that counts blocks of the axis with this label."""
    capital = label.upper() if isinstance(label, str) else None
    return labels.index(capital) if capital in labels else None


def _can_split(
    axes: Axes, call: LabelledCall, label: Label, arguments: Mapping[str, Any], ranks: int
) -> bool:
    """Every rank must get whole blocks, and an `int` argument cannot be split."""
    size = call.sizes[label]
    for name, labels in call.operands.items():
        if (axis := _block_axis(labels, label)) is None:
            continue
        blocks = arguments[name].shape[axis]
        are_whole = any(blocks * block == size for block in (SCALE_BLOCK, *WEIGHT_GROUPS))
        repeats = name in axes.scales and blocks == 1
        if not (blocks == size or repeats or (are_whole and blocks % ranks == 0)):
            return False
    return any(label in labels for labels in call.operands.values())


def _may_stay_partial(axes: Axes, arguments: Mapping[str, Any]) -> bool:
    if axes.activated and arguments["activation"] is not None:
        return False
    if (dtype := arguments.get("out_dtype")) and dtype.itemsize == 1:  # Each part would saturate.
        return False
    divided = (arguments[name] for name in axes.addends if name not in axes.written)
    return all(x is None or x.tensor_meta.dtype.is_floating_point for x in divided)


def _split(call: LabelledCall, label: Label, name: str, operand: Any) -> Placement:
    """Shards the operand on the axis with this label, unless it is broadcast along it."""
    labels = call.operands[name]
    if label in labels and operand.shape[labels.index(label)] == call.sizes[label]:
        return Shard(labels.index(label))
    if (axis := _block_axis(labels, label)) is not None and operand.shape[axis] != 1:
        return Shard(axis)
    return Replicate()
