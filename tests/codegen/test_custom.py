"""A user's own kernels, from a script to dispatch, and without PyTorch."""

import ctypes
import subprocess
import sys
from dataclasses import replace

import custom_hopper_tile
import custom_mxfp8
import pytest

import torch_cutlass
from torch_cutlass.catalog.manifest import load_manifest
from torch_cutlass.cli import main
from torch_cutlass.codegen import objects
from torch_cutlass.codegen.toolchain import CSRC, dsl_version, host_compiler, run
from torch_cutlass.custom import BuildError, Manifest, build_pack
from torch_cutlass.runtime import packs
from torch_cutlass.runtime.settings import forget_plans

TILE = "dsl_sm90_gemm_bf16_rc_128x208x64_2x1x1_cooperative"


@pytest.fixture
def toolchain(monkeypatch):
    try:
        dsl_version()
    except BuildError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(packs, "_added", {})
    yield
    forget_plans()


@pytest.mark.usefixtures("toolchain")
def test_a_tile_that_does_not_ship_joins_the_loaded_kernels(tmp_path):
    assert TILE not in {spec.name for spec in Manifest()}
    custom_hopper_tile.main(str(tmp_path / "tile.pack.so"))
    assert TILE in {spec.name for spec in torch_cutlass.kernels()}


@pytest.mark.usefixtures("toolchain")
def test_a_spec_becomes_a_pack(tmp_path):
    custom_mxfp8.main(str(tmp_path / "mx.pack.so"))
    assert torch_cutlass.load_pack(tmp_path / "mx.pack.so") == [custom_mxfp8.SPEC]
    assert hasattr(packs.library_of(custom_mxfp8.SPEC.name), f"tc_{custom_mxfp8.SPEC.name}")


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"tile": (64, 128, 128)}, "covers a block's 128 rows"),
        ({"arch": 90}, "sm_100a alone"),
        ({"traits": ("x); system(y",)}, "only letters and digits"),
    ],
)
def test_an_illegal_spec_is_refused_before_any_compiler_starts(change, rule, tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "run", lambda *_, **__: pytest.fail("a compiler started"))
    with pytest.raises(BuildError, match=rule):
        build_pack([replace(custom_mxfp8.SPEC, **change)], tmp_path / "bad.pack.so")
    assert list(tmp_path.iterdir()) == []


def test_a_generated_registry_needs_no_pytorch(tmp_path):
    selection = ["--arch", "100", "--include", custom_mxfp8.SPEC.name, "--include", "dsl_*"]
    assert main(["generate", *selection, "--output", str(tmp_path)]) == 0
    command = [host_compiler().path, "-std=c++17", "-shared", "-fPIC", f"-I{CSRC}", "registry.cpp"]
    run([*command, "-o", "registry.so"], cwd=tmp_path)
    manifest = ctypes.CDLL(str(tmp_path / "registry.so")).tc_pack_manifest
    manifest.restype = ctypes.c_char_p
    assert list(load_manifest(manifest()).specs.values()) == [custom_mxfp8.SPEC]


def test_the_whole_space_lists_lazily_and_ends_quietly_on_a_closed_pipe():
    arguments = ["list", "--arch", "90", "--op", "gemm", "--level", "max"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "torch_cutlass", *arguments], **pipes) as child:
        assert len({child.stdout.readline() for _ in range(20_000)}) == 20_000
        child.stdout.close()
        assert (child.wait(), b"Error" in child.stderr.read()) == (0, False)


def test_an_older_toolkit_has_fewer_schedules():
    names = ["cutlass_sm90_*gemm_bf16_rc_128x128x64_*"]
    specs = list(Manifest(ops=["gemm", "grouped_gemm"], level="0", include=names))

    def schedules(cuda):
        kept = filter(Manifest(cuda=cuda).selects, specs)
        return {(spec.op, spec.schedule) for spec in kept}

    assert schedules((11, 8)) == set()
    assert schedules((12, 0)) == {("gemm", "plain"), ("gemm", "pingpong")}
    assert schedules((12, 1)) - schedules((12, 0)) == {("gemm", "cooperative")}
    assert schedules((12, 3)) == schedules(None) > schedules((12, 1))
