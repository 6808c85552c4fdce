"""Pickles and an exported program that 0.1.0 wrote, from the weights in `stored_samples`."""

import io
import pickle
import sys
import zipfile
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch.nn import functional as F

import torch_cutlass
from tests.support import stored_samples as known
from tests.support.cases import Calls, run_python
from tests.support.stored_samples import BF16, STORED, integers, meaning
from torch_cutlass import conversion_report, migrations
from torch_cutlass.custom import Manifest

X = integers(4, 8, seed=11) / 8
ROUTING = torch.tensor([[0], [1], [1], [0]]), torch.ones(4, 1)
x, up, gate, down, bias = (
    each.double() for each in (X, known.UP, known.GATE, known.DOWN, known.BIAS)
)


def gated(gate, up, down):
    return (F.silu(x @ gate.double().T) * (x @ up.double().T)) @ down.double().T


MLP = F.gelu(x @ up.T + bias[:8]) @ down.T + bias[8:]
INT4 = meaning(*known.NARROW_WEIGHTS["u4 with zeros"])[known.ORDER.argsort()]
GATED = gated(gate, up, down)
EXPERTS = torch.where(
    ROUTING[0] == 0, *(gated(*known.GATE_UP[e].chunk(2), known.DOWNS[e]) for e in range(2))
)


def load(file):
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    ("name", "expected", "op"),
    [
        ("gated block", GATED, "gated_gemm"),
        ("Conv1D block", MLP, "linear"),
        ("block with another step", MLP, "linear"),
        ("experts", EXPERTS, "grouped_gemm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@torch.no_grad()
def test_a_converted_model_still_runs_our_ops(name, expected, op):
    model, saved_again = load(STORED / "models_1.pt")[name], io.BytesIO()
    torch.save(model, saved_again)
    for each in (model, deepcopy(model), load(io.BytesIO(saved_again.getvalue()))):
        with Calls() as calls:
            result = each(X, *(ROUTING if name == "experts" else ()))
        torch.testing.assert_close(result, expected.float())
        assert op in calls.names
        assert not {"mm", "addmm", "gelu", "silu"} & set(calls.names)
        assert conversion_report(each).names("left") == []


def test_a_process_need_import_only_torch():
    code = (
        "import sys, torch; models = torch.load(sys.argv[1], weights_only=False); x = torch.eye(8);"
        "print(models['holder of gemm'].product(x, 3 * x).sum().item());"
        "import torch_cutlass; report = torch_cutlass.conversion_report(models['gated block']);"
        "print(*(x.detail for x in report.entries if x.outcome == 'fused'))"
    )
    lines = run_python("-c", code, STORED / "models_1.pt").splitlines()
    assert lines == ["24.0", "down_proj(silu(gate_proj) * up_proj)"]


def test_our_own_modules_load_with_weights_only():
    classes = [getattr(torch_cutlass.nn, name) for name in torch_cutlass.nn.__all__]
    with torch.serialization.safe_globals(classes):
        modules = torch.load(STORED / "modules_1.pt", weights_only=True)
    torch.testing.assert_close(modules["MLP"](X), MLP.float())
    torch.testing.assert_close(modules["GatedMLP"](X), GATED.float())
    torch.testing.assert_close(modules["Experts"](X, *ROUTING), EXPERTS.float())
    assert modules["Float8InferenceLinear by rows"].weight.equal(known.WEIGHT.to(BF16))
    assert modules["Int4Linear"].weight.equal(INT4.T.to(BF16))


@pytest.fixture(scope="module")
def values():
    return pickle.loads((STORED / "values_1.pkl").read_bytes())


def test_every_public_function_and_class(values):
    assert len(values["names"]) == 42
    assert values["names"] == {name: resolve_name(name) for name in values["names"]}


def test_specs_manifests_and_reports(values):
    assert {spec.name: spec for spec in values["specs"]} == known.SPECS
    assert list(values["manifest"]) == list(Manifest(ops=["gemm"], include=["dsl_*"])) != []
    assert values["conversion report"].names("fused") == ["forward"]
    assert "forward mm: fused with bias" in str(values["compile report"])


def test_each_row_leads_from_a_name_that_is_gone_to_one_that_exists():
    package = Path(torch_cutlass.__file__).parent
    for old, new in migrations.RENAMED.items():
        if old.startswith("cutlass::"):
            assert resolve_name(f"torch:ops.{new.replace('::', '.')}").overloads()
        else:
            assert not (package / f"{old.partition(':')[0].replace('.', '/')}.py").exists()
            assert resolve_name(f"torch_cutlass.{new}")


def test_other_names_are_still_missing():
    with pytest.raises(ModuleNotFoundError):
        import_module("torch_cutlass.nn.fusions")
    assert not hasattr(import_module("torch_cutlass.nn.fusion"), "Chains")
    assert not hasattr(sys.modules["torch_cutlass.nn.fusion"], "__file__")


def assert_the_program_is_right(file):
    results = torch.export.load(file).module()(X, ROUTING[0])
    expected = {
        "MLP": MLP,
        "GatedMLP": GATED,
        "Experts": EXPERTS,
        "fp8": (7 * known.WEIGHT.double().T + bias).to(BF16),
        "int4": (7 * INT4 + bias).to(BF16),
        "gemm": (2 * x @ up.T + 3 * x + bias[:8]).relu(),
        "gemm_": x @ up.T + x,
        "linear": F.gelu(x @ up.T + bias[:8]),
        "gated_gemm": F.silu(x @ gate.T) * (x @ up.T),
        "grouped_gemm": torch.cat([x[:2] @ up.T, x[2:] @ gate.T]),
        "syrk": x @ x.T,
        "conv2d": x @ up.T,
        "sparse_gemm": 8 * up[:, 1::2] @ x.T[1::2],
    }
    expected = {name: y if y.dtype == BF16 else y.float() for name, y in expected.items()}
    torch.testing.assert_close(results, expected)


def test_an_exported_program():
    assert_the_program_is_right(STORED / "exported_1.pt2")


def test_an_exported_program_with_an_op_that_was_renamed(monkeypatch, tmp_path):
    path = tmp_path / "older.pt2"
    with zipfile.ZipFile(STORED / "exported_1.pt2") as source, zipfile.ZipFile(path, "w") as older:
        for name in source.namelist():
            older.writestr(name, source.read(name).replace(b"cutlass._mlp.", b"cutlass._ffn."))
    assert b"cutlass._ffn." in path.read_bytes()
    monkeypatch.setitem(migrations.RENAMED, "cutlass::_ffn", "cutlass::_mlp")
    monkeypatch.setattr(torch.ops.cutlass, "_ffn", None, raising=False)  # Removed afterwards.
    migrations.alias_old_ops()
    assert_the_program_is_right(path)
