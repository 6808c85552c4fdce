"""Tests of the copy, finish and clear entries, for a subclass to run on a device."""

from ctypes import byref, pointer, sizeof

import pytest
import torch
import torch.nn.functional as F

from torch_cutlass.catalog import abi
from torch_cutlass.catalog.dtypes import BY_TORCH_NAME
from torch_cutlass.catalog.epilogues.activations import CODES as ACTIVATIONS
from torch_cutlass.catalog.operations import OPERATIONS

WIDTHS = [torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
BYTES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]
FUNCTIONS = {
    None: torch.clone,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu2": lambda x: F.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
GUARD = 32
WRONG_ABI, REFUSED = -1, -2


def matrix(tensor):
    code = BY_TORCH_NAME[str(tensor.dtype).removeprefix("torch.")].code
    return abi.Matrix(tensor.data_ptr(), *tensor.stride()[-3:], code)


def span(shape, strides):
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def backpropagated(activation, gradient, pre):
    pre = pre.double().requires_grad_()
    return torch.autograd.grad(FUNCTIONS[activation](pre), pre, gradient.double())[0]


def saturated(x, dtype):
    """In FP64, the value that an 8-bit type takes for each of `x`."""
    if not dtype.is_floating_point:
        return x.double().nan_to_num(0).clamp(-128, 127).round()
    largest = torch.finfo(dtype).max
    return x.float().clamp(-largest, largest).to(dtype).double()


def assert_rounded(actual, exact):
    torch.testing.assert_close(actual, exact.to(actual.dtype), equal_nan=True)


class SupportKernels:
    """A subclass sets `device`, and has a fixture that sets `library`."""

    dependent_launch = False

    def stream(self):
        return None

    def status(self, entry, arguments, version=abi.VERSION):
        fields = (version, sizeof(arguments), arguments.KIND, 0, self.stream())
        arguments.header = abi.Header(*fields, self.dependent_launch)
        return self.library[f"tc_{entry}"](byref(arguments))

    def copy(self, source, target):
        axes = (tuple(source.shape), source.stride(), target.stride())
        addresses = (source.data_ptr(), target.data_ptr())
        arguments = abi.CopyArgs(abi.Header(), *addresses, source.itemsize, source.dim(), *axes)
        assert self.status("copy", arguments) == 0

    def check_copy(self, dtype, shape, source_strides, target_strides, offsets=(0, 0)):
        """The source ends where its allocation does, which lets a memory checker see overreads."""
        limits = torch.iinfo(dtype)
        size = offsets[0] + span(shape, source_strides)
        values = torch.randint(limits.min, limits.max, (size,), dtype=dtype).to(self.device)
        source = values.as_strided(shape, source_strides, offsets[0])
        size = offsets[1] + span(shape, target_strides) + 2 * GUARD
        actual, expected = (torch.full((size,), 7, dtype=dtype, device=self.device) for _ in "ae")
        window = (shape, target_strides, GUARD + offsets[1])
        expected.as_strided(*window).copy_(source)
        self.copy(source, actual.as_strided(*window))
        assert torch.equal(actual, expected), (shape, source_strides, target_strides, offsets)

    def finish_status(self, product, operation="gemm", activation=None, beta=0, up=None, **parts):
        """`product` and `up` are (terms, batch, m, n); the epilogue's `parts` are (batch, m, n)."""
        epilogue = OPERATIONS[operation].epilogue
        terms, *shape = product.shape
        arguments = abi.FinishArgs(
            abi.Header(), *shape, terms, product.stride(0), 0, 1, matrix(product)
        )
        arguments.epilogue = abi.Epilogue(epilogue.id, ACTIVATIONS[activation], 0, 1, beta)
        for name, part in parts.items():
            pointer(epilogue.field(arguments.epilogue, name))[0] = matrix(part)
        if up is not None:
            arguments.product_up = matrix(up)
        return self.status("finish", arguments)

    def finish(self, *args, **kwargs):
        assert self.finish_status(*args, **kwargs) == 0

    def random(self, *shape, dtype):
        return torch.randn(shape, dtype=torch.float64).to(dtype).to(self.device)

    def blank(self, *shape, dtype):
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)

    @pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
    def test_copies_complex_elements(self, dtype):
        values = torch.randn(3, 70, 45, dtype=dtype).to(self.device)
        for source in (
            values[..., 1:],
            values.mT,
            values[..., ::2],
            values[:, :1].expand(3, 9, 45),
        ):
            target = self.blank(3, source.shape[1], source.shape[2] + 1, dtype=dtype)
            self.copy(source, target[..., 1:])
            assert torch.equal(target[..., 1:], source)
            assert target[..., 0].isnan().all()

    @pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
    @pytest.mark.parametrize("terms", [0, 1, 3, 11])
    def test_finishes_complex_products(self, dtype, terms):
        def make(*shape):
            parts = torch.randint(-9, 9, (*shape, 2), dtype=torch.float64)
            return torch.view_as_complex(parts).to(self.device, dtype)

        product, bias = make(terms, 2, 5, 13), make(13).expand(2, 5, 13)
        for c in (make(2, 5, 13), make(2, 13, 5).mT, make(5, 1).expand(2, 5, 13)):
            out = self.blank(2, 5, 13, dtype=dtype)
            self.finish(product, beta=-2, bias=bias, c=c, out=out)
            assert torch.equal(out, product.sum(0) + bias - 2 * c)
        assert self.finish_status(product, activation="relu", out=out) == REFUSED

    @pytest.mark.parametrize("dtype", WIDTHS, ids=str)
    def test_copies_rows_at_every_alignment(self, dtype):
        # With an odd source stride, the rows meet every source alignment in turn.
        for length in (16, 17, 31, 48, 100, 1031):
            for offset in range(16 // dtype.itemsize):
                strides = ((length | 1, 1), (-(-length // 16) * 16, 1))
                self.check_copy(dtype, (19, length), *strides, (offset % 3, offset))

    @pytest.mark.parametrize("dtype", WIDTHS, ids=str)
    @pytest.mark.parametrize(("m", "n"), [(16, 16), (256, 384), (130, 257), (17, 300), (144, 31)])
    def test_transposes(self, dtype, m, n):
        padded_m, padded_n = m + -m % 16, n + -n % 16
        self.check_copy(dtype, (m, n), (1, m), (n, 1))
        self.check_copy(dtype, (m, n), (1, padded_m), (padded_n, 1))
        self.check_copy(dtype, (m, n), (padded_n, 1), (1, padded_m), (1, 3))
        self.check_copy(dtype, (m, 3, n), (1, m * n, m), (3 * padded_n, padded_n, 1))

    @pytest.mark.parametrize("dtype", WIDTHS, ids=str)
    @pytest.mark.parametrize(
        ("shape", "source", "target"),
        [
            ((1, 1), (9, 9), (5, 5)),
            ((33, 7), (7, 1), (8, 1)),
            ((40, 50), (50, 1), (50, 1)),
            ((40, 50), (200, 3), (50, 1)),
            ((40, 50), (50, 1), (150, 2)),
            ((40, 50), (0, 0), (56, 1)),
            ((40, 50), (0, 1), (56, 1)),
            ((40, 50), (1, 0), (56, 1)),
            ((40, 50), (1, 1), (56, 1)),
            ((3, 1, 4, 5, 37), (1000, 77, 40, 160, 1), (800, 3, 200, 40, 1)),
            ((2,) * 16, [2**i for i in range(16)], [2**i for i in range(15, -1, -1)]),
            ((70_000, 2, 16), (33, 16, 1), (48, 24, 1)),
        ],
    )
    def test_copies_any_strides(self, dtype, shape, source, target):
        self.check_copy(dtype, shape, source, target)

    def test_an_empty_copy_writes_nothing(self):
        target = torch.ones(4, 32, device=self.device)
        self.copy(torch.zeros_like(target)[:, :0], target[:, :0])
        assert target.eq(1).all()

    @pytest.mark.parametrize("count", [0, 1, 1000])
    def test_clears_words(self, count):
        words = torch.full((count + 2,), -1, dtype=torch.int32, device=self.device)
        assert self.status("clear", abi.ClearArgs(abi.Header(), words.data_ptr() + 4, count)) == 0
        assert words.tolist() == [-1, *[0] * count, -1]

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize("activation", FUNCTIONS)
    @pytest.mark.parametrize("n", [37, 64])
    def test_adds_and_activates(self, dtype, activation, n):
        product = self.random(3, 2, 5, n, dtype=torch.promote_types(dtype, torch.float32))
        bias = self.random(n, dtype=dtype).expand(2, 5, n)
        c = self.random(2, n, 5, dtype=product.dtype).mT
        pre, padded = self.blank(2, n, 5, dtype=dtype).mT, self.blank(2, 5, n + 8, dtype=dtype)
        out = padded[..., :n]
        self.finish(product, "gemm", activation, -0.5, bias=bias, c=c, pre=pre, out=out)
        exact = product.double().sum(0) + bias.double() - 0.5 * c.double()
        assert_rounded(pre, exact)
        assert_rounded(out, FUNCTIONS[activation](exact))
        assert padded[..., n:].isnan().all()

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize("activation", FUNCTIONS)
    def test_gates_and_backpropagates(self, dtype, activation):
        shape, act = (2, 9, 43), FUNCTIONS[activation]
        p, u = (self.random(1, *shape, dtype=dtype) for _ in "pu")
        out, gate, up, out_up = (self.blank(*shape, dtype=dtype) for _ in range(4))
        self.finish(p, "gated_gemm", activation, up=u, pre=gate, pre_up=up, out=out)
        assert torch.equal(gate, p[0])
        assert torch.equal(up, u[0])
        assert_rounded(out, act(gate.double()) * up.double())

        grad = self.random(1, *shape, dtype=dtype)
        self.finish(grad, "activation_grad", activation, pre=gate, out=out)
        assert_rounded(out, backpropagated(activation, grad[0], gate))
        self.finish(grad, "gate_grad", activation, pre=gate, pre_up=up, out=out, out_up=out_up)
        assert_rounded(out, backpropagated(activation, grad[0].double() * up, gate))
        assert_rounded(out_up, grad[0].double() * act(gate.double()))

    @pytest.mark.parametrize("activation", FUNCTIONS)
    def test_activations_at_special_values(self, activation):
        values = [0.0, torch.nan, -1e4, -100, -12, 12, 100, 1e4, 1e-30]
        pre = torch.tensor([[values]], device=self.device)
        out, ones = torch.empty_like(pre), torch.ones_like(pre)
        self.finish(pre[None], "gemm", activation, out=out)
        assert_rounded(out, FUNCTIONS[activation](pre.double()))
        self.finish(ones[None], "activation_grad", activation, pre=pre, out=out)
        assert_rounded(out, backpropagated(activation, ones, pre))

    @pytest.mark.parametrize("dtype", BYTES, ids=str)
    def test_saturates_every_half_value(self, dtype):
        values = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
        values = torch.cat([values, values.nextafter(2 * values), values * 1e30]).view(1, -1, 64)
        out = torch.zeros(values.shape, dtype=dtype, device=self.device)
        self.finish(values.to(self.device)[None], out=out)
        expected = saturated(values, dtype)
        torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize("dtype", BYTES, ids=str)
    @pytest.mark.parametrize("terms", [0, 2, 20])
    def test_writes_bytes_with_any_strides(self, dtype, terms):
        product = torch.randint(-300, 300, (terms, 2, 5, 37), device=self.device) / 4
        bias = torch.arange(-18, 19, device=self.device).bfloat16().expand(2, 5, 37)
        exact = (product.sum(0) + bias).relu().cpu()
        for strides, offset in (((240, 48, 1), 0), ((200, 39, 1), 3), ((200, 1, 5), 0)):
            memory = torch.ones(512, device=self.device).to(dtype)
            out = memory.as_strided(exact.shape, strides, offset)
            self.finish(product, "gemm", "relu", bias=bias, out=out)
            expected = torch.ones(512, dtype=torch.float64)
            expected.as_strided(exact.shape, strides, offset).copy_(saturated(exact, dtype))
            assert torch.equal(memory.cpu().double(), expected), strides

    def test_finishes_in_place(self):
        out, c = (self.random(1, 6, 40, dtype=torch.float32) for _ in "oc")
        exact = out.double() + 2 * c.double()
        self.finish(out[None], beta=2, c=c, out=out)
        assert_rounded(out, exact)
        exact = out.double() + 2 * c.double()
        self.finish(out[None], beta=2, c=c, out=c)
        assert_rounded(c, exact)

    def test_no_terms_leave_the_addends(self):
        product = torch.empty(0, 1, 3, 20, device=self.device)
        bias = self.random(20, dtype=torch.bfloat16).expand(1, 3, 20)
        out = self.blank(1, 3, 20, dtype=torch.bfloat16)
        self.finish(product, "gemm", "relu", bias=bias, out=out)
        assert torch.equal(out, bias.relu())

    @pytest.mark.parametrize("bias_dtype", [torch.int8, torch.uint8, torch.int32], ids=str)
    def test_integers_wrap(self, bias_dtype):
        product, c = torch.randint(-(2**31), 2**31, (2, 1, 4, 32), device=self.device).int()
        bias = torch.arange(-128, 128, 8, device=self.device).to(bias_dtype).expand(1, 4, 32)
        out = torch.zeros_like(c)
        self.finish(product[None], beta=-3, bias=bias, c=c, out=out)
        assert torch.equal(out, (product.long() + bias - 3 * c.long()).int())

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize(("terms", "n"), [(8, 40), (9, 3), (127, 96), (1024, 136), (1500, 77)])
    def test_sums_rows(self, dtype, terms, n):
        rows = torch.randint(-8, 9, (terms, 2, 1, n), device=self.device).to(dtype)
        padded = self.blank(2, 1, n + 40, dtype=torch.promote_types(dtype, torch.float32))
        self.finish(rows, out=padded[..., :n])
        assert torch.equal(padded[..., :n].double(), rows.double().sum(0))
        assert padded[..., n:].isnan().all()

    @pytest.mark.parametrize("terms", [12, 130, 2000, 60_000])
    def test_a_sum_of_many_terms_errs_as_little_as_one_rounding(self, terms):
        rows = torch.rand(terms, 1, 1, 64).to(self.device)
        out, exact = self.blank(1, 1, 64, dtype=torch.float32), rows.double().sum(0)
        self.finish(rows, out=out)
        assert (out - exact).norm() < 2**-24 * exact.norm()

    @pytest.mark.parametrize("terms", [9, 70])
    def test_gates_and_gradients_take_many_terms(self, terms):
        product, up = torch.randint(-8, 9, (2, terms, 2, 9, 77), device=self.device).float()
        out, out_up = (self.blank(2, 9, 77, dtype=torch.float32) for _ in "ou")
        self.finish(product, "gated_gemm", "relu", up=up, out=out)
        assert torch.equal(out, product.sum(0).relu() * up.sum(0))
        self.finish(product, "gate_grad", "relu", pre=up[0], pre_up=up[1], out=out, out_up=out_up)
        assert torch.equal(out, product.sum(0) * up[1] * (up[0] > 0))
        assert torch.equal(out_up, product.sum(0) * up[0].relu())

    def test_a_sum_does_not_depend_on_alignment(self):
        rows = self.random(700, 1, 1, 64, dtype=torch.float32)
        whole, part = (self.blank(1, 1, n, dtype=torch.float32) for n in (64, 61))
        self.finish(rows, out=whole)
        self.finish(rows[..., 3:], out=part)
        assert torch.equal(part, whole[..., 3:])

    def test_refuses_what_it_cannot_do(self):
        single = torch.ones(1, 1, 8, device=self.device)
        whole = single.int()
        assert self.finish_status(single[None], out=whole) == REFUSED
        narrow = single.to(torch.int8)
        assert (
            self.finish_status(single[None], "activation_grad", pre=single, out=narrow) == REFUSED
        )
        assert self.finish_status(whole[None], activation="gelu", out=whole) == REFUSED
        assert self.status("copy", abi.CopyArgs(element_bytes=3, rank=2)) == REFUSED
        assert self.status("clear", abi.ClearArgs(), version=abi.VERSION + 1) == WRONG_ABI
        assert self.status("copy", abi.ClearArgs()) == WRONG_ABI
