"""The compile backend as a part of PyTorch: registration, options, caches and generated code."""

import inspect
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import pad_mm
from torch._inductor.utils import get_code, run_and_get_code

from tests.support import ROOT
from tests.support.cases import integers, normal
from tests.support.compiling import (
    REPLACE_ALL,
    assert_as_accurate,
    calls,
    compiled,
    fusions,
    interpreted,
)
from torch_cutlass import compile_report
from torch_cutlass.compiler import algebra, alignment, backend, products

ENTRY_POINT = "torch_cutlass.compiler.backend:backend"


def mlp(x, up, bias, down):
    """All of it fuses, so Inductor has no kernel to compile."""
    return F.linear(F.gelu(F.linear(x, up, bias)), down)


def mlp_arguments(device="cpu"):
    shapes = (2, 8, 16), (32, 16), (32,), (16, 32)
    return [normal(*shape, scale=0.5, device=device).requires_grad_() for shape in shapes]


def run_python(code, *folders):
    path = os.pathsep.join(map(str, (*folders, ROOT)))
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, check=True)


def test_importing_the_package_names_the_backend_without_importing_dynamo():
    run_python(
        "import sys, torch, torch_cutlass\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "assert 'cutlass' in torch.compiler.list_backends()"
    )


def test_the_entry_point_needs_no_import(tmp_path):
    assert f'cutlass = "{ENTRY_POINT}"' in (ROOT / "pyproject.toml").read_text()
    metadata = tmp_path / "installed-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ncutlass = {ENTRY_POINT}")
    run_python("import torch; torch.compile(torch.mm, backend='cutlass')", tmp_path)


def test_by_default_cpu_products_stay_with_inductor():
    with interpreted() as graphs:
        compiled(mlp, None)(*mlp_arguments())
    assert calls(graphs[0])["mm"] == calls(graphs[0])["addmm"] == 1
    reason = "on the CPU our ops run a slow reference"
    assert str(compile_report(clear=True)).splitlines() == [
        "0 products replaced, 0 of them fused; 2 left to Inductor",
        f"  1 x forward addmm bfloat16 (16, 16) @ (16, 32): left: {reason}",
        f"  1 x forward mm bfloat16 (16, 32) @ (32, 16): left: {reason}",
    ]
    assert not compile_report().outcomes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutlass.replace": True}, r"unknown options \['cutlass.replace'\]"),
        ({"cutlass.replace_all": "no"}, "must be True or False, not 'no'"),
        ({"cutlass.skip_fusions": "gate"}, "must list some of .*, not 'gate'"),
        ({"no_such_option": True}, "Unexpected optimization option no_such_option"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(mlp, options)(*mlp_arguments())


def test_the_report_survives_a_cache_hit_and_the_key_holds_the_options(device):
    def compile_and_count_hits(options):
        counters.clear()
        assert_as_accurate(compiled(mlp, options), mlp, *mlp_arguments(device))
        return counters["inductor"]["fxgraph_cache_hit"]

    compile_and_count_hits(REPLACE_ALL)
    report = compile_report()
    assert (len(report.replaced), len(report.fused)) == (6, 2)
    assert compile_and_count_hits(REPLACE_ALL) == 2
    assert compile_report() == report
    assert compile_and_count_hits({**REPLACE_ALL, "cutlass.skip_fusions": ["sum"]}) == 0


def test_the_cache_key_holds_the_policy(monkeypatch):
    keys = []
    monkeypatch.setattr(
        compile_fx,
        "compile_fx",
        lambda module, _, config_patches, **__: keys.append(repr(config_patches)) or module,
    )
    for reason in (None, "no kernel is built"):
        monkeypatch.setattr(backend, "why_keep_pytorch", lambda *_, reason=reason, **__: reason)
        compiled(mlp, None)(*mlp_arguments())
    assert ["no kernel is built" in key for key in keys] == [False, True]


class Scaling(CustomGraphPass):
    def __init__(self, alpha):
        self.alpha = alpha

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default):
            node.kwargs = {"alpha": self.alpha}

    def uuid(self):
        return self.alpha


def test_a_users_pass_runs_first_and_is_in_the_cache_key():
    bias, a, b = integers(8), integers(8, 16), integers(16, 8)

    def check(options, alpha):
        actual = compiled(lambda c, a, b: c.addmm(a, b), REPLACE_ALL | options)(bias, a, b)
        assert torch.equal(actual.double(), alpha * a.double() @ b.double() + bias)
        assert fusions("forward") == {"bias": 1}

    check({"post_grad_custom_post_pass": Scaling(2)}, 2)
    with config.patch(post_grad_custom_post_pass=Scaling(3)):
        check({}, 3)
    for alpha in (4, 5):  # A plain function turns the cache off.
        check({"post_grad_custom_post_pass": Scaling(alpha).__call__}, alpha)


