"""Ops on sharded tensors."""

from functools import partial
from itertools import product

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from tests.support.cases import assert_exact, integers, wide
from tests.support.every_op import (
    GROUPED,
    QUANTIZED,
    SHARDED,
    VARIANTS,
    VECTORS,
    results_and_loss_gradients,
)
from tests.support.grouped_op_cases import of_floats
from tests.support.quantized_cases import Scaled, Weight
from torch_cutlass import (
    gemm,
    gemm_,
    linear,
    mixed_gemm,
    scaled_gemm,
)

from .meshes import doubles, spread, whole


def every_op_with_any_one_axis_sharded(mesh):
    for sample in [*SHARDED, *VARIANTS, *VECTORS]:
        inputs = sample.inputs(mesh.device_type)
        expected = sample.theirs(*inputs)
        for index, x in enumerate(inputs):
            for axis in range(x.dim()):
                placed = [spread(mesh, x, Replicate()) for x in inputs]
                placed[index] = spread(mesh, x, Shard(axis))
                assert_close(whole(sample.ours(*placed)), expected, msg=f"{sample} {index} {axis}")


def quantized_ops_with_any_one_axis_sharded(mesh):
    for sample in QUANTIZED:
        inputs = sample.inputs(mesh.device_type)
        (expected,) = sample.theirs(*inputs)
        for index, x in enumerate(inputs):
            for axis in range(x.dim()):
                placed = [spread(mesh, x, Replicate()) for x in inputs]
                placed[index] = spread(mesh, x, Shard(axis))
                (out,) = whole(sample.ours(*placed))
                # Each rank rounds its own part of a sum.
                rounding = torch.finfo(out.dtype).eps * expected.abs().max().item()
                assert_close(wide(out), expected, rtol=0, atol=rounding)


def grouped_ops_with_any_one_axis_sharded(mesh):
    """Groups are multiplied in FP64 only on the CPU."""
    for sample in GROUPED if mesh.device_type == "cpu" else ():
        tensors = {name: x for name, x in sample.tensors().items() if x is not None}
        theirs = of_floats(sample.theirs, {"offs": None} | tensors)
        expected = results_and_loss_gradients(*theirs)
        for name, x in tensors.items():
            for axis in range(x.dim()):
                placed = {name: spread(mesh, x, Replicate()) for name, x in tensors.items()}
                placed[name] = spread(mesh, x, Shard(axis))
                ours, floats = of_floats(sample.ours, {"offs": None} | placed)
                actual = whole(results_and_loss_gradients(ours, floats))
                assert_close(actual, expected, msg=f"{sample} {name} {axis}")


def shards_of_whole_blocks_need_no_communication(mesh):
    device, everywhere = mesh.device_type, Replicate()
    case = Scaled(6, 256, 256, ("block", "block"))
    scaled, x = case.tensors(device), integers(6, 256, dtype=torch.float16, device=device)
    packed, dense = Weight(256, 6, 64, zeros="whole").make(device, x.dtype)
    for a, b, weight, result in [
        (Shard(0), everywhere, everywhere, Shard(0)),
        (everywhere, Shard(1), Shard(0), Shard(1)),
        (Shard(1), Shard(0), Shard(1), Partial()),
    ]:
        # Gloo has no FP8, so these are cut up by hand.
        scaled_shards = [
            DTensor.from_local(
                each
                if place.is_replicate()
                else each.chunk(mesh.size(), place.dim)[mesh.get_rank()],
                mesh,
                [place],
            )
            for each, place in zip(scaled, (a, b, a, b), strict=True)
        ]
        mixed_shards = [spread(mesh, *p) for p in zip((x, *packed), (a, weight, b, b), strict=True)]
        leaf = mixed_shards[0].requires_grad_()
        with CommDebugMode() as communication:
            outs = scaled_gemm(*scaled_shards, out_dtype=torch.float32), mixed_gemm(*mixed_shards)
        assert communication.get_total_counts() == 0
        assert mesh.size() == 1 or [out.placements for out in outs] == [(result,)] * 2
        assert_exact(outs[0].full_tensor(), case.product(*scaled))
        assert_exact(outs[1].full_tensor(), wide(x) @ wide(dense))
        (grad,) = torch.autograd.grad(outs[1].full_tensor().sum(), leaf)
        assert_exact(grad.full_tensor(), wide(dense).sum(1).expand(6, 256))


