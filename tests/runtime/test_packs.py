"""Loading packs and the launcher, whole or not."""

import json
import os
import subprocess
import sys
from ctypes import CFUNCTYPE, c_int
from types import SimpleNamespace

import pytest

from tests.support.stand_in_libraries import compile_library, make_pack
from torch_cutlass import kernels, load_pack
from torch_cutlass.catalog.manifest import LAUNCHER_FILE, Manifest, dump_specs, pack_file
from torch_cutlass.codegen.build import build_launcher
from torch_cutlass.codegen.toolchain import PACKAGE, host_compiler, run
from torch_cutlass.runtime import packs, verify_results
from torch_cutlass.runtime.launcher import Launcher
from torch_cutlass.runtime.libraries import LibraryError, open_library
from torch_cutlass.runtime.settings import SETTINGS
from torch_cutlass.runtime.verify_results import build_of

FIRST, SECOND, *_ = Manifest()


def later_pack(path, **fields):
    """Its only kernel, whose name no enumerator of ours gives, has these fields."""
    name = f"{FIRST.name}_novel"
    kernel = FIRST.to_json() | fields | {"name": name}
    manifest = json.dumps(json.loads(dump_specs([])) | {"kernels": [kernel]})
    return make_pack(path, [SimpleNamespace(name=name)], manifest=manifest)


def with_odd_sections(path):
    data = bytearray(make_pack(path, [FIRST]).read_bytes())
    data[58] -= 1  # The size of a section's header.
    path.write_bytes(data)


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUTLASS_LIB_DIR", str(tmp_path))
    monkeypatch.setattr(packs, "_added", {})


def test_no_build_means_no_kernels():
    assert kernels() == []


def test_a_loaded_pack_adds_and_replaces_kernels(tmp_path):
    make_pack(tmp_path / pack_file("gemm"), [FIRST], status=1)
    launcher = Launcher(build_launcher(tmp_path))

    def status(spec):
        return CFUNCTYPE(c_int)(launcher.entry(SimpleNamespace(entry=spec.name)).value)()

    assert (kernels(), status(FIRST)) == ([FIRST], 1)
    generation = SETTINGS.generation
    assert load_pack(make_pack(tmp_path / "own.so", [FIRST, SECOND], status=2)) == [FIRST, SECOND]
    assert (kernels(), status(FIRST), status(SECOND)) == ([FIRST, SECOND], 2, 2)
    assert SETTINGS.generation != generation


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.write_text("text"), "not a shared library"),
        (lambda path: os.truncate(make_pack(path, [FIRST]), 2000), "cut short"),
        (lambda path: compile_library(path, "int x;"), "not a kernel pack"),
        (lambda path: make_pack(path, [], manifest='{"format": 99}'), "its format is 99"),
        (with_odd_sections, "it is damaged; delete it"),
        (lambda path: make_pack(path, [FIRST], abi_version=99), "another release.*99.*delete it"),
        (lambda path: make_pack(path, [FIRST], abi_version=None), "version 1.*delete it"),
        (lambda path: later_pack(path, novelty=True), "another release.*does not know"),
        (lambda path: later_pack(path, arch=130), "another release.*sm_130"),
        (lambda path: later_pack(path, op="fft"), "another release.*fft"),
        (lambda path: later_pack(path, dtype_a="e1m0"), "another release"),
    ],
)
def test_a_bad_pack_is_refused_with_the_cause(tmp_path, make, cause):
    make(path := tmp_path / "bad.so")
    with pytest.raises(LibraryError, match=f"bad.so.*{cause}.*torch-cutlass build"):
        load_pack(path)
    assert kernels() == []


@pytest.mark.parametrize("source", ["int x;", "int tc_protocol_version(void) { return 0; }"])
def test_a_stale_launcher_is_refused(tmp_path, source):
    with pytest.raises(LibraryError, match=r"another release.*torch-cutlass build"):
        Launcher(compile_library(tmp_path / LAUNCHER_FILE, source))


IMPORT_AND_CALL = """
import sys, torch, torch_cutlass
x = torch.ones(2, 2)
assert torch_cutlass.gemm(x, x).tolist() == [[2, 2], [2, 2]]
assert not torch.cuda.is_initialized()
late = {"torch._dynamo", "cutlass", "sympy", "torch_cutlass.runtime.verification"}
assert not late & set(sys.modules)
try:
    on_cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    torch.ops.cutlass.gemm.default.redispatch(on_cuda, x, x[:1])
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("is_built", "answer"), [(True, "b has shape (1, 2)"), (False, "run `torch-cutlass build`")]
)
def test_import_needs_no_launcher_and_installs_one(tmp_path, is_built, answer):
    if is_built:
        build_launcher(tmp_path)
    command = [sys.executable, "-c", IMPORT_AND_CALL]
    assert answer in subprocess.check_output(command, cwd=PACKAGE.parent, text=True)


@pytest.mark.parametrize("linker_hash", ["sha1", "none"])
def test_a_library_is_known_by_its_contents(tmp_path, linker_hash):
    def identity(name, value):
        source, path = tmp_path / "source.c", tmp_path / name
        source.write_text(f"int tc_value(void) {{ return {value}; }}")
        flags = ["-xc", "-shared", "-fPIC", f"-Wl,--build-id={linker_hash}"]
        run([host_compiler().path, *flags, source, "-o", path])
        return open_library(path).identity

    assert identity("first.so", 1) == identity("copy.so", 1) != identity("other.so", 2)


def test_a_build_is_what_was_loaded_and_not_what_replaced_it(tmp_path):
    for name, identity in (("loaded.so", "12ab"), ("rebuilt.so", "34cd")):
        (source := tmp_path / "source.c").write_text("int tc_value(void) { return 0; }")
        flags = ["-xc", "-shared", "-fPIC", f"-Wl,--build-id=0x{identity}"]
        run([host_compiler().path, *flags, source, "-o", tmp_path / name])
    library = open_library(tmp_path / "loaded.so")
    (tmp_path / "rebuilt.so").replace(tmp_path / "loaded.so")
    assert library.identity == "12ab"


def test_a_kernels_build_follows_its_own_pack_and_the_launcher(tmp_path, monkeypatch):
    def use_launcher(version):
        source = f"int tc_abi_version(void) {{ return {version}; }}"
        library = open_library(compile_library(tmp_path / f"launcher{version}.so", source))
        launcher = SimpleNamespace(library=library)
        monkeypatch.setattr(verify_results, "installed_launcher", lambda: launcher)
        return [build_of(spec.name) for spec in (FIRST, SECOND)]

    make_pack(tmp_path / pack_file("gemm"), [FIRST, SECOND])
    first, second = use_launcher(1)
    load_pack(own := make_pack(tmp_path / "own.so", [SECOND]))
    assert first == second == build_of(FIRST.name) != build_of(SECOND.name)
    assert first not in use_launcher(2)
    assert packs.added_packs() == [str(own)]
