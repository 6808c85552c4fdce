"""A machine that lacks a tool, a library, a new driver or a fitting pack gets one clear message."""

import pickle
import shutil
import sys
from dataclasses import replace
from importlib import metadata

import pytest
import torch

import torch_cutlass
from tests.support.stand_in_libraries import compile_library, make_pack
from torch_cutlass.catalog.manifest import Manifest, pack_file
from torch_cutlass.cli import info, main
from torch_cutlass.codegen import toolchain
from torch_cutlass.codegen.build import build_pack
from torch_cutlass.codegen.toolchain import PACKAGE, BuildError, run
from torch_cutlass.host import driver, packages
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime import devices, dispatch, packs, policy
from torch_cutlass.runtime.calls import Call, Operand
from torch_cutlass.runtime.libraries import LibraryError, open_library
from torch_cutlass.runtime.operators import OPERATORS
from torch_cutlass.runtime.options import current_options

GPU = torch.device("cuda", 0)
SMALL = next(iter(Manifest(include=["dsl_*0_gemm_bf16_rc_8x*"])))
PIP_TOOLS = packages.pip_install(packages.TOOLKIT, packages.CUTLASS, packages.DSL)
# An A100 and an H100.
DRIVER = """
int cuInit(int flags) { return STATUS; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = 8 + index; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? device : 0;
  return attribute != 75 && attribute != 76;
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUTLASS_LIB_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_CUTLASS_TUNING", str(tmp_path / "tuning.json"))
    for name in ("TORCH_CUTLASS_PACKS", "TORCH_CUDA_ARCH_LIST", "CUTLASS_PATH", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(packs, "_added", {})


def make_driver(folder, version=13000, status=0):
    source = DRIVER.replace("VERSION", str(version)).replace("STATUS", str(status))
    return str(compile_library(folder / "driver.so", source))


def error_of(capsys, *arguments):
    assert main(arguments) == 1
    out, err = capsys.readouterr()
    [line] = (out + err).splitlines()
    return line.removeprefix("torch-cutlass: error: ")


def report_of(capsys):
    assert main(["info"]) == 0
    return capsys.readouterr().out


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """It has torch, and no compiler or package of NVIDIA's."""
    find = packages.find_spec
    monkeypatch.setattr(packages, "find_spec", lambda name: name == "torch" and find(name))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    finders = (toolchain.host_compiler, toolchain.nvcc)
    for finder in finders:
        finder.cache_clear()
    yield
    for finder in finders:
        finder.cache_clear()


@pytest.mark.usefixtures("bare_machine")
@pytest.mark.parametrize("selection", [(), ("--arch", "90", "--include", SMALL.name)])
def test_all_missing_tools_are_named_with_one_command(capsys, selection):
    assert error_of(capsys, "build", *selection) == (
        "the C++ compiler 'g++', nvcc 13, CUTLASS and the CuTe DSL 4.9.0 or later were not found; "
        f"install g++ or set CXX, and {PIP_TOOLS}"
    )


@pytest.mark.usefixtures("bare_machine")
def test_an_nvcc_of_another_major_version_counts_as_missing(tmp_path):
    (tmp_path / "nvcc").write_text("#!/bin/sh\necho release 12.8, V12.8.93")
    (tmp_path / "nvcc").chmod(0o755)
    with pytest.raises(BuildError, match=r"^nvcc 13 was not found; run `pip install 'cuda") as info:
        toolchain.nvcc()
    # Builds may run in a pool of processes.
    assert str(pickle.loads(pickle.dumps(info.value))) == str(info.value)


@pytest.mark.parametrize(("version", "is_enough"), [("4.3.5", False), ("4.10.0", True)])
def test_an_old_dsl_counts_as_missing(monkeypatch, tmp_path, version, is_enough):
    monkeypatch.setattr(packages, "dsl_library", lambda name: tmp_path)
    monkeypatch.setattr(metadata, "version", lambda name: version)
    if is_enough:
        assert toolchain.dsl_version() == version
    else:
        with pytest.raises(BuildError, match=r"DSL 4.9.0 or later was not found; run `pip install"):
            toolchain.dsl_version()


def test_a_folder_that_cannot_be_written_is_refused_before_any_compile(capsys, tmp_path):
    (tmp_path / "file").touch()
    message = error_of(capsys, "build", "--output", str(tmp_path / "file" / "packs"))
    assert message.startswith(f"cannot write to {tmp_path}/file/packs; build with --output")


@pytest.mark.parametrize(("status", "archs"), [(0, [80, 90]), (100, [90])])
def test_a_build_finds_the_gpus_that_torch_cannot_see(tmp_path, monkeypatch, status, archs):
    monkeypatch.setattr(driver, "LIBRARY", make_driver(tmp_path, status=status))
    monkeypatch.setitem(sys.modules, "torch", None)
    assert toolchain.target_archs() == archs
    assert (driver.cuda_version(), driver.why_too_old()) == ((13, 0), None)


@pytest.mark.gpu
def test_the_driver_agrees_with_pytorch():
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    assert driver.visible_capabilities() == [f"{major}.{minor}" for major, minor in capabilities]
    assert driver.cuda_version() >= (driver.CUDA_MAJOR, 0)


