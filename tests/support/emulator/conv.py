"""The convolution kernels, run on CPU memory from their launch arguments alone."""

from itertools import product
from math import prod

import torch

from tests.support.emulator.memory import TORCH_DTYPES
from tests.support.emulator.steps import OTHER_STEPS
from tests.support.reference import ACTIVATIONS, activated
from torch_cutlass.catalog.abi import ConvArgs, NibblesArgs

RUNS = {"nc32hw32": 32, "nc64hw64": 64}


def round_up(size, step):
    return size + -size % step


def strides_of(tensor):
    return tensor.group, tensor.outer, *tensor.spatial, tensor.channel


def load(memory, spec, tensor, shape, along=5):
    """An operand whose vectors run along this axis. As in a kernel, their padding is kept."""
    vector, strides = spec.operand_alignment, strides_of(tensor)
    shape = list(shape)
    shape[along] = round_up(shape[along], 1 if spec.uses_tma else vector)
    if 0 in shape:
        return torch.zeros(shape, dtype=torch.float64)
    run = RUNS.get(spec.traits[-1], 1)
    if vector > 1:
        assert tensor.data % 16 == 0
        assert run > 1 or strides[along] == 1
        assert not any(step % vector for axis, step in enumerate(strides) if axis != along)
    if spec.uses_tma:
        assert all(0 < 2 * step < 1 << 40 for step in strides[1:])
    grids = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    offsets = sum(grid * step for grid, step in zip(grids[:5], strides, strict=False))
    offsets = offsets + grids[5] // run * strides[5] + grids[5] % run
    count = int(offsets.max()) + 1
    assert tensor.dtype == spec.operand.code
    if spec.dtype_a != "s4":
        return memory.tensor(tensor.data, TORCH_DTYPES[tensor.dtype], (count,), (1,))[
            offsets
        ].double()
    pairs = memory.tensor(tensor.data, torch.int8, ((count + 1) // 2,), (1,))
    return torch.stack([pairs << 4 >> 4, pairs >> 4], 1).flatten()[offsets].double()


def check_launch(spec, args):
    rank = 3 if spec.op == "conv3d" else 2
    first = args.axes[0]
    assert rank == 3 or (first.x_size, first.y_size, first.taps, first.start) == (1, 1, 1, 0)
    assert min(args.groups, args.filters, args.splits, args.workers) > 0
    assert args.batch * prod(axis.y_size for axis in args.axes) <= 1 << 30
    if not spec.uses_tma:
        return
    assert args.groups == 1
    corner, offset = {2: (128, 255), 3: (16, 31)}[rank]
    for axis in args.axes:
        upper = axis.start + (axis.y_size - 1) * axis.stride - (axis.x_size - 1)
        assert -corner <= min(axis.start, upper) <= max(axis.start, upper) < corner
        assert (axis.taps - 1) * axis.dilation <= offset
        assert 0 < axis.stride <= 8


def windows(args, x):
    """Each tap's place in the weight, and what the pixels of `y` see under it."""
    for taps in product(*(range(axis.taps) for axis in args.axes)):
        seen, places = x, []
        for dim, (axis, tap) in enumerate(zip(args.axes, taps, strict=True), 2):
            at = axis.start + torch.arange(axis.y_size) * axis.stride + tap * axis.dilation
            zero = seen.new_zeros(*seen.shape[:dim], 1, *seen.shape[dim + 1 :])
            at = at.where((at >= 0) & (at < axis.x_size), axis.x_size)
            seen = torch.cat([seen, zero], dim).index_select(dim, at)
            places.append(axis.first_tap + tap * axis.tap_step)
            assert 0 <= places[-1] < axis.weight_size
        yield places, seen


def row(memory, args, matrix, dtype):
    assert TORCH_DTYPES[matrix.dtype] == dtype
    values = memory.matrix(matrix, (1, 1, args.groups * args.filters))
    return values.reshape(args.groups, 1, 1, 1, 1, args.filters)


def run_forward(memory, spec, args, x, y_shape, weight_shape):
    along = 1 if spec.traits[0] == "dgrad" else 5
    weight = load(memory, spec, args.weight, weight_shape, along)[:, : args.filters]
    weight = torch.nn.functional.pad(weight, (0, x.shape[5] - weight.shape[5]))
    sums = torch.zeros(y_shape, dtype=torch.float64)
    for (t, r, s), seen in windows(args, x):
        sums += torch.einsum("gndhwc,gkc->gndhwk", seen, weight[:, :, t, r, s])
    dtype, strides = TORCH_DTYPES[args.y.dtype], strides_of(args.y)
    if spec.operand.is_integer:
        sums = sums.float() * row(memory, args, args.scale, torch.float32)
    else:
        assert args.y.dtype == spec.operand.code
    if args.bias.data:
        sums += row(memory, args, args.bias, torch.float32 if spec.operand.is_integer else dtype)
    out = activated(sums, [None, *ACTIVATIONS][args.activation])
    if dtype == torch.int8:
        limit = 1 << (args.out_bits - 1)
        out = out.nan_to_num(0).round().clamp(-limit, limit - 1)
    if spec.uses_tma:
        assert (args.y.data % 16, strides[5]) == (0, 1)
        assert not any(step % 8 for step in strides[:5])
        out = torch.nn.functional.pad(out, (0, -args.filters % 8), value=12345)
    memory.tensor(args.y.data, dtype, out.shape, strides).copy_(out)


def run_weight_gradient(memory, spec, args, x, y_shape, weight_shape):
    y = load(memory, spec, args.y, y_shape)[..., : args.filters].flatten(1, 4)
    pixels = args.split_steps * spec.tile[2]
    assert args.splits * pixels >= y.shape[1]
    pitch = round_up(args.channels, 64 if spec.uses_tma else spec.operand_alignment)
    shape = (args.first_part + args.splits, *weight_shape[:5], pitch)
    parts = memory.tensor(args.parts, TORCH_DTYPES[spec.accumulator.code], (prod(shape),), (1,))
    parts = parts.view(shape)[..., : args.channels]
    for (t, r, s), seen in windows(args, x[..., : args.channels]):
        for split in range(args.splits):
            own = slice(split * pixels, (split + 1) * pixels)
            part = y[:, own].mT @ seen.flatten(1, 4)[:, own]
            parts[args.first_part + split, :, :, t, r, s] = part
    if args.summed_parts:
        assert args.summed_parts == len(parts)
        dtype, strides = TORCH_DTYPES[spec.operand.code], strides_of(args.weight)
        memory.tensor(args.weight.data, dtype, weight_shape, strides).copy_(parts.sum(0))


def run_conv(memory, spec, args):
    check_launch(spec, args)

    def shape(outer, field, channels):
        return args.groups, outer, *(getattr(axis, field) for axis in args.axes), channels

    x = load(memory, spec, args.x, shape(args.batch, "x_size", args.channels))
    y_shape = shape(args.batch, "y_size", args.filters)
    run = run_weight_gradient if spec.traits[0] == "wgrad" else run_forward
    run(memory, spec, args, x, y_shape, shape(args.filters, "weight_size", args.channels))


def run_nibbles(memory, _spec, args):
    assert args.source % 8 == args.target % 4 == 0
    values = memory.tensor(args.source, torch.int8, (4 * args.count, 2), (2, 1)).clamp(-8, 7)
    packed = memory.tensor(args.target, torch.int8, (4 * args.count,), (1,))
    packed.copy_(values[:, 0] & 15 | values[:, 1] << 4)


OTHER_STEPS[ConvArgs] = run_conv
OTHER_STEPS[NibblesArgs] = run_nibbles
