"""`compress_2to4`, its inverse, and the format that users store."""

from ctypes import CDLL
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from tests.support import TESTS
from tests.support.emulator.sparse import decoded
from tests.support.quantized_cases import BF16, E4M3, E5M2, F16, F32
from tests.support.sparse_cases import LAYOUTS, sparse_integers
from torch_cutlass.catalog.sparse.format import FORMAT_VERSION
from torch_cutlass.codegen.toolchain import CSRC, cutlass_include, host_compiler, nvcc, run
from torch_cutlass.ops.sparse import compress, compress_2to4, decompress_2to4

DTYPES = [BF16, F16, E4M3, E5M2, torch.int8, torch.uint8, F32]
ONE_OF_EACH_WIDTH = [torch.int8, BF16, F32]


def same_bits(x, y):
    return x.dtype == y.dtype and torch.equal(*(z.contiguous().view(torch.uint8) for z in (x, y)))


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    library = tmp_path_factory.mktemp("sparse") / "oracle.so"
    flags = ("-std=c++17", "-shared", "-cudart=none", "-cudadevrt=none", "-Xcompiler=-fPIC")
    command = (nvcc().path, "-ccbin", host_compiler().path, f"-I{cutlass_include()}", f"-I{CSRC}")
    run([*command, *flags, TESTS / "support/sparse_oracle.cpp", "-o", library], cwd=library.parent)
    return CDLL(str(library))


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH, ids=str)
def test_each_code_lies_where_cutlass_reads_it(oracle, dtype):
    m, k, width = 150, 300, 2 if dtype == F32 else 4
    # With half of every group held, the codes are those that any compressor must give.
    places = torch.rand(m, k // width, width).argsort(-1)[..., : width // 2].sort(-1).values
    a = torch.zeros(m, k // width, width).scatter(2, places, 1).flatten(1).to(dtype)
    codes = places[..., 0] + 4 * places[..., 1] if width == 4 else 0b0100 + 0b1010 * places[..., 0]
    starts = product(range(m), range(0, k, width))
    nibbles = torch.tensor([oracle.nibble_of(dtype.itemsize, m, k, *start) for start in starts])
    meta = compress_2to4(a)[1].flatten().long()
    assert torch.equal(meta[nibbles // 2] >> nibbles % 2 * 4 & 0xF, codes.flatten())


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH, ids=str)
def test_the_stored_sample_is_read_and_written_alike(device, dtype):
    stored = load_file(TESTS / "stored" / f"sparse_format_{FORMAT_VERSION}.safetensors")
    a = stored[f"{dtype.itemsize}.a"].to(device, dtype)
    values, meta = (stored[f"{dtype.itemsize}.{name}"].to(device) for name in ("values", "meta"))
    assert same_bits(decompress_2to4(values, meta, a.shape[1]), a)
    new_values, new_meta = compress_2to4(a)
    assert same_bits(new_values, values)
    assert same_bits(new_meta.flatten(2), meta)


def test_every_pattern_of_a_group(device):
    patterns = [held for held in product((0, 1), repeat=4) if sum(held) <= 2]
    a = (torch.tensor(patterns) * torch.tensor([1, 2, 3, 4])).to(device, BF16)
    values, meta = (x.cpu() for x in compress_2to4(a))
    assert torch.equal(decoded(values, meta.flatten(1), 4), a.double().cpu())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_round_trip_in_slices(device, dtype, monkeypatch):
    monkeypatch.setattr(compress, "_SLICE_VALUES", 64 * 140)
    for m, k in [(1, 1), (3, 6), (64, 128), (200, 131), (0, 8), (8, 0)]:
        a = sparse_integers(dtype, m, k, device)
        values, meta = compress_2to4(a)
        assert values.is_contiguous()
        assert meta.is_contiguous()
        assert torch.equal(decompress_2to4(values, meta, k).float(), a.float())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    a = sparse_integers(BF16, 70, 72, device)
    assert all(map(same_bits, compress_2to4(LAYOUTS[layout](a)), compress_2to4(a)))


@pytest.mark.parametrize("dtype", [BF16, F16, E5M2], ids=str)
def test_negative_zeros_are_zeros_and_other_values_keep_their_bits(device, dtype):
    tiny = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    a = (
        torch.tensor([[-0.0, tiny, -0.0, -torch.inf, -0.0, -0.0, torch.nan, 1]])
        .to(dtype)
        .to(device)
    )
    kept = torch.tensor([[tiny, -torch.inf, torch.nan, 1]]).to(dtype)
    assert same_bits(compress_2to4(a)[0].cpu(), kept)


@pytest.mark.parametrize("dtype", [BF16, E4M3, torch.int8], ids=str)
def test_a_dense_group_is_refused_with_the_first_place(device, dtype, monkeypatch):
    monkeypatch.setattr(compress, "_SLICE_VALUES", 1)
    a = torch.zeros(200, 23)
    a[130, 20:] = a[131, :4] = a[199, :4] = 1
    a[130, 8:12] = torch.tensor([-128, 0, 2, 3])
    with pytest.raises(RuntimeError, match=r"not 2:4 sparse: row 130 has \[-128.*from column 8 on"):
        compress_2to4(a.to(dtype).to(device))
    a[130, 8] = 0
    with pytest.raises(RuntimeError, match=r"row 130 has .* from column 20 on"):
        compress_2to4(a.to(dtype).to(device))


def test_fp32_keeps_one_of_two():
    with pytest.raises(RuntimeError, match=r"row 0 has \[1.0, 2.0\] from column 2 on.*one of each"):
        compress_2to4(torch.tensor([[0.0, 0, 1, 2]]))


def test_the_results_have_no_gradient():
    values, meta = compress_2to4(sparse_integers(BF16, 4, 8).requires_grad_())
    assert not values.requires_grad
    assert not decompress_2to4(values.requires_grad_(), meta, 8).requires_grad
