"""Tests of the quantize and expand entries, for a subclass to run on a device."""

from ctypes import c_double, c_int64
from itertools import product

import pytest
import torch

import torch_cutlass
from tests.support.support_kernels import REFUSED, matrix, span
from torch_cutlass.catalog import abi
from torch_cutlass.catalog.dtypes import BY_TORCH_NAME
from torch_cutlass.planner.launcher.quantizing import BLOCKS, Quantization, plan_quantization
from torch_cutlass.planner.views import View

SOURCES = [torch.bfloat16, torch.float16, torch.float32]
TARGETS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]
GUARD_BYTES = 256
UNWRITTEN = 0x5A


def catalogued(dtype):
    return BY_TORCH_NAME[str(dtype).removeprefix("torch.")]


def bits(x):
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[x.itemsize]).cpu()


def uneven(m, n, dtype):
    """Each row and column has a size of its own, so that a misplaced scale shows."""
    return (torch.randn(m, n) * torch.randn(m, 1).exp() * torch.randn(n).exp()).to(dtype)


def strided_views():
    wide, narrow = (uneven(300, 320, dtype) for dtype in (torch.float32, torch.float16))
    return [
        wide[:136, 4:150],
        wide[:131, 1:137].T,
        narrow[:144, :136].T,
        narrow[:130, 3:139],
        narrow.view(-1)[: 20 * 137].view(20, 137),
        narrow[::15, ::2],
        narrow[:1, :1].expand(130, 140),
        narrow[:1].expand(3, -1),
        narrow[:130, :1].expand(-1, 140),
    ]


def special(dtype):
    """A tile for each kind of awkward value, among ordinary ones."""
    limits, x = torch.finfo(dtype), uneven(256, 512, dtype)
    x[:128, :128] = 0
    x[3, 5] = -0.0
    x[:128, 128:256] = torch.randint(-9, 10, (128, 128)).double() * limits.tiny * limits.eps
    x[:128, 256:384] = torch.randn(128, 128).double() * limits.tiny * 200
    x[7, 400], x[9, 401] = limits.max, limits.min
    x[130, 1], x[140, 130], x[150, 259], x[151, 262] = torch.inf, -torch.inf, torch.nan, -torch.nan
    return x


