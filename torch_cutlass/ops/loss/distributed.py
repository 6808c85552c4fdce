"""A loss of DTensors. Each rank multiplies by its own classes, if the head is split that way."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ...planner.matrices import ceil_div
from ..dispatch.checks import Checks
from .derivatives import Loss


def localised(checks: Checks, loss: Loss) -> Loss:
    """Every rank gets all rows. The target and the class weights may be plain tensors."""
    x, weight = loss.x, loss.weight
    given = [each for each in (x, weight, loss.bias) if each is not None]
    if not (isinstance(x, DTensor) and all(isinstance(each, DTensor) for each in given)):
        checks.fail(
            "input, linear_weight and linear_bias must all be DTensors, or none; under "
            "fully_shard, call this inside the forward of the module that has the weight"
        )
    mesh, classes = x.device_mesh, weight.shape[0]
    if any(each.device_mesh != mesh for each in given):  # type: ignore[attr-defined]
        checks.fail("input, linear_weight and linear_bias must be on one device mesh")
    axis = _split_axis(weight) if loss.is_in_chunks else None

    def placed(along_axis: Placement) -> list[Placement]:
        return [along_axis if index == axis else Replicate() for index in range(mesh.ndim)]

    def local(x: Any, placements: Sequence[Placement], of_gradient: Any = None) -> Any:
        if not isinstance(x, DTensor):
            return x
        return x.redistribute(placements=placements).to_local(grad_placements=of_gradient)

    whole, split, settings = placed(Replicate()), placed(Shard(0)), loss.settings
    if axis is not None:
        first = mesh.get_local_rank(axis) * ceil_div(classes, mesh.size(axis))
        settings = settings._replace(group=mesh.get_group(axis).group_name, first_class=first)
    return loss._replace(
        x=local(x, whole, placed(Partial())),
        weight=local(weight, split),
        bias=local(loss.bias, split),
        target=local(loss.target, whole),
        class_weight=local(loss.class_weight, whole),
        settings=settings,
    )


def replicated(x: Tensor, like: Any) -> Tensor:
    return DTensor.from_local(x, like.device_mesh, run_check=False)


def _split_axis(weight: Any) -> int | None:
    """The last axis of the mesh that shares out the classes, if it leaves each rank some."""
    axes = [index for index, x in enumerate(weight.placements) if x == Shard(0)]
    if not axes:
        return None
    ranks, classes = weight.device_mesh.size(axes[-1]), weight.shape[0]
    return axes[-1] if (ranks - 1) * ceil_div(classes, ranks) < classes else None
