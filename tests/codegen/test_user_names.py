"""What users name reaches no generated C++ and no shell as code."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import fields, replace
from pathlib import Path

import pytest

from tests.support import ROOT
from torch_cutlass.catalog.manifest import ALL_OPS, Manifest, dump_specs, load_manifest
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.catalog.spec import KernelSpec
from torch_cutlass.codegen import objects
from torch_cutlass.codegen.build import build_pack
from torch_cutlass.codegen.toolchain import BuildError, target_archs

WORDS = ["a b", "it's", 'a")"b', "a\nb", "-o", "x>); int y(", "../up", "plausible"]
FOLDERS = ['a"b', "it's", "a,b", "a\nb", "`touch $MARK`", "$(touch $MARK)"]
# One for each way through the rules and the emitters.
SPECS = {
    (spec.op, spec.family, spec.schedule, spec.fast_accum): spec
    for spec in Manifest([80, 90, 100], ALL_OPS)
}.values()


@pytest.mark.parametrize("field", [field.name for field in fields(KernelSpec)])
def test_no_field_takes_a_word_of_the_user(field):
    values = [*WORDS, *((word,) for word in WORDS), (1, 1, "x"), {"x": 1}, 2.5, 10**5000]
    for spec in SPECS:
        legal = [x for x in values if not why_illegal(replace(spec, **{field: x}))]
        assert legal == [], spec.name


def test_a_manifest_is_checked_before_its_kernels_are_built_again(tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "run", lambda *_, **__: pytest.fail("a compiler started"))
    spec = next(spec for spec in SPECS if spec.fast_accum and spec.family == "cutlass")
    document = json.loads(dump_specs([spec]))

    def stored():
        return load_manifest(json.dumps(document)).specs.values()

    document["kernels"][0]["name"] = WORDS[-3]
    assert [each.name for each in stored()] == [spec.name]
    document["kernels"][0]["fast_accum"] = WORDS[-3]
    with pytest.raises(BuildError, match="fast_accum must be True or False"):
        build_pack(stored(), tmp_path / "bad.pack.so")


def test_globs_are_lists_in_any_letter_case():
    assert list(Manifest(include=["*_F64_*"])) == list(Manifest(include=["*_f64_*"])) != []
    with pytest.raises(TypeError, match="lists of globs"):
        Manifest(include="*_f64_*")


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """What a shell would make, if it ran the name of a folder."""
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    monkeypatch.setenv("TORCH_CUTLASS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "mark"


def compile_beside(cutlass, monkeypatch):
    (cutlass / "include" / "cutlass").mkdir(parents=True)
    (cutlass / "include" / "cutlass" / "cutlass.h").write_text("int from_this_header;")
    monkeypatch.setenv("CUTLASS_PATH", str(cutlass))
    unit = objects.Objects()
    unit.add_cuda("unit", "#include <cutlass/cutlass.h>", [90])
    return unit.make()[0].read_bytes()


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_that_nvcc_would_misread_is_refused(tmp_path, monkeypatch, mark, name):
    with pytest.raises(BuildError, match="nvcc cannot take the"):
        compile_beside(tmp_path / name, monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    with pytest.raises(BuildError, match="nvcc cannot take the"):
        compile_beside(tmp_path / "plain", monkeypatch)
    assert not mark.exists()


def test_other_folders_may_have_any_name(tmp_path, monkeypatch, mark):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_CUTLASS_CACHE", " ".join(FOLDERS))
    assert b"from_this_header" in compile_beside(Path("-a (b); c"), monkeypatch)
    assert not mark.exists()


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("name", [*FOLDERS, "a b", "-o", "$(shell touch $$MARK)"])
def test_make_takes_any_folder_of_packs(tmp_path, mark, name):
    (tmp_path / name).mkdir()
    command = ["make", "-f", ROOT / "Makefile", "packs", f"PYTHON={sys.executable}"]
    environment = {key: os.environ[key] for key in ("PATH", "MARK")}

    def status():
        return subprocess.call([*command, f"PACKS={name}"], cwd=tmp_path, env=environment)

    assert status() == 2
    (tmp_path / name / "launcher.so").touch()
    assert (status(), mark.exists()) == (0, False)


def test_architectures_in_any_letter_case(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0+ptx;9.0A\r")
    assert target_archs() == [80, 90]