def gradients_with_a_sharded_batch_or_sequence(mesh):
    for sample, axis in product(SHARDED, (0, 1)):
        first, *rest = inputs = sample.inputs(mesh.device_type)
        placed = [spread(mesh, first, Shard(axis)), *(spread(mesh, x, Replicate()) for x in rest)]
        actual = whole(results_and_loss_gradients(sample.ours, placed))
        expected = results_and_loss_gradients(sample.theirs, inputs)
        assert_close(actual, expected, msg=f"{sample} {axis}")


def matching_shards_need_no_communication(mesh):
    tensors = doubles(mesh, 4, 5, 6), doubles(mesh, 7, 6), doubles(mesh, 7)
    everywhere = Replicate()
    for *placements, result in [
        (Shard(0), everywhere, everywhere, Shard(0)),
        (Shard(1), everywhere, everywhere, Shard(1)),
        (everywhere, Shard(0), Shard(0), Shard(2)),
        (Shard(2), Shard(1), everywhere, Partial()),
    ]:
        placed = [
            spread(mesh, *pair).requires_grad_() for pair in zip(tensors, placements, strict=True)
        ]
        with CommDebugMode() as communication:
            out = linear(*placed)
        grad = torch.ones_like(out.detach().full_tensor())
        grad = spread(mesh, grad, everywhere if result.is_partial() else result)
        with CommDebugMode() as backward_communication:
            torch.autograd.grad(out, placed, grad)
        assert communication.get_total_counts() == backward_communication.get_total_counts() == 0
        assert out.placements == (result,)


def a_partial_sum_gets_its_addends_once_and_no_activation(mesh):
    for dtype, wider in ((torch.bfloat16, torch.float32), (torch.int8, torch.int32)):
        a, b = (integers(8, 8, dtype=dtype, device=mesh.device_type) for _ in range(2))
        bias, c = (integers(*shape, dtype=wider, device=a.device) for shape in ((8,), (8, 8)))
        placed = spread(mesh, a, Shard(1)), spread(mesh, b, Shard(0))
        addends = [spread(mesh, x, Replicate()) for x in (bias, c)]
        run = partial(gemm, *placed, *addends, alpha=2, beta=3, out_dtype=wider)
        expected = 2 * wide(a) @ wide(b) + wide(bias) + 3 * wide(c)
        assert_exact(run().full_tensor(), expected)
        if dtype.is_floating_point:  # The placements are those of a call that DTensor has cached.
            assert_exact(run(activation="relu").full_tensor(), expected.relu())
            assert [gemm(*placed, out_dtype=x).dtype for x in (None, wider)] == [dtype, wider]


def writes_in_place_keep_their_placement(mesh):
    out, a, b = (doubles(mesh, 6, 6) for _ in range(3))
    for placement in (Replicate(), Shard(0), Shard(1), Partial()):
        share = out / mesh.size()
        if placement.is_partial():
            target = DTensor.from_local(share, mesh, [placement])
        else:
            target = spread(mesh, out.clone(), placement)
        gemm_(target, spread(mesh, a, Shard(1)), spread(mesh, b, Shard(0)), beta=2)
        assert target.placements == (placement,)
        assert_close(target.full_tensor(), 2 * out + a @ b)


SCENARIOS = [
    every_op_with_any_one_axis_sharded,
    quantized_ops_with_any_one_axis_sharded,
    grouped_ops_with_any_one_axis_sharded,
    shards_of_whole_blocks_need_no_communication,
    gradients_with_a_sharded_batch_or_sequence,
    matching_shards_need_no_communication,
    a_partial_sum_gets_its_addends_once_and_no_activation,
    writes_in_place_keep_their_placement,
]
