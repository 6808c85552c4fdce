"""What users have stored must open with the same values. test_sparse_format.py has 2:4 metadata."""

import json
import shutil
from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

from tests.support import stored_samples as known
from tests.support.stored_samples import BF16, BIAS, E4M3, NARROW_WEIGHTS, STORED, integers, meaning
from torch_cutlass import (
    conversion_report,
    convert,
    explain,
    mixed_gemm,
    pack_weight,
    unpack_weight,
)
from torch_cutlass.catalog.manifest import load_manifest
from torch_cutlass.catalog.spec import KernelSpec
from torch_cutlass.runtime import tuning, verify_results


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_every_current_format_has_a_sample():
    assert [name for name in known.WRITERS if not (STORED / name).exists()] == []


@pytest.mark.filterwarnings("error")
def test_a_tuning_file_still_steers_its_calls(monkeypatch):
    monkeypatch.setenv("TORCH_CUTLASS_TUNING", str(STORED / "tuning_1.json"))
    assert dict(tuning.tuned_choices("H200")) == known.WINNERS
    x, fp8, scales = meta(4096, 4096), meta(4096, 4096, dtype=E4M3), meta(4096, dtype=torch.float32)
    groups = meta(4096, 1024), meta(8, 1024, 1024).mT, meta(8, dtype=torch.int32)
    plans = [
        explain("gemm", x, x.T, meta(4096), activation="gelu", gpu="H200"),
        explain("gemm", x[:8], x.T, gpu="H200"),
        explain("scaled_gemm", fp8, fp8.T, scales[:, None], scales[None], gpu="H200"),
        explain("grouped_gemm", *groups, gpu="H200"),
    ]
    expected = [(True, choice.kernel) for choice in known.WINNERS.values()]
    assert [(plan.is_tuned, plan.kernel) for plan in plans] == expected


def test_verify_results():
    assert verify_results.read_table(STORED / "verified_1.json", "B200") == {
        known.BUILD: {known.PASSES: True, known.FAILS: False},
        "an-earlier-build": {known.UNTRIED: True},
    }


def test_a_new_report_replaces_an_old_one_and_has_all_that_it_had(tmp_path):
    path = tmp_path / "report.json"
    old = json.loads(shutil.copyfile(STORED / "report_1.json", path).read_text())
    assert old["kernels"] == {
        known.PASSES: {"build": known.BUILD, "outcome": "passed", "faults": []},
        known.FAILS: {"build": known.BUILD, "outcome": "failed", "faults": [known.FAULT]},
        known.UNTRIED: {"build": None, "outcome": "untried", "faults": []},
    }
    known.write_report(path)
    new = json.loads(path.read_text())
    assert old.keys() <= new.keys()
    assert old["versions"].keys() <= new["versions"].keys()
    for name in ("gpu", "settings", "outcomes", "kernels"):
        assert {key: new[name][key] for key in old[name]} == old[name]


def test_the_manifest_of_a_pack():
    assert load_manifest((STORED / "manifest_2.json").read_bytes()).specs == known.SPECS


def test_a_manifest_of_the_first_format_is_refused():
    """Its pack must be built again, but its kernels keep their names, which tuning files hold."""
    text = (STORED / "manifest_1.json").read_bytes()
    with pytest.raises(ValueError, match="its format is 1; this release reads 2"):
        load_manifest(text)
    specs = map(KernelSpec.from_json, json.loads(text)["kernels"])
    assert {spec.name: spec for spec in specs} == known.SPECS


@pytest.mark.parametrize("name", NARROW_WEIGHTS)
def test_packed_weights(device, name):
    parts = NARROW_WEIGHTS[name]
    weight, scales, zeros = torch.load(STORED / "packed_weights_1.pt", device)[name]
    assert unpack_weight(weight.cpu(), len(parts[0])).double().equal(parts[0].double())
    assert pack_weight(*parts)[0].flatten(2).view(torch.uint8).equal(weight.cpu().view(torch.uint8))
    x = integers(5, len(parts[0]), seed=10)
    result = mixed_gemm(x.to(device, BF16), weight, scales, zeros)
    assert result.cpu().equal((x.double() @ meaning(*parts)).to(BF16))


