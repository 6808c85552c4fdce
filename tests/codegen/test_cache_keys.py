"""An object's key changes with all that its compile reads, and with nothing else."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from torch_cutlass.catalog import abi
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.operations import OPERATIONS
from torch_cutlass.codegen import cache, imports, objects
from torch_cutlass.codegen.objects import DSL_EXPORTER, Objects
from torch_cutlass.codegen.toolchain import PACKAGE, BuildError
from torch_cutlass.dsl.modules import module_of

pytest.importorskip("nvidia_cutlass_dsl")

SPECS = {
    module_of(spec).rpartition(".")[2]: spec for spec in Manifest([90, 100], include=["dsl_*"])
}
ALL = {"persistent", "decode", "swapped", "heads", "block"}
IMPORTER = """
import sys, types
sys.modules["torch_cutlass"] = package = types.ModuleType("torch_cutlass")
package.__path__ = [sys.argv[1]]
for name in sys.argv[2:]:
    __import__(name)
print(*(name for name in sys.modules if name.startswith("torch_cutlass.")))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUTLASS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def package(tmp_path, monkeypatch):
    for folder in ("catalog", "codegen", "dsl"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(PACKAGE / folder, tmp_path / "copy" / folder, ignore=ignored)
    monkeypatch.setattr(imports, "PACKAGE", tmp_path / "copy")
    return tmp_path / "copy"


def objects_of(spec):
    made = Objects()
    made.add_kernels([spec])
    return made


def keys():
    return {name: objects_of(spec).paths for name, spec in SPECS.items()}


def append(path, text="\nAN_EDIT = 1\n"):
    with path.open("a") as file:
        file.write(text)


@pytest.mark.parametrize(
    ("file", "rebuilt"),
    [
        ("catalog/spec.py", ALL),
        ("catalog/architectures.py", ALL),
        ("dsl/sm90/wgmma.py", ALL - {"block"}),
        ("dsl/sm90/decode.py", {"decode"}),
        ("dsl/sm100/__init__.py", {"block"}),
        ("catalog/shipped/hopper.py", set()),
        ("catalog/rules/hopper.py", set()),
        ("catalog/new.py", set()),
    ],
)
def test_an_edit_rebuilds_the_kernels_that_read_it(package, file, rebuilt):
    before = keys()
    append(package / file)
    assert {name for name, key in keys().items() if key != before[name]} == rebuilt


@pytest.mark.parametrize(
    "statement",
    ["from . import new", "import torch_cutlass.catalog.new", "def f():\n    from .new import x"],
)
def test_a_new_import_is_followed(package, statement):
    append(package / "catalog/spec.py", f"\n{statement}\n")
    append(package / "catalog/new.py")
    before = keys()
    append(package / "catalog/new.py")
    assert all(key != before[name] for name, key in keys().items())


@pytest.mark.parametrize(
    ("header", "rebuilt"),
    [("abi.h", ALL), ("kernels/heads_abi.h", ALL), ("launcher/support_abi.h", set())],
)
def test_a_new_struct_rebuilds_the_kernels_that_read_it(tmp_path, monkeypatch, header, rebuilt):
    monkeypatch.setattr(cache, "CSRC", shutil.copytree(cache.CSRC, tmp_path / "csrc"))
    before = keys()
    append(cache.CSRC / header, "struct TcNew {};")
    assert {name for name, key in keys().items() if key != before[name]} == rebuilt


def test_the_kernels_use_no_header_that_their_key_lacks():
    unread = set(abi.HEADERS) - {"abi.h", "kernels/heads_abi.h"}
    others = "".join((abi.CSRC / name).read_text() for name in unread)
    names = set(re.findall(r"(?m)^(?:struct Tc|  TC_|#define TC_)(\w+)", others))
    sources = imports.imported_sources(*map(module_of, SPECS.values()), "torch_cutlass.dsl.entry")
    code = b"".join(source for name, source in sources.items() if ".dsl." in name).decode()
    used = re.findall(r"abi(?: import |\.)([\w, ]+)", code)
    assert "GemmArgs" in (words := set(re.findall(r"\w+", " ".join(used))))
    assert ("ConvArgs" in names, names & words) == (True, set())


def test_comments_and_docstrings_rebuild_nothing(package):
    before, path = keys(), package / "dsl/ptx.py"
    path.write_text(path.read_text().replace('"""', '"""Reworded. ', 1) + "# A comment.\n")
    assert keys() == before


@pytest.mark.parametrize(
    ("header", "counts"),
    [('// Own line.\nauto x = "//a";  // Beside.\n', False), ('auto x = "//b";\n', True)],
)
def test_a_headers_code_counts_and_its_comments_do_not(tmp_path, monkeypatch, header, counts):
    monkeypatch.setattr(cache, "CSRC", tmp_path)
    (tmp_path / "x.h").write_text('auto x = "//a";\n')
    before = cache.source_digest('#include "x.h"')
    (tmp_path / "x.h").write_text(header)
    assert (cache.source_digest('#include "x.h"') != before) == counts


def test_a_definition_rebuilds_only_the_kernels_that_have_it(package, monkeypatch):
    specs = {spec.op: spec for spec in Manifest(include=["dsl_*"])}
    before = objects._dsl_paths(list(specs.values()))
    for name in ("mlp.py", "new.py"):
        append(package / "catalog/epilogues/definitions" / name)
    # What such an edit does to the catalog of the next process.
    old = OPERATIONS["gate_grad"]
    swapped = replace(old.epilogue, outputs=old.epilogue.outputs[::-1])
    monkeypatch.setitem(OPERATIONS, "gate_grad", replace(old, epilogue=swapped))
    after = objects._dsl_paths([replace(spec) for spec in specs.values()])
    assert {spec.op for spec in before if after[spec] != before[spec]} == {"gate_grad"}


def test_the_sources_are_those_that_python_imports():
    modules = [DSL_EXPORTER, *map(module_of, SPECS.values())]
    loaded = subprocess.check_output([sys.executable, "-c", IMPORTER, PACKAGE, *modules], text=True)
    # The definitions enter a key through its own epilogue.
    read, found = loaded.split(), imports.imported_sources(*modules)
    assert all(".definitions." in name for name in set(read) - found.keys())
    assert found.keys() <= set(read)


@pytest.mark.parametrize(
    ("variable", "family", "counts"),
    [
        ("CUTE_DSL_LINEINFO", "dsl", True),
        ("CUTE_DSL_CACHE_DIR", "dsl", False),
        ("NVCC_APPEND_FLAGS", "dsl", False),
        ("NVCC_APPEND_FLAGS", "cutlass", True),
    ],
)
def test_a_compilers_own_settings(monkeypatch, variable, family, counts):
    spec = next(iter(Manifest(include=[f"{family}_*"])))
    monkeypatch.delenv(variable, raising=False)
    before = objects_of(spec).paths
    monkeypatch.setenv(variable, "1")
    assert (objects_of(spec).paths != before) == counts


def test_a_header_that_is_edited_during_a_build_caches_nothing(tmp_path, monkeypatch):
    for module in (cache, objects):
        monkeypatch.setattr(module, "CSRC", tmp_path)
    append(tmp_path / "answer.h", "int one;")
    made = Objects()
    made.add_cpp("answer", '#include "answer.h"')
    append(tmp_path / "answer.h", "int other;")
    with pytest.raises(BuildError, match="changed during the build"):
        made.make()
    assert not made.paths[0].exists()


def test_a_kernel_that_is_edited_during_a_build_caches_nothing(package, monkeypatch):
    made = objects_of(SPECS["decode"])
    monkeypatch.setattr(objects, "run", lambda *_, **__: append(package / "dsl/ptx.py"))
    with pytest.raises(BuildError, match="changed during the build"):
        made.make()
    assert not made.paths[0].exists()