# The ops get their CUDA kernels on import, so the driver is replaced before the package starts.
WITH_AN_OLD_DRIVER = """
import ctypes, sys, torch
load = ctypes.CDLL.__init__
swapped = {"libcuda.so.1": sys.argv[1]}
ctypes.CDLL.__init__ = lambda self, name, *a, **k: load(self, swapped.get(name, name), *a, **k)
import torch_cutlass
from torch_cutlass.runtime.policy import why_keep_pytorch
x = torch.ones(2, 2)
assert torch_cutlass.gemm(x, x).tolist() == [[2, 2], [2, 2]]
print(why_keep_pytorch(torch.bfloat16, torch.device("cuda", 0)))
try:
    torch.ops.cutlass.gemm.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), x, x)
except RuntimeError as error:
    print(error)
"""


def test_an_old_driver_stops_the_ops_and_leaves_models_to_pytorch(tmp_path):
    command = [sys.executable, "-Wignore", "-c", WITH_AN_OLD_DRIVER, make_driver(tmp_path, 12080)]
    reason, error = run(command, cwd=PACKAGE.parent).splitlines()
    assert reason == (
        "the NVIDIA driver supports CUDA 12.8, and the kernels need CUDA 13; "
        "update the driver to release 580 or later"
    )
    assert error == f"cutlass.gemm has no CUDA kernel: {reason}"


def plan_gemm():
    x = Operand.of(torch.empty(64, 64, dtype=torch.bfloat16))
    operator = OPERATORS["gemm"]
    values = {argument.name: argument.default_value for argument in operator.schema.arguments}
    return dispatch._plan(operator, Call(values | {"a": x, "b": x}, {}, current_options()))


def test_a_pack_for_another_gpu_names_the_build_for_this_one(tmp_path, monkeypatch):
    make_pack(tmp_path / pack_file("gemm"), [next(iter(Manifest([80], include=["*_bf16_*"])))])
    monkeypatch.setattr(devices, "describe", lambda index: GPUS["H100"])
    monkeypatch.setattr(policy, "installed_launcher", lambda: None)
    with pytest.raises(RuntimeError, match=r"H100 \(sm_90\); run `torch-cutlass build --arch 90`$"):
        plan_gemm()
    assert "built for the H100; run `torch-cutlass" in policy.why_keep_pytorch(torch.bfloat16, GPU)


def test_a_gpu_that_no_build_serves_is_described_without_a_launch(monkeypatch):
    monkeypatch.setattr(devices, "identify", lambda index: replace(GPUS["B200"], arch=103))
    monkeypatch.setattr(devices, "_resident_clusters", lambda index: pytest.fail("it launched"))
    monkeypatch.setattr(devices, "describe", devices.describe.__wrapped__)
    with pytest.raises(RuntimeError, match=r"no kernels for the architecture of .*sm_103"):
        plan_gemm()


def test_info_gives_the_fault_of_a_pack_once(tmp_path, monkeypatch, capsys):
    make_pack(tmp_path / pack_file("extra"), [SMALL], abi_version=99)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(info, "describe", lambda index: GPUS["H100"])
    report = report_of(capsys)
    assert report.count("extra.pack.so is from another release") == 1
    assert "cuda:0 H100, sm_90" in report


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """One kernel, in a pack of each form."""
    folder = tmp_path_factory.mktemp("forms")
    try:
        toolchain.dsl_version()
    except BuildError as error:
        pytest.skip(str(error))
    with pytest.MonkeyPatch.context() as patch:
        for form in ("static", "shared"):
            patch.setenv("TORCH_CUTLASS_DSL_RUNTIME", form)
            build_pack([SMALL], folder / pack_file(form))
    return folder


def test_a_shared_pack_holds_none_of_nvidias_library(forms):
    def imports(form):
        return run(["nm", "--dynamic", "--undefined-only", forms / pack_file(form)]).split()

    defined = run(["nm", "--defined-only", "--extern-only", toolchain.dsl_runtime_archive()])
    functions = {word for word in defined.split() if word.startswith(("_cu", "cuda_dialect"))}
    assert "_cudaLaunchKernelEx" in functions & set(imports("shared"))
    assert not functions & set(imports("static"))
    libraries = [open_library(forms / pack_file(form)) for form in ("static", "shared")]
    assert [library.shares_dsl_runtime for library in libraries] == [False, True]


def test_both_forms_load_and_info_tells_them_apart(forms, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_CUTLASS_LIB_DIR", str(forms))
    assert torch_cutlass.load_pack(forms / pack_file("shared")) == [SMALL]
    report = report_of(capsys)
    assert "static in static.pack.so: not to be redistributed" in report
    assert f"shared by shared.pack.so ({toolchain.dsl_runtime_library()})" in report


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (None, "which is not installed; run `pip install nvidia"),
        (b"\x7fELF" + bytes(36) + b"\xff" * 24, "cut short; run `pip install --force-reinstall"),
    ],
)
def test_a_shared_pack_names_the_package_that_it_lacks(tmp_path, monkeypatch, contents, words):
    # Under another name, since this process may have loaded the real library.
    name = "libabsent_runtime.so"
    library = compile_library(tmp_path / name, "int x;", f"-Wl,-soname,{name}")
    pack = compile_library(tmp_path / "pack.so", "int y;", "-Wl,--no-as-needed", f"-l:{name}")
    shutil.move(library, moved := tmp_path / "moved.so")
    moved.write_bytes(contents or b"")
    monkeypatch.setattr("torch_cutlass.runtime.libraries.SHARED_DSL_RUNTIME", name)
    monkeypatch.setattr("torch_cutlass.runtime.libraries.dsl_library", lambda _: contents and moved)
    with pytest.raises(LibraryError, match=f"pack.so needs NVIDIA's {name}, .*{words}.*cu13==4"):
        torch_cutlass.load_pack(pack)