def loaded(name, device):
    module = known.MODULES[name]()
    state = torch.load(STORED / "state_dicts_1.pt")[name]
    module.load_state_dict(state)
    assert module.state_dict().keys() >= state.keys()
    return module.to(device)


WEIGHTS = {
    "Linear": known.WEIGHT.T,
    "Float8Linear": known.WEIGHT.T,
    "Float8InferenceLinear by rows": known.WEIGHT.T,
    "Float8InferenceLinear by blocks": known.WEIGHT.T,
    "Int4Linear": meaning(*NARROW_WEIGHTS["u4 with zeros"])[known.ORDER.argsort()],
    "Int4Linear of 8 bits": meaning(*NARROW_WEIGHTS["s8"]),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_state_dict_of_a_layer(device, name):
    # Each row picks one row of the weight, so every sum is exact, in FP8 too.
    x = 7 * torch.eye(len(WEIGHTS[name]))
    result = loaded(name, device)(x.to(device, BF16))
    assert result.cpu().equal((x.double() @ WEIGHTS[name].double() + BIAS).to(BF16))


@pytest.fixture
def pickled():
    return torch.load(STORED / "pickles_1.pt", weights_only=False)


CONVERTED = [
    f"{kind} converted to {precision}"
    for kind in ("Linear", "Conv1D")
    for precision in (None, "fp8", "fp8_block_inference")
]


@pytest.mark.parametrize(
    "name", [*WEIGHTS, *CONVERTED, "Float8InferenceLinear with an input scale"]
)
def test_a_pickled_layer(device, name, pickled):
    weight, layer = WEIGHTS.get(name, known.WEIGHT.T).double(), pickled[name].to(device)
    x = 7 * torch.eye(len(weight))
    for copy in (layer, deepcopy(layer)):
        assert copy(x.to(device, BF16)).cpu().equal((x.double() @ weight + BIAS).to(BF16))
    assert layer.weight.dtype == BF16
    assert layer.weight.cpu().equal((weight if "Conv1D" in name else weight.T).to(BF16))
    if name in WEIGHTS:
        stored = torch.load(STORED / "state_dicts_1.pt")[name]
        assert {k: (x.dtype, x.shape) for k, x in layer.state_dict().items()} == {
            k: (x.dtype, x.shape) for k, x in stored.items()
        }


def test_pickled_models_stay_fused_and_excluded(pickled):
    x, bias, model = integers(4, 8, seed=11) / 8, BIAS.double(), pickled["fused Sequential"]
    hidden = F.gelu(x.double() @ known.UP.double().T + bias[:8])
    torch.testing.assert_close(model(x), (hidden @ known.DOWN.double().T + bias[8:]).float())
    assert conversion_report(model).names("fused") == ["forward"]
    model = convert(pickled["excluded layer"], "fp8_inference", replace_all=True)
    assert conversion_report(model).names("fp8") == ["1"]


def gated(x, gate, up, down):
    return (F.silu(x @ gate.double().T) * (x @ up.double().T)) @ down.double().T


def test_the_state_dicts_and_pickles_of_blocks(pickled):
    x, bias = integers(4, 8, seed=11).double() / 8, BIAS.double()
    ids, shares = torch.tensor([[0], [1], [1], [0]]), torch.ones(4, 1)
    experts = [gated(x, *known.GATE_UP[e].chunk(2), known.DOWNS[e]) for e in range(2)]
    expected = {
        "MLP": F.gelu(x @ known.UP.double().T + bias[:8]) @ known.DOWN.double().T + bias[8:],
        "GatedMLP": gated(x, known.GATE, known.UP, known.DOWN),
        "Experts": torch.where(ids == 0, *experts),
    }
    for name, reference in expected.items():
        for block in (loaded(name, "cpu"), pickled[name]):
            result = block(x.float(), *((ids, shares) if name == "Experts" else ()))
            torch.testing.assert_close(result, reference.float())
