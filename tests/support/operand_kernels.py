"""Tests of the quantize_operands entry, for a subclass to run on a device."""

from itertools import product

import pytest
import torch

import torch_cutlass
from tests.support.norm_kernels import MIXES, NORM_SHAPES, norm_call, normal
from tests.support.quantized_kernels import SOURCES, bits, special, strided_views, uneven
from tests.support.row_kernels import layouts
from tests.support.support_kernels import FUNCTIONS, REFUSED, backpropagated
from torch_cutlass.catalog import abi
from torch_cutlass.catalog.epilogues.activations import FORMULAS
from torch_cutlass.ops.float8.operands import FP8, GROUPS, STRAIGHT, TRANSPOSED, WIDE
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.launcher import operands as planning
from torch_cutlass.runtime.calls import Operand
from torch_cutlass.runtime.operators import OPERATORS

BF16, BOTH = torch.bfloat16, STRAIGHT + TRANSPOSED
STEPS = {"gate_first": 1, "up_first": -1}
every_recipe = pytest.mark.parametrize("recipe", GROUPS)


def assert_quantizes(results, x, block, wanted):
    """The two pairs have the bits that `quantize` gives of `x` on the CPU."""
    for pair, form, matrix in ((results[:2], STRAIGHT, x), (results[2:4], TRANSPOSED, x.T)):
        if not wanted & form:
            assert [each.numel() for each in pair] == [0, 0]
            continue
        for result, right in zip(
            pair, torch_cutlass.quantize(matrix.cpu(), FP8, block), strict=True
        ):
            assert torch.equal(bits(result), bits(right)), (x.shape, x.stride(), block, form)


def exact_gate(grad, pre, activation, halves):
    """The hidden values and the gradient of `pre` in FP64, each with the size of its factors."""
    grad, pre = grad.double(), pre.double()
    gate, up = pre.chunk(2, 1)[:: STEPS[halves]] if halves else (pre, torch.ones_like(pre))
    active, reach = FUNCTIONS[activation](gate), 1 + gate.abs()
    parts = [
        (backpropagated(activation, grad * up, gate), grad * up * reach),
        (grad * active, grad * gate),
    ]
    parts = parts[:: STEPS[halves]] if halves else parts[:1]
    return (active * up, gate * up), [torch.cat(each, 1) for each in zip(*parts, strict=True)]


def assert_nearest(actual, exact, size):
    """But for the activation's own error, which the fuzzer allows the GEMMs' epilogues too."""
    slack = size.abs().nan_to_num(0, 0) * 2.0 ** (-19 if actual.itemsize == 4 else -17)
    slack = slack + exact.abs().nan_to_num(0, 0) * 2.0**-22
    low, high = ((exact + x).to(actual.dtype) for x in (-slack, slack))
    actual = actual.cpu()
    assert ((low <= actual) & (actual <= high) | (actual.isnan() & exact.isnan())).all()


