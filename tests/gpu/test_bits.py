"""The same inputs give the same bits, and with `batch_invariant` so does the same row."""

import pytest
import torch

from tests.support.cases import normal, results_and_gradients
from tests.support.op_fixtures import each_op, op_fixture  # noqa: F401
from tests.support.op_table import assert_same_bits
from torch_cutlass import gated_gemm, gemm, linear, nn, options
from torch_cutlass.testing.cases import Size

OPS = {
    "linear": lambda x, weight, bias: linear(x, weight),
    "fused": lambda x, weight, bias: linear(x, weight, bias, activation="gelu"),
    "fp32": lambda x, weight, bias: gemm(x, weight.T, out_dtype=torch.float32),
    "gated": lambda x, weight, bias: gated_gemm(x, *weight.T.chunk(2, dim=1)),
}


def layer(m, n, k):
    weight = normal(n, k, device="cuda", scale=k**-0.5)
    return normal(m, k, device="cuda"), weight, normal(n, device="cuda")


def assert_a_hundred_runs_agree(op, sizes):
    """Sums of integers would come out the same in any order."""
    tensors = op.tensors(sizes)
    for x in tensors.values():
        if x.is_floating_point() or x.is_complex():
            x.copy_(torch.randn_like(x, dtype=x.dtype if x.itemsize > 1 else torch.float32))
    assert_same_bits(op.run(tensors) for _ in range(100))


@pytest.mark.parametrize(
    "sizes", [Size(96, 1024, 8192), Size(1, 512, 8192), Size(2048, 64, 512)], ids=str
)
@each_op()
def test_a_hundred_runs_of_a_long_sum_agree(op, sizes):
    assert_a_hundred_runs_agree(op, sizes)


@each_op(lambda op: op.dtype.itemsize <= 2 and op.pack != "conv")
def test_a_hundred_runs_with_a_last_wave_agree(op):
    assert_a_hundred_runs_agree(op, Size(2176, 2048, 4096))


@pytest.mark.parametrize("module_type", [nn.MLP, nn.GatedMLP])
def test_a_hundred_backward_passes_agree(module_type):
    module = module_type(256, 512, device="cuda", dtype=torch.bfloat16)
    x = normal(4096, 256, device="cuda").requires_grad_()

    def gradients():
        return torch.autograd.grad(module(x), [x, *module.parameters()], x.detach())

    first = gradients()
    assert all(all(map(torch.equal, gradients(), first)) for _ in range(100))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("n", "k"), [(1024, 6144), (202, 1001)], ids=["split", "ragged"])
def test_a_row_depends_on_neither_m_nor_its_position(op, n, k, each_family):
    x, weight, bias = layer(4096, n, k)
    with options(batch_invariant=True):
        whole = OPS[op](x, weight, bias)
        for m in (1, 2, 8, 17, 64, 65, 128, 129, 512, 1000, 4095):
            for start in (0, (4096 - m) // 3, 4096 - m):
                rows = slice(start, start + m)
                assert torch.equal(OPS[op](x[rows], weight, bias), whole[rows]), (m, start)


@pytest.mark.parametrize("module_type", [nn.MLP, nn.GatedMLP])
def test_a_block_gives_a_row_the_same_bits_in_training_and_decoding(module_type):
    module = module_type(512, 1024, device="cuda", dtype=torch.bfloat16)
    x = normal(1000, 512, device="cuda")
    with options(batch_invariant=True):
        trained, _ = results_and_gradients(module, [x])
        with torch.inference_mode():
            assert torch.equal(module(x[777:778]), trained[777:778])


def test_a_zero_keeps_its_sign_at_any_batch_size():
    x = torch.zeros(4096, 6144, dtype=torch.bfloat16, device="cuda")
    weight = -torch.ones_like(x[:1024])
    with options(batch_invariant=True):
        alone, among_many = linear(x[:1], weight), linear(x, weight)[:1]
    assert torch.equal(alone.view(torch.int16), among_many.view(torch.int16))
