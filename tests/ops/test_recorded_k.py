"""Packed and 2:4 weights refuse any K but their own."""

import pytest
import torch
from safetensors.torch import load, save

from tests.support.emulator import sparse as emulated_sparse  # noqa: F401
from tests.support.emulator.gpu import EmulatedGpu
from tests.support.quantized_cases import BF16, E4M3, F32
from tests.support.sparse_cases import assert_exact, integers, sparse_integers
from torch_cutlass import (
    compress_2to4,
    decompress_2to4,
    explain,
    mixed_gemm,
    pack_weight,
    sparse_gemm,
    unpack_weight,
)
from torch_cutlass.catalog.manifest import Manifest

N = 8


def packed(k, groups=1, dtype=torch.uint8, device="cpu"):
    q = torch.randint(8, (k, N), device=device).to(dtype)
    weight, scales, _ = pack_weight(q, torch.ones(groups, N, dtype=BF16, device=device))
    return q.double() - 8 * (dtype == torch.uint8), weight, scales


def is_accepted(function, *args):
    try:
        function(*args)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, E4M3], ids=str)
@pytest.mark.parametrize(
    ("k", "groups"), [(128, 1), (100, 1), (1, 1), (129, 1), (64, 2), (128, 2), (96, 3), (256, 4)]
)
def test_a_packed_weight_takes_only_its_own_k(device, dtype, k, groups):
    dense, *parts = packed(k, groups, dtype, device)
    a = integers(BF16, 2, 512, device=device)
    tried = {k - 1, k, k + 1, 32, 64, 100, 128, 192, 256, 512}
    assert [x for x in tried if is_accepted(mixed_gemm, a[:, :x], *parts)] == [k]
    assert torch.equal(mixed_gemm(a[:, :k], *parts), (a[:, :k].double() @ dense).to(BF16))


def test_each_padding_has_a_shape_of_its_own():
    for k in range(1, 129):
        dense, weight, _ = packed(k)
        assert [x for x in (k - 1, k, k + 1) if is_accepted(unpack_weight, weight, x)] == [k]
        assert torch.equal(unpack_weight(weight, k), dense + 8)
    shapes = [packed(k)[1].shape[1:] for k in (128, 126, 100)]
    assert shapes == [(1, 1, 64), (1, 1, 1, 64), (1, 2, 2, 2, 1, 8)]


def test_k_outlasts_slicing_joining_saving_and_compiling(device):
    dense, weight, scales = packed(100)
    weight = load(save({"w": torch.cat([weight[4:], weight[:4]])}))["w"].to(device)
    a, scales, dense = integers(BF16, 2, 128, device=device), scales.to(device), dense.roll(4, 1)
    torch.compiler.reset()
    compiled = torch.compile(mixed_gemm, backend="aot_eager")
    for function in (mixed_gemm, compiled, torch.func.vmap(mixed_gemm, (0, None, None))):
        x = a[:, :100].clone().requires_grad_()
        out = function(x, weight, scales)
        out.sum().backward()
        assert torch.equal(out.cpu(), (x.cpu().double() @ dense).to(BF16))
        assert torch.equal(x.grad[0].cpu(), dense.sum(1).to(BF16))
        with pytest.raises(RuntimeError, match="but this call has K = "):
            function(a, weight, scales)


def test_the_record_costs_no_copy():
    _, *parts = packed(120)
    assert not explain("mixed_gemm", integers(BF16, 8, 120), *parts, gpu="H100").copies
    compressed = compress_2to4(sparse_integers(BF16, 64, 62))
    b = integers(BF16, 62, 8)
    assert not explain("sparse_gemm", *compressed, b, gpu="H100").copies


def test_plans_read_the_split_axis_in_any_strides(monkeypatch):
    dense, weight, scales = packed(100)
    a, b = sparse_integers(BF16, N, 61), integers(BF16, 61, N)
    values, meta = compress_2to4(a)
    with EmulatedGpu(monkeypatch, Manifest([90], ["gemm", "mixed_gemm", "sparse_gemm"])):
        for view in (torch.clone, lambda x: x.transpose(2, -1).contiguous().transpose(2, -1)):
            for x in (integers(BF16, 2, 100), integers(BF16, 300, 100)):
                out = mixed_gemm(x, view(weight), scales)
                assert torch.equal(out, (x.double() @ dense).to(BF16))
            assert_exact(sparse_gemm(values, view(meta), b), a, b)


@pytest.mark.parametrize("dtype", [BF16, torch.int8, F32], ids=str)
@pytest.mark.parametrize("k", [61, 62, 63, 64])
def test_a_compressed_matrix_takes_only_its_own_k(dtype, k):
    a, b = sparse_integers(dtype, N, k), integers(dtype, 66, N)
    values, meta = compress_2to4(a)
    assert [x for x in range(59, 67) if is_accepted(sparse_gemm, values, meta, b[:x])] == [k]
    assert [x for x in range(59, 67) if is_accepted(decompress_2to4, values, meta, x)] == [k]
    for form in (meta, meta.flatten(2)):
        assert_exact(sparse_gemm(values, form, b[:k]), a, b[:k])
