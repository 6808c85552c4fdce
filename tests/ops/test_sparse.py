"""`sparse_gemm` on the CPU, and among the rest of PyTorch."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from tests.support.quantized_cases import BF16, E4M3, F16, F32
from tests.support.sparse_cases import SparseValues, assert_exact, integers, sparse_integers
from torch_cutlass.ops.sparse import compress_2to4, decompress_2to4, sparse_gemm

M, N, K = 10, 6, 24


class TestReference(SparseValues):
    device = "cpu"


@pytest.fixture
def a():
    return sparse_integers(BF16, M, K)


@pytest.fixture
def arguments(a):
    values, meta = compress_2to4(a)
    return {"values": values, "meta": meta, "b": integers(BF16, K, N), "bias": integers(BF16, M)}


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("values", torch.Tensor.double, "values is torch.float64, but must be"),
        ("values", torch.flatten, r"values has shape \(120,\), but must be a matrix"),
        ("meta", torch.Tensor.short, "meta is torch.int16, but must be torch.uint8"),
        ("meta", torch.flatten, r"meta has shape \(512,\).*\(1, 1, 512\)"),
        ("b", lambda b: b[:20], "the K of b is 20, but .* compresses to 10 columns"),
        ("b", lambda b: b[None], "b has shape .*, but must be a matrix"),
        ("b", torch.Tensor.half, "b is torch.float16, but with torch.bfloat16 values"),
        ("bias", lambda bias: bias[:N], r"bias has shape \(6,\).*for each row, \(10,\)"),
        ("bias", torch.Tensor.float, "bias is torch.float32, but must be torch.bfloat16"),
        ("out_dtype", lambda _: F16, "out_dtype is torch.float16, but must be torch.bfloat16 or"),
    ],
)
def test_bad_arguments(arguments, place, name, change, message):
    arguments = {key: x.to(place) for key, x in arguments.items()}
    with pytest.raises(RuntimeError, match=f"cutlass.sparse_gemm: .*{message}"):
        sparse_gemm(**arguments | {name: change(arguments.get(name))})


def test_bad_arguments_of_the_compressor(a):
    with pytest.raises(RuntimeError, match=r"compress_2to4: a is torch\.float64, but must be"):
        compress_2to4(a.double())
    with pytest.raises(RuntimeError, match=r"compress_2to4: a has shape .* must be a matrix"):
        compress_2to4(a[None])
    with pytest.raises(RuntimeError, match=r"decompress_2to4: values .* and k is 32"):
        decompress_2to4(*compress_2to4(a), 32)


def test_integer_sums_wrap_to_32_bits():
    one, largest = torch.ones(1, 1, dtype=torch.int8), torch.iinfo(torch.int32).max
    bias = torch.tensor([largest], dtype=torch.int32)
    assert sparse_gemm(*compress_2to4(one), one, bias).item() == -largest - 1


def test_values_have_no_gradient(arguments):
    arguments["values"].requires_grad_()
    out = sparse_gemm(**arguments)
    with pytest.raises(RuntimeError, match="sparse_gemm: values has no gradient"):
        out.sum().backward()


def test_with_fp8_operands_only_the_bias_has_a_gradient():
    a, b = sparse_integers(E4M3, 4, K), integers(E4M3, K, N)
    bias = integers(BF16, 4).requires_grad_()
    sparse_gemm(*compress_2to4(a), b, bias).sum().backward()
    assert bias.grad.eq(N).all()
    out = sparse_gemm(*compress_2to4(a), b.requires_grad_())
    with pytest.raises(RuntimeError, match="sparse_gemm: an FP8 b has no gradient"):
        out.sum().backward()


def test_transforms():
    a, b, bias = sparse_integers(F32, M, K), integers(F32, K, N), integers(F32, M)
    compressed = compress_2to4(a)

    def ours(b, bias):
        return sparse_gemm(*compressed, b, bias)

    def dense(b, bias):
        return a @ b + bias[:, None]

    for transform in (
        lambda f: torch.func.jvp(f, (b, bias), (b + 1, bias - 1)),
        lambda f: torch.func.jvp(lambda bias: f(b, bias), (bias,), (bias - 1,)),
        lambda f: torch.func.vmap(f, (0, None))(torch.stack((b, -b)), bias),
        lambda f: torch.func.hessian(lambda b: f(b, bias).square().sum())(b[:, :1]),
    ):
        torch.testing.assert_close(transform(ours), transform(dense), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_autocast(a, arguments, dtype):
    b, bias = arguments["b"].float(), arguments["bias"].float()
    narrow = sparse_integers(E4M3, M, K)
    with torch.autocast("cpu", dtype):
        out = sparse_gemm(**arguments | {"b": b, "bias": bias})
        of_fp8 = sparse_gemm(*compress_2to4(narrow), b.to(E4M3))
    assert_exact(out, a.to(dtype), b, bias)
    assert_exact(of_fp8, narrow, b)


def test_flops_are_those_of_the_dense_product(arguments):
    with FlopCounterMode(display=False) as counter:
        sparse_gemm(**arguments)
    assert counter.get_total_flops() == 2 * M * N * K


def test_schemas_and_fakes(a, arguments):
    values, meta, b, bias = arguments.values()
    ops, checks = (
        torch.ops.cutlass,
        ("test_schema", "test_faketensor", "test_autograd_registration"),
    )
    for op, args in (
        (ops.sparse_gemm, (values, meta, b.requires_grad_(), bias)),
        (ops.compress_2to4, (a,)),
        (ops.decompress_2to4, (values, meta, K)),
    ):
        assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_size():
    backend = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=backend, dynamic=True, fullgraph=True)
    def layer(a, x, bias):
        return sparse_gemm(*compress_2to4(a), x.T, bias)

    for m, n, k in [(130, 8, 200), (140, 17, 220)]:
        a, x, bias = sparse_integers(BF16, m, k), integers(BF16, n, k), integers(BF16, m)
        out = layer(a, x.requires_grad_(), bias)
        assert_exact(out, a, x.T, bias)
        out.sum().backward()
        assert torch.equal(x.grad.double(), a.double().sum(0).expand(n, k))
    assert backend.frame_count == 1


def test_export(a, arguments):
    class Layer(torch.nn.Module):
        def forward(self, values, meta, b, bias):
            return sparse_gemm(values, meta, b, bias)

    program = torch.export.export(Layer(), tuple(arguments.values()))
    assert_exact(program.module()(*arguments.values()), a, arguments["b"], arguments["bias"])
