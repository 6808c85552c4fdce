"""The suites for narrow types, on CPU tensors."""

import sys
from types import SimpleNamespace

import pytest
import torch

import torch_cutlass
from bench import measure, quantized, suites
from tests.bench.test_bench import Timer, bench, saved, small_shapes  # noqa: F401
from tests.support.emulator.gpu import CPU

SHAPES = """{
    "quantized_large": {"shapes": [[20, 256, 384]]},
    "quantized_small": {"shapes": [[1, 256, 384]]},
    "int4": {"shapes": [[16, 40, 256], [64, 40, 256], [257, 40, 72]]},
    "float8_linear": {"shapes": [[144, 160, 256]]},
    "float8_operands": {"shapes": [[20, 136]]},
    "quantize": {"shapes": [[136, 264]]}
}"""


def product(a, b, scale_a, scale_b):
    if scale_a.dim() and scale_a.shape[1] > 1:
        scale_a = scale_a.repeat_interleave(128, 1)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.double() * scale_a) @ (b.double() * scale_b)).bfloat16()


def scaled_mm(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    """As on Hopper, which takes block scales in one layout, and for no single row."""
    assert (a.is_contiguous(), b.T.is_contiguous(), out_dtype) == (True, True, torch.bfloat16)
    if scale_a.dim() and scale_a.shape[1] > 1:
        assert (scale_a.stride(), scale_b.stride()) == ((1, len(a)), (1, len(scale_b)))
        if len(a) % 4:
            raise RuntimeError("not supported\nin detail")
    return product(a, b, scale_a, scale_b)


def deep_gemm_nt(a, b, out, compiled_dims):
    assert a[1].stride() == (1, len(out) + -len(out) % 4)
    assert b[1].is_contiguous()
    out.copy_(product(a[0], b[0].T, a[1], b[1].T))


@pytest.fixture(autouse=True)
def hopper_libraries(monkeypatch, tmp_path):
    (tmp_path / "quantized.json").write_text(SHAPES)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    library = SimpleNamespace(fp8_gemm_nt=deep_gemm_nt, set_pdl=bool, __spec__=None)
    monkeypatch.setitem(sys.modules, "deep_gemm", library)


def test_each_suite_agrees_and_a_refused_shape_is_left_out(tmp_path, capsys):
    assert bench("narrow --shapes quantized.json --json out.json") == 0
    report = saved(tmp_path)
    means = {name: summary["geometric_mean"] for name, summary in report["summaries"].items()}
    expected = dict.fromkeys(suites.GROUPS["narrow"], pytest.approx(2))
    assert means == expected | {"fp8_block_small": None}
    assert "left out: torch._scaled_mm refuses it: not supported\n" in capsys.readouterr().out
    int4 = [(r["suite"], r["case"]) for r in report["results"] if r["suite"].startswith("int4")]
    assert int4 == [
        ("int4_decode", "16x40x256 int4"),
        ("int4_batch", "64x40x256 int4"),
        ("int4_prefill", "257x40x72 int4"),
    ]
    assert all(suites.suite_shapes(name, suites.SHAPES_FILE) for name in means)


def test_a_missing_deepgemm_is_no_failure(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    assert bench("deepgemm --shapes quantized.json") == 0
    assert "left out: cannot import deep_gemm" in capsys.readouterr().out


def test_a_packed_weight_is_timed_on_copies_of_its_own(monkeypatch):
    given = []
    monkeypatch.setattr(measure, "Timer", lambda tensors: given.append(tensors) or Timer(tensors))
    assert bench("int4_decode --shapes quantized.json") == 0
    assert [tensors[1].nbytes for tensors in given] == [40 * 256 // 2, 40 * 256 * 2]


def test_quantize_meets_a_copy_that_moves_as_many_bytes():
    (case,) = quantized.quantize([((1, 128), True)], 128, 256, CPU)
    assert 2 * case.their_operands[0].nbytes == 128 * 256 * (2 + 1 + 1) + 2 * 256 * 4


def test_a_gates_gradient_meets_a_copy_of_its_inputs_and_its_three_forms():
    cases = {case.label: case for case in quantized.training_operands("row", 128, 256, CPU)}
    (copied,) = cases["silu gate's gradient and T"].their_operands
    assert 2 * copied.nbytes == 128 * 256 * (3 * 2 + 5) + (128 + 3 * 256) * 4


def test_wrong_scales_are_not_timed(monkeypatch, capsys):
    right = torch_cutlass.quantize

    def quantize(x, **settings):
        q, scale, *rest = right(x, **settings)
        return q, scale * 1.001, *rest

    monkeypatch.setattr(torch_cutlass, "quantize", quantize)
    assert bench("quantize --shapes quantized.json") == 1
    assert capsys.readouterr().out.count("FAILED: output 1") == len(quantized.ONE_PASS)