class NarrowKernels:
    """Goes with SupportKernels. Plans are the planner's, and buffers lie between guard bands."""

    def guarded(self, dtype, shape, strides):
        """A tensor, and a check that nothing round it is written."""
        size = span(shape, strides) * dtype.itemsize if all(shape) else 0
        memory = torch.full((size + 2 * GUARD_BYTES,), UNWRITTEN, dtype=torch.uint8)
        memory = memory.to(self.device)
        tensor = memory.view(dtype).as_strided(shape, strides, GUARD_BYTES // dtype.itemsize)
        bands = (memory[:GUARD_BYTES], memory[-GUARD_BYTES:])
        return tensor, lambda: torch.cat(bands).cpu().eq(UNWRITTEN).all()

    def moved(self, x):
        """On the device, with the same strides and alignment."""
        storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(self.device)
        return storage.as_strided(x.shape, x.stride(), x.storage_offset())

    def run_plan(self, plan, arguments):
        tensors, guards = dict(arguments), []
        for each in (*plan.results, *plan.workspace):
            layout = (getattr(torch, each.dtype.torch_name), each.shape, each.strides)
            tensors[each.name], is_intact = self.guarded(*layout)
            guards.append(is_intact)
        for step in plan.steps:
            for each in step.relocations:
                if isinstance(given := tensors[each.source], float):
                    c_double.from_buffer(step.arguments, each.position).value = given
                    continue
                address = given.data_ptr()
                c_int64.from_buffer(step.arguments, each.position).value += address
            assert self.status(step.entry, step.arguments) == 0
        assert all(is_intact() for is_intact in guards), plan
        return [tensors[each.name] for each in plan.results]

    def check_quantize(self, x, dtype, block, transposed, launches=None, global_scale=None):
        # To the kernel itself, no global scale is one of 1.
        factor = torch.ones(()) if global_scale is None and block == (1, 16) else global_scale
        expected = torch_cutlass.quantize(x, dtype, block, transposed, factor)
        given = {"x": x, "global_scale": global_scale}
        tensors = {name: self.moved(each) for name, each in given.items() if each is not None}
        views = {
            name: View(name, catalogued(t.dtype), tuple(t.shape), t.stride(), 0, t.data_ptr() % 16)
            for name, t in tensors.items()
        }
        factor = views.get("global_scale")
        problem = Quantization(views["x"], catalogued(dtype), block, transposed, factor)
        plan = plan_quantization(problem)
        assert launches in (None, len(plan.steps))
        results = self.run_plan(plan, tensors)
        case = (x.dtype, x.shape, x.stride(), dtype, block, transposed)
        for buffer, result, wanted in zip(plan.results, results, expected, strict=True):
            assert buffer.strides == wanted.stride(), (buffer.name, case)
            assert torch.equal(bits(result), bits(wanted)), (buffer.name, case)

    @pytest.mark.parametrize("block", BLOCKS, ids=str)
    def test_quantizes_any_shape(self, block):
        shapes = [(256, 384), (1, 1), (1, 520), (137, 1), (131, 263), (1160, 136), (0, 200), (9, 0)]
        for (m, n), transposed in product(shapes, (False, True)):
            self.check_quantize(uneven(m, n, torch.bfloat16), TARGETS[0], block, transposed)

    @pytest.mark.parametrize("block", BLOCKS, ids=str)
    def test_quantizes_any_strides(self, block):
        for x, transposed in product(strided_views(), (False, True)):
            self.check_quantize(x, torch.int8, block, transposed)

    @pytest.mark.parametrize("source", SOURCES, ids=str)
    @pytest.mark.parametrize("dtype", TARGETS, ids=str)
    def test_quantizes_special_values(self, source, dtype):
        x = special(source)
        for block in ((1, 128), (128, 128), (1, -1)):
            self.check_quantize(x, dtype, block, True)
        self.check_quantize(x.view(-1, 128)[::8].repeat(1, 2)[20:90], dtype, (1, -1), False)
        for tile in (x[:2, :128], x[:2, 128:256], x[130:132], x[150:152]):
            self.check_quantize(tile.repeat(1, 2), dtype, (-1, -1), False)

    @pytest.mark.parametrize("dtype", TARGETS, ids=str)
    def test_rounds_every_half_value(self, dtype):
        largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
        values = torch.arange(-(2**15), 2**15).short().view(torch.float16).nan_to_num(0)
        self.check_quantize(values.clamp(-largest, largest)[None], dtype, (1, -1), False)

    @pytest.mark.parametrize("source", [torch.bfloat16, torch.float32], ids=str)
    def test_a_row_takes_one_pass_while_registers_hold_it(self, source):
        most = abi.MAX_WHOLE_ROW_BYTES // source.itemsize
        for m, n, launches in ((2, most, 1), (1, most + 1, 2), (3, 5003, 1), (40, 1040, 1)):
            x = uneven(m, n, source)
            x[0, -1] = 1e6
            self.check_quantize(x, TARGETS[0], (1, -1), False, launches)

    def expand_status(self, weight, scales, zeros, out, k_shift, n_shift=0):
        absent = abi.Matrix()
        parts = (absent if x is None else matrix(x[None]) for x in (None, scales, zeros))
        packed = matrix(weight.flatten(1).T[None])
        scaling = abi.Scales(*parts, k_shift, n_shift)
        arguments = abi.ExpandArgs(abi.Header(), *out.shape, packed, scaling)
        arguments.out = matrix(out[None])
        return self.status("expand", arguments)

    @pytest.mark.parametrize("dtype", SOURCES[:2], ids=str)
    @pytest.mark.parametrize("stored", [torch.uint8, *TARGETS], ids=str)
    @pytest.mark.parametrize("zeros_are", ["absent", "whole", "fractional"])
    def test_expands(self, dtype, stored, zeros_are):
        cases = [(1152, 7, 128), (96, 8, 32), (192, 1, 64), (77, 13, 77)]
        for (k, n, group), kind in zip(cases, [*SOURCES, dtype], strict=True):
            low, high = (0, 16) if stored == torch.uint8 else (-128, 128)
            q = torch.randint(low, high, (k, n)).to(stored)
            scales = torch.randn(n, k // group).to(kind).T
            zeros = torch.rand(k // group, n) * 15
            zeros = {"whole": zeros.round().to(kind), "fractional": zeros.to(kind)}.get(zeros_are)
            weight = torch_cutlass.pack_weight(q, torch.ones(1, n))[0].flatten(2).to(self.device)
            padded = k + -k % 8
            out, is_intact = self.guarded(dtype, (padded, n), (1, padded))
            operands = (x if x is None else x.to(self.device) for x in (scales, zeros))
            assert self.expand_status(weight, *operands, out[:k], (group - 1).bit_length()) == 0

            if zeros is None:
                zeros = torch.full_like(scales, 8 * (stored == torch.uint8))
            is_rounded = dtype != torch.float16 or stored == torch.uint8
            factors = scales.to(dtype) if is_rounded else scales, zeros.to(dtype)
            s, z = (x.double().repeat_interleave(group, 0) for x in factors)
            exact = (q.double() - z.round()) * s + ((z.round() - z) * s).to(dtype)
            assert torch.equal(out[:k].cpu(), exact.float().to(dtype)), (k, n, group)
            assert is_intact()

    def test_refuses_narrow_work_that_it_cannot_do(self):
        weight = torch.zeros(1, 1, 64, dtype=torch.uint8, device=self.device)
        wide, scales = (torch.ones(size, 1, device=self.device) for size in (8, 1))
        assert self.expand_status(weight, scales, None, wide, 7) == REFUSED
        assert self.expand_status(weight, scales, None, wide.half(), 7, n_shift=7) == REFUSED
        assert self.status("quantize", abi.QuantizeArgs()) == REFUSED
