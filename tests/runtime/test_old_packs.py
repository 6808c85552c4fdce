"""A pack or a launcher is never used for what was added after it was built."""

import json
from ctypes import Structure, c_int64
from pathlib import Path

import pytest
import torch

from tests.support.stand_in_libraries import compile_library, make_pack
from torch_cutlass import explain, kernels, load_pack, options
from torch_cutlass.catalog import abi
from torch_cutlass.catalog.features import UNRECORDED, check_layouts, launcher_stamp, pack_features
from torch_cutlass.catalog.manifest import (
    LAUNCHER_FILE,
    Manifest,
    dump_specs,
    load_manifest,
    pack_file,
)
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import Plan, PlanError, Relocation, Step
from torch_cutlass.runtime import devices, packs, verification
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


def old_pack(specs, name="old.so", activations=None, **fields):
    """It has the given activations, and the given fields in each struct that is named."""
    document = json.loads(dump_specs(specs))
    document["features"]["fields"] |= fields
    if activations:
        document["features"]["activations"] = activations
    return make_pack(Path(name).absolute(), specs, manifest=json.dumps(document))


def unrecorded_pack(specs):
    manifest = json.dumps({"format": 1, "kernels": [spec.to_json() for spec in specs]})
    return make_pack(Path("unrecorded.so").absolute(), specs, manifest=manifest)


def fields_of(struct):
    return pack_features().fields[struct]


def test_a_manifest_says_what_its_kernels_know():
    features = load_manifest(dump_specs(SPECS))[2]
    assert features.activations[:2] == ["relu", "gelu"]
    assert features.fields["GemmArgs"][:3] == ["header", "batch", "m"]
    assert {"Epilogue", "ConvAxis", "SparseArgs"} <= features.fields.keys()


def test_packs_of_the_first_release_still_serve():
    check_layouts(UNRECORDED)
    load_pack(unrecorded_pack(SPECS))
    assert explain("gemm", X, X.T, activation="silu").family == "dsl"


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


def test_a_field_that_a_pack_lacks_must_be_zero():
    class GemmArgs(Structure):
        _fields_ = (*abi.GemmArgs._fields_, ("novelty", c_int64))

    def can_run(*relocations, **values):
        return packs_can_run(Plan((), (), (Step(OURS[0].name, GemmArgs(**values), relocations),)))

    load_pack(unrecorded_pack(OURS))
    assert can_run(Relocation(GemmArgs.a.offset, "a"), m=8)
    assert not can_run(novelty=1)
    assert not can_run(Relocation(GemmArgs.novelty.offset, "a"))


def test_a_field_that_was_reserved_is_lacking():
    schedule = ["reserved" if name == "tma_stores" else name for name in fields_of("Schedule")]
    load_pack(old_pack(OURS, Schedule=schedule))
    with pytest.raises(PlanError, match=r"lacks the argument Schedule\.tma_stores"):
        explain("gemm", X, X.T)


@pytest.mark.parametrize(
    "fields",
    [
        {"Matrix": fields_of("Matrix")[:-1]},
        {"GemmArgs": fields_of("GemmArgs")[::-1]},
        {"GemmArgs": [*fields_of("GemmArgs"), "novelty"]},
    ],
)
def test_a_pack_whose_fields_lie_elsewhere_is_refused_whole(fields):
    with pytest.raises(LibraryError, match=f"has other fields.*{REBUILD}"):
        load_pack(old_pack(SPECS, **fields))


def test_blackwells_first_ragged_stores_are_not_used(monkeypatch):
    monkeypatch.setattr(devices, "describe", lambda index: GPUS["B200"])
    monkeypatch.setattr(verification, "warn_once", lambda *notice: None)
    specs = list(Manifest([100], ["grouped_gemm"], include=["dsl*_bf16_rc_*"]))
    call = X, X.view(4, 512, 2048).mT, torch.empty(4, dtype=torch.int32, device="meta")
    with options(family="dsl"):
        load_pack(unrecorded_pack(specs))
        with pytest.raises(PlanError, match=f"ragged M.*{REBUILD}"):
            explain("grouped_gemm", *call)
        load_pack(make_pack(Path("new.so").absolute(), specs))
        assert explain("grouped_gemm", *call).spec in specs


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


@pytest.mark.parametrize("missing", ["silu", "term_stride", "split_steps", "c128"])
def test_a_launcher_that_lacks_anything_is_refused(tmp_path, missing):
    assert f'"{missing}"' in launcher_stamp()
    stamp = json.dumps(launcher_stamp().replace(missing, "other"))
    source = f"""
        int tc_protocol_version(void) {{ return {PROTOCOL_VERSION}; }}
        int tc_abi_version(void) {{ return {abi.VERSION}; }}
        const char* tc_launcher_stamp(void) {{ return {stamp}; }}
    """
    with pytest.raises(LibraryError, match=f"another release.*{REBUILD}"):
        Launcher(compile_library(tmp_path / LAUNCHER_FILE, source))