def test_the_cache_key_covers_what_the_passes_import():
    """Else an upgrade would reuse code that was compiled for other strides or formulas."""
    for used in (alignment.padded_length, algebra.evaluate, backend.rewrite):
        assert inspect.getfile(used) in backend._SOURCES


def test_inductor_pads_only_the_products_that_it_keeps(monkeypatch):
    def why_keep(dtype, *_, **__):
        return "slower" if dtype == torch.float32 else None

    monkeypatch.setattr(products, "why_keep_pytorch", why_keep)
    # Inductor pads only on a GPU, and each release asks some of these.
    for name in ("check_device", "has_triton", "has_triton_for_device", "_pad_pass_measured"):
        monkeypatch.setattr(pad_mm, name, lambda *_: True, raising=False)
    a, b = integers(8, 16), integers(16, 13)
    with interpreted():
        both = compiled(lambda a, b: (a @ b, a.float() @ b.float()), {"force_shape_pad": True})
        assert all(torch.equal(x.double(), a.double() @ b.double()) for x in both(a, b))
    assert sorted(outcome.product for outcome in compile_report().outcomes) == [
        "mm bfloat16 (8, 16) @ (16, 13)",
        "mm float32 (8, 16) @ (16, 16)",
    ]


def head(x, weight, bias):
    return F.linear(x, weight, bias).tanh()


def head_arguments(device):
    shapes = (24, 16), (101, 16), (101,)
    return [normal(*shape, scale=0.3, device=device).requires_grad_() for shape in shapes]


def test_a_misaligned_gradient_is_realigned_once_for_both_products():
    with interpreted() as graphs:
        assert_as_accurate(compiled(head), head, *head_arguments("cpu"))
    assert [calls(graph)["store_aligned"] for graph in graphs] == [0, 1]


@pytest.mark.parametrize("dynamic_rows", [False, True])
def test_the_bias_gradient_of_a_misaligned_layer_is_a_product(dynamic_rows):
    arguments = [x.detach().bfloat16().requires_grad_() for x in head_arguments("cpu")]
    if dynamic_rows:
        torch._dynamo.mark_dynamic(arguments[0], 0)
    with interpreted() as graphs:
        assert_as_accurate(compiled(head), head, *arguments)
    assert (calls(graphs[1])["gemm"], calls(graphs[1])["sum"]) == (3, 0)


def test_inductor_writes_a_misaligned_operand_with_padded_rows():
    with config.patch({"cpp.vec_isa_ok": False, "fx_graph_cache": False}):
        code, *_ = get_code(compiled(lambda x, w: x.sin() @ w), normal(24, 101), normal(101, 16))
    assert code.count("= empty_strided_cpu(") == code.count("cpu((24, 101), (104, 1)") == 1


@pytest.mark.gpu
def test_triton_writes_a_misaligned_gradient_with_padded_rows():
    arguments = head_arguments("cuda")
    _, (_, code) = run_and_get_code(assert_as_accurate, compiled(head, None), head, *arguments)
    assert code.count("cuda((24, 101), ") == code.count("cuda((24, 101), (104, 1)") == 1


@pytest.mark.gpu
def test_reduce_overhead_replays_our_ops():
    counters.clear()
    replayed = compiled(mlp, None, mode="reduce-overhead")
    for _ in range(4):  # Warms up, records, and replays twice.
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_accurate(replayed, mlp, *mlp_arguments("cuda"))
    assert fusions("backward") == {"gelu gradient + bias gradient": 1}
    assert not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    torch.compiler.reset()


def test_a_mode_reaches_inductor():
    seen = []
    spy = config.patch(post_grad_custom_post_pass=lambda _: seen.append(config.triton.cudagraphs))
    with interpreted(), spy:
        compiled(mlp, None, mode="reduce-overhead")(*mlp_arguments())
    assert seen == [True]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_inductor_writes_the_gradients_of_q_k_and_v_side_by_side(is_dynamic, device):
    def heads(x, q, k, v):
        projected = F.linear(x, q), F.linear(x, k), F.linear(x, v)
        return tuple(y.T.sin() for y in projected)

    inputs = [torch.randn(rows, 16, device=device).bfloat16() / 4 for rows in (40, 16, 8, 8)]
    inputs = [x.requires_grad_() for x in inputs]
    if is_dynamic:
        torch._dynamo.mark_dynamic(inputs[0], 0)
    assert_as_accurate(compiled(heads), heads, *inputs)
    assert fusions("forward")["qkv"] == 3
