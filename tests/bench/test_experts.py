"""The suites for mixtures of experts, on CPU tensors."""

import sys
from types import SimpleNamespace

import pytest
import torch

import torch_cutlass
from bench import experts, suites
from tests.bench.test_bench import bench, saved, small_shapes  # noqa: F401
from tests.bench.test_quantized import product
from tests.support.emulator.gpu import CPU

SHAPES = """{
    "experts": {"shapes": [[4, 200, 128, 256]]},
    "experts_decode": {"shapes": [[8, 5, 24, 32], [3, 9, 24, 32]]},
    "experts_layer": {"shapes": [[37, 6, 2, 32, 24]]},
    "experts_fp8": {"shapes": [[37, 3, 2, 64, 128]]}
}"""
ALIGNMENT = 128


def deep_gemm_grouped(a, b, out, owners, compiled_dims):
    """As on Hopper, a block of rows goes to the group of its first."""
    (a, scale_a), (b, scale_b) = a, b
    assert all(x.is_contiguous() for x in (a, scale_a.T, b, scale_b, owners))
    assert (owners.dtype, len(owners), len(out) % ALIGNMENT) == (torch.int32, len(out), 0)
    for start in range(0, len(out), ALIGNMENT):
        rows, group = slice(start, start + ALIGNMENT), owners[start]
        out[rows] = product(a[rows], b[group].T, scale_a[rows], scale_b[group].T)
    out[owners < 0] = torch.nan


@pytest.fixture(autouse=True)
def deep_gemm(monkeypatch, tmp_path):
    (tmp_path / "moe.json").write_text(SHAPES)
    library = SimpleNamespace(
        m_grouped_fp8_gemm_nt_contiguous=deep_gemm_grouped,
        get_mk_alignment_for_contiguous_layout=lambda: ALIGNMENT,
        set_pdl=bool,
        __spec__=None,
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", library)


def test_each_suite_agrees_and_counts_its_work(tmp_path):
    assert bench("moe --shapes moe.json --json out.json") == 0
    report = saved(tmp_path)
    means = {name: summary["geometric_mean"] for name, summary in report["summaries"].items()}
    assert means == dict.fromkeys(suites.GROUPS["moe"], pytest.approx(2))
    flops = {r["suite"]: r["flops"] for r in report["results"]}
    assert flops["experts"] == flops["experts_deepgemm"] == 2 * 200 * 128 * 256
    assert flops["experts_layer"] == 3 * 2 * (37 * 2) * 32 * (3 * 24)
    assert sum(r["suite"].startswith("experts_fp8") for r in report["results"]) == 4
    assert all(suites.suite_shapes(name, suites.SHAPES_FILE) for name in means)


def test_groups_are_uneven_unpadded_and_the_same_each_time():
    sizes = experts.uneven_sizes(128, 65536)
    assert (sizes.sum(), sizes.eq(0).sum()) == (65536, 1)
    assert 2 * 512 < sizes.max() < 6 * 512
    assert (sizes % 8).any()
    assert torch.equal(sizes, experts.uneven_sizes(128, 65536))


def test_pytorch_gets_no_ragged_axis_with_a_stride_of_one():
    """On a GPU that would take group sizes that are multiples of 8, or trap."""
    forward, input_grad, weight_grad = (c.operands for c in experts.training(3, 40, 16, 24, CPU))
    strides = forward[0].stride(0), input_grad[0].stride(0)
    assert (*strides, weight_grad[0].stride(1), weight_grad[1].stride(0)) == (24, 16, 16, 24)


def test_a_case_that_cannot_be_made_or_run_does_not_end_the_run(monkeypatch, tmp_path):
    right = torch_cutlass.grouped_gemm

    def grouped_gemm(a, b, offs):
        if len(offs) == 8:
            raise TypeError("too many")
        return right(a, b, offs)

    monkeypatch.setattr(torch_cutlass, "grouped_gemm", grouped_gemm)
    monkeypatch.setattr(torch_cutlass.nn, "Experts", None)
    assert bench("experts_layer experts_decode --shapes moe.json --json out.json") == 1
    assert [bool(r["fault"]) for r in saved(tmp_path)["results"]] == [True, True, False]
