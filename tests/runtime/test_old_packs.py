"""A pack or a launcher is never used for what was added after it was built."""

import json
from ctypes import Structure, c_double, c_int64
from pathlib import Path

import pytest
import torch

from tests.support.stand_in_libraries import compile_library, make_pack
from tests.support.stored_samples import STORED
from torch_cutlass import explain, kernels, load_pack, options
from torch_cutlass.catalog import abi
from torch_cutlass.catalog.epilogues.definitions.linear import LINEAR
from torch_cutlass.catalog.features import launcher_stamp, layout_hash, pack_features
from torch_cutlass.catalog.manifest import (
    LAUNCHER_FILE,
    Manifest,
    dump_specs,
    load_manifest,
    pack_file,
)
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.runtime import devices, packs
from torch_cutlass.runtime.launcher import PROTOCOL_VERSION, Launcher
from torch_cutlass.runtime.libraries import LibraryError
from torch_cutlass.runtime.old_packs import packs_can_run

SPECS = list(Manifest(ops=["gemm"], include=["*_gemm_bf16_rc_128x*"]))
OURS = [spec for spec in SPECS if spec.family == "dsl"]
X = torch.empty(2048, 2048, dtype=torch.bfloat16, device="meta")
REBUILD = "run `torch-cutlass build`"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUTLASS_LIB_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(packs, "_added", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(devices, "describe", lambda index: GPUS["H100"])
    monkeypatch.setattr(devices, "partition", lambda index: ())


def old_pack(specs, name="old.so", **features):
    document = json.loads(dump_specs(specs))
    document["features"] |= features
    return make_pack(Path(name).absolute(), specs, manifest=json.dumps(document))


def test_a_manifest_says_what_its_kernels_know():
    features = load_manifest(dump_specs(SPECS)).features
    assert features.activations[:2] == ["relu", "gelu"]
    assert features.epilogues["gemm"] == LINEAR.id


@pytest.mark.parametrize(("version", "cause"), [(None, "ABI is version 1"), (2, "format is 1")])
def test_a_pack_of_the_first_release_is_refused(version, cause):
    manifest = (STORED / "manifest_1.json").read_text()
    path = make_pack(Path("first.so").absolute(), [], manifest=manifest, abi_version=version)
    with pytest.raises(LibraryError, match=f"{cause}.*delete it, and {REBUILD}"):
        load_pack(path)


@pytest.mark.parametrize("known", [["relu", "gelu"], ["relu", "gelu", "silu", "gelu_tanh"]])
def test_an_activation_that_a_pack_lacks_goes_to_a_second_kernel(known):
    load_pack(old_pack(SPECS, activations=known))
    assert explain("gemm", X, X.T, activation="gelu").family == "dsl"
    plan = explain("gemm", X, X.T, activation="silu")
    assert (plan.family, plan.steps[-1].entry) == ("cutlass", "finish")
    assert "old.so is from another release" in plan.rejected[OURS[0].name]
    assert "lacks the activation 'silu'" in plan.rejected[OURS[0].name]


def test_a_newer_pack_serves_in_its_place():
    load_pack(old_pack(OURS, activations=["relu"]))
    load_pack(make_pack(Path("new.so").absolute(), OURS[-1:]))
    assert explain("gemm", X, X.T, activation="silu").spec == OURS[-1]


@pytest.mark.parametrize("forced", [{"family": "dsl"}, {"kernel": OURS[0].name}])
def test_with_no_other_kernel_the_call_is_refused(forced):
    load_pack(old_pack(SPECS, activations=["relu"]))
    with options(**forced), pytest.raises(PlanError, match=f"gemm: .*old.so.*'silu'.*{REBUILD}"):
        explain("gemm", X, X.T, activation="silu")


def test_a_convolution_is_refused_too():
    load_pack(old_pack(list(Manifest(ops=["conv2d"])), activations=["relu"]))
    x, weight = X.view(16, 64, 64, 64), X[:64, :576].reshape(64, 64, 3, 3)
    assert explain("conv2d", x, weight, activation="relu").kernel
    with pytest.raises(PlanError, match=f"lacks the activation 'gelu'.*{REBUILD}"):
        explain("conv2d", x, weight, activation="gelu")


def test_only_the_operation_whose_epilogue_changed_is_refused():
    specs = list(Manifest(ops=["gemm", "gated_gemm"], include=["dsl*_bf16_rc_128x*"]))
    load_pack(old_pack(specs, epilogues=pack_features().epilogues | {"gemm": 1}))
    assert explain("gated_gemm", X, X.T, X.T).spec.op == "gated_gemm"
    with pytest.raises(PlanError, match=f"lacks this release's epilogue of gemm.*{REBUILD}"):
        explain("gemm", X, X.T)


def test_tuning_offers_no_plan_that_a_pack_cannot_run():
    plans = [explain("gemm", X, X.T, activation=x, gpu="H100") for x in ("relu", "silu")]
    load_pack(old_pack([*{plan.spec for plan in plans}], activations=["relu"]))
    assert [packs_can_run(plan) for plan in plans] == [True, False]


def struct(*fields):
    return type("Struct", (Structure,), {"_fields_": fields})


def test_any_change_of_a_field_at_any_depth_changes_the_layout():
    m, n, k = ((name, c_int64) for name in "mnk")
    inner = [(m, n), (n, m), (m,), (m, k), (m, ("n", c_double)), (m, n, k)]
    kinds = [struct(*fields) * length for fields in inner for length in (2, 3)]
    assert len({layout_hash([struct(("ports", kind))]) for kind in kinds}) == len(kinds)
    assert layout_hash([struct(m, n)]) == layout_hash([struct(m, n)])


def test_a_pack_with_another_layout_is_refused_whole():
    with pytest.raises(LibraryError, match=f"have other fields.*{REBUILD}"):
        load_pack(old_pack(SPECS, layout=layout_hash([abi.GemmArgs])))


@pytest.mark.parametrize("name", ["extra", "later"])
def test_an_old_extra_pack_hides_no_new_kernel(tmp_path, name):
    new = make_pack(tmp_path / pack_file("gemm"), OURS[:1])
    old = old_pack(OURS[:2], pack_file(name), activations=["relu"])
    assert [packs.pack_of(spec.name).path for spec in OURS[:2]] == [new, old]


def test_a_pack_that_is_rebuilt_in_place_is_loaded_anew(tmp_path):
    for specs in (OURS[:1], OURS[1:2], OURS[2:3]):
        path = make_pack(tmp_path / "next.so", specs).replace(tmp_path / "own.so")
        assert load_pack(path) == load_pack(path) == specs
    assert kernels() == OURS[:3]


@pytest.mark.parametrize(
    "missing", ["silu", layout_hash(abi.STRUCTS.values()), "c128", str(LINEAR.id)]
)
def test_a_launcher_that_lacks_anything_is_refused(tmp_path, missing):
    assert missing in launcher_stamp()
    stamp = json.dumps(launcher_stamp().replace(missing, "other"))
    source = f"""
        int tc_protocol_version(void) {{ return {PROTOCOL_VERSION}; }}
        int tc_abi_version(void) {{ return {abi.VERSION}; }}
        const char* tc_launcher_stamp(void) {{ return {stamp}; }}
    """
    with pytest.raises(LibraryError, match=f"another release.*{REBUILD}"):
        Launcher(compile_library(tmp_path / LAUNCHER_FILE, source))