class OperandKernels:
    """Goes with SupportKernels, NarrowKernels and NormKernels."""

    def run_operands(self, name, *arguments, sharing=None):
        operator = OPERATORS[name]
        named = {x.name: x.default_value for x in operator.schema.arguments}
        named |= dict(zip(named, arguments, strict=False))
        tensors = {key: self.moved(x) for key, x in named.items() if torch.is_tensor(x)}
        problem = operator.pose(named | {key: Operand.of(x) for key, x in tensors.items()})
        if self.device == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
            pytest.skip("this GPU does not train in FP8")
        plan = problem.plan(GPUS["H100"])
        assert sharing is None or plan.steps[0].arguments.outputs[0].straight.sharing == sharing
        layouts = [(x.shape, x.strides) for x in plan.results]
        assert layouts == [(x.shape, x.strides) for x in operator.check(**named)]
        return self.run_plan(plan, tensors)

    def check_stack(self, matrices, recipe, forms=(STRAIGHT, TRANSPOSED, BOTH)):
        for wanted in forms:
            results = self.run_operands("_quantize_weights", recipe, wanted, *matrices)
            assert_quantizes(results, torch.cat(matrices), GROUPS[recipe][1], wanted)

    def check_tokens(self, x, recipe, forms=(STRAIGHT, TRANSPOSED, BOTH), **expected):
        for wanted in forms:
            results = self.run_operands("_quantize_tokens", x, recipe, wanted, **expected)
            assert_quantizes(results, x, GROUPS[recipe][0], wanted)

    def check_gate_forms(self, grad, pre, activation, halves, recipe, forms=(STRAIGHT, BOTH)):
        """Wide values are near FP64's, and every quantized form is exactly theirs."""
        block, gate = GROUPS[recipe][0], (pre, activation, halves, recipe)
        of_hidden, of_gradient = exact_gate(grad, pre, activation, halves)
        hidden = self.run_operands("_quantize_hidden", *gate, WIDE)[4]
        gradient = self.run_operands("_quantize_pre_gradient", grad, *gate, WIDE, False)[4]
        assert_nearest(hidden, *of_hidden)
        assert_nearest(gradient, *of_gradient)
        for wanted in forms:
            forward = self.run_operands("_quantize_hidden", *gate, wanted)
            wants_hidden = not wanted & STRAIGHT or wanted == BOTH
            backward = self.run_operands(
                "_quantize_pre_gradient", grad, *gate, wanted, wants_hidden
            )
            for results, wide in ((forward, hidden), (backward, gradient)):
                assert_quantizes(results, wide, block, wanted)
                if wanted & WIDE:
                    torch.testing.assert_close(results[4], wide, rtol=0, atol=0, equal_nan=True)
            no_straight = [torch.empty(0)] * 2
            assert_quantizes(
                [*no_straight, *backward[5:]], hidden, block, TRANSPOSED * wants_hidden
            )

    @every_recipe
    def test_quantizes_tokens_of_any_shape(self, recipe):
        for m, n in [(256, 384), (1, 1), (1, 520), (137, 1), (131, 263), (0, 200), (9, 0), (0, 0)]:
            self.check_tokens(uneven(m, n, BF16), recipe)

    @every_recipe
    def test_quantizes_tokens_of_any_strides(self, recipe):
        for x in strided_views():
            self.check_tokens(x, recipe)

    @every_recipe
    @pytest.mark.parametrize("dtype", SOURCES, ids=str)
    def test_quantizes_special_operands(self, recipe, dtype):
        self.check_tokens(special(dtype), recipe, [STRAIGHT, BOTH][recipe == "block" :])
        self.check_stack(special(dtype).chunk(2), "block", [BOTH][recipe == "row" :])

    @every_recipe
    @pytest.mark.parametrize(
        ("rows", "k", "dtype"),
        [
            ((128, 64, 72), 136, BF16),
            ((3, 130, 1), 45, torch.float32),
            ((0, 9, 0), 130, torch.float16),
            ((140, 21), 144, torch.float16),
        ],
        ids=str,
    )
    def test_quantizes_stacked_weights(self, recipe, rows, k, dtype):
        by_rows = [uneven(n, k, dtype) for n in rows]
        by_columns = [x.T.contiguous().T for x in by_rows]
        self.check_stack(by_rows, recipe)
        self.check_stack(by_columns, recipe)
        self.check_stack([by_rows[0], *by_columns[1:]], recipe, [BOTH])

    def test_reads_every_partial_maximum(self):
        for shape in ((32 * 128, 8), (8, 32 * 128), (33 * 128 + 5, 9)):
            self.check_tokens(uneven(*shape, BF16), "row", [BOTH])

    def test_a_block_finds_the_maxima_of_several_tiles(self, monkeypatch):
        monkeypatch.setattr(planning, "FINDING_BLOCKS", 2)
        self.check_tokens(uneven(520, 270, torch.float16), "row", [BOTH])
        grad, pre = uneven(260, 264, BF16), torch.randn(260, 528).to(BF16)
        self.check_gate_forms(grad, pre, "silu", "gate_first", "row", [BOTH])

    @pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
    def test_an_operands_row_takes_one_pass_while_registers_hold_it(self, dtype):
        most = abi.MAX_WHOLE_ROW_BYTES // dtype.itemsize
        self.check_tokens(uneven(2, most, dtype), "row", [STRAIGHT], sharing=abi.WHOLE_ROW)
        for inputs, extra in product((2, 3), (0, 1)):
            n, sharing = (most >> inputs - 1) + extra, (abi.WHOLE_ROW, abi.TILE_ROW)[extra]
            if extra and self.device == "cpu" and (inputs, dtype) != (3, torch.float32):
                continue  # So many tiles take seconds there.
            grad, pre = uneven(1, n, dtype), torch.randn(1, 2 * n).to(dtype)
            call = ("_quantize_hidden", pre, "silu", "gate_first", "row", STRAIGHT + WIDE)
            if inputs == 3:
                call = ("_quantize_pre_gradient", grad, *call[1:], False)
            results = self.run_operands(*call, sharing=sharing)
            assert_nearest(results[4], *exact_gate(grad, pre, "silu", "gate_first")[inputs - 2])
            assert_quantizes(results, results[4], (1, -1), STRAIGHT)

    @pytest.mark.parametrize("activation", FORMULAS)
    @pytest.mark.parametrize("dtype", SOURCES, ids=str)
    def test_quantizes_every_activation(self, activation, dtype):
        for halves, recipe in ((None, "block"), ("up_first", "row")):
            pre = (3 * torch.randn(19, 96)).to(dtype)
            pre[:2] = torch.tensor([0, -12, 12, -100, 100, 1e-4]).repeat(2, 16)
            grad = torch.randn(19, 48 if halves else 96).to(dtype)
            self.check_gate_forms(grad, pre, activation, halves, recipe)

    @every_recipe
    @pytest.mark.parametrize("halves", [None, *STEPS])
    def test_quantizes_gates_of_any_shape(self, recipe, halves):
        everything, few = range(WIDE * 2), (STRAIGHT, BOTH + WIDE)
        shapes = {(5, 128): everything, (3, 13): everything, (131, 140): [BOTH], (1, 1): few}
        for (m, n), forms in (shapes | {(0, 128): few, (4, 0): few}).items():
            grad, pre = uneven(m, n, BF16), torch.randn(m, 2 * n if halves else n).to(BF16)
            self.check_gate_forms(grad, pre, "silu", halves, recipe, forms)

    @every_recipe
    def test_quantizes_gates_of_any_strides(self, recipe):
        big = torch.randn(300, 300).half()
        grads = (big[:20, 1:129], big[:1, :1].expand(20, 128), big[:128, :20].T)
        for grad, pre in zip(
            grads, (big[:256, :20].T, big[::15, :256], big[:20, 3:259]), strict=True
        ):
            self.check_gate_forms(grad, pre, "gelu_tanh", "gate_first", recipe)

    @every_recipe
    @pytest.mark.parametrize("activation", FORMULAS)
    def test_a_gate_keeps_zeros_and_passes_on_what_is_not_finite(self, recipe, activation):
        grad, pre = torch.rand(6, 128).half() + 1, torch.rand(6, 256).half() + 1
        grad[0], pre[0] = 0, 0
        pre[1, 5], pre[2, 200], pre[3, 7], pre[3, 135] = torch.nan, torch.inf, 300, 300
        grad[3, 7], grad[4, 9] = 0, torch.inf
        gate = (pre, activation, "gate_first", recipe, BOTH)
        hidden = self.run_operands("_quantize_hidden", *gate)
        gradient = self.run_operands("_quantize_pre_gradient", grad, *gate, True)
        for (values, scales), lost in ((hidden[:2], [1, 2, 3]), (gradient[:2], [1, 2, 4])):
            assert values.float().isnan().any(1).nonzero().flatten().tolist() == lost
            assert scales.isnan().any(1).nonzero().flatten().tolist() == lost
            assert values[0].float().eq(0).all()
        assert gradient[6].isnan().nonzero()[:, 0].tolist() == [5, 7, 72]

    def check_norm_forms(self, x, recipe, is_wide_too=False, **given):
        """Both forms have the bits that quantizing the plain kernel's result gives."""
        if self.device == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
            pytest.skip("this GPU does not train in FP8")
        wide, stream = self.run_rows("_normalize", call := norm_call(x, **given))
        del call["residual"]
        call |= {"recipe": recipe, "is_wide_too": is_wide_too}
        out, own_stream, *straight, terms = self.run_rows("_normalize_quantized", call)
        assert torch.equal(bits(own_stream), bits(stream))
        assert torch.equal(bits(out), bits(wide)) if is_wide_too else not out.numel()
        rows = (x if call["addend"] is None else stream).flatten(0, -2)
        transposed = self.run_operands("_quantize_normed", rows, terms, wide.dtype, recipe)
        assert_quantizes([*straight, *transposed], wide.flatten(0, -2), GROUPS[recipe][0], BOTH)

    @every_recipe
    @pytest.mark.parametrize("shape", [*NORM_SHAPES, (131, 256), (3, 496)], ids=str)
    def test_a_norm_quantizes_its_result(self, shape, recipe):
        for index, (dtype, addend_dtype, out_dtype, weight_dtype) in enumerate(MIXES[:3]):
            if index and shape[-1] > 4096 and self.device == "cpu":
                continue  # So many tiles take seconds there.
            x, addend = normal(*shape, dtype=dtype), normal(*shape, dtype=addend_dtype)
            weight, bias = uneven(2, shape[-1], weight_dtype).clamp(-100, 100)
            gemma = {"weight": weight, "offset": 1.0, "out_dtype": out_dtype}
            self.check_norm_forms(x, recipe, **gemma)
            layer_norm = {"addend": addend, "bias": bias, "centers": True, "addend_scale": 0.3}
            self.check_norm_forms(x + 3, recipe, True, **gemma, **layer_norm)

    @every_recipe
    def test_a_quantizing_norm_takes_any_strides_and_values(self, recipe):
        x = normal(6, 264, dtype=BF16)
        x[0], x[1, 5], x[2, 200] = 0, torch.nan, torch.inf
        for each in layouts(x):
            self.check_norm_forms(each, recipe)
        self.check_norm_forms(x[3:], recipe, weight=x[2])

    def test_refuses_an_unknown_activation(self):
        arguments = abi.OperandsArgs(source=abi.HIDDEN, activation=len(FORMULAS) + 1)
        arguments.matrices[0].dtype = abi.BF16
        assert self.status("quantize_operands", arguments) == REFUSED
