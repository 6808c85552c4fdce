"""The wheel, with no kernels in it. tests/installs/check_routes.py has the slow, whole check."""

import sys
import zipfile
from email import message_from_bytes

import pytest

from tests.installs.sources import MAIN_JOB, ROOT, copy_project
from torch_cutlass import __version__
from torch_cutlass.codegen.toolchain import CSRC, BuildError, run
from torch_cutlass.host import packages

pytest.importorskip("setuptools", "77")
INFO = f"torch_cutlass-{__version__}.dist-info"


def build_wheel(folder, form, before="pass"):
    script = f"{before}; from setuptools.build_meta import build_wheel; build_wheel('dist')"
    settings = {"TORCH_CUTLASS_PACKS": "none", "TORCH_CUTLASS_CACHE": str(folder / "cache")}
    run([sys.executable, "-c", script], cwd=folder, TORCH_CUTLASS_DSL_RUNTIME=form, **settings)
    assert not (folder / "cache").exists()
    [path] = (folder / "dist").glob("*.whl")
    return path


def read(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        return message_from_bytes(archive.read(f"{INFO}/{name}"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    checkout = copy_project(tmp_path_factory.mktemp("checkout"))
    for stale in ("torch_cutlass/_lib", "build/lib.linux-x86_64-cpython-311/torch_cutlass"):
        (checkout / stale).mkdir(parents=True)
        (checkout / stale / "stale.so").touch()
    return build_wheel(checkout, "static")


def test_a_wheel_is_for_one_platform_and_any_python_and_carries_the_cpp(wheel):
    assert wheel.name.startswith(f"torch_cutlass-{__version__}-py3-none-linux_")
    with zipfile.ZipFile(wheel) as archive:
        files = set(archive.namelist())
    sources = {str(path.relative_to(CSRC)) for path in CSRC.rglob("*") if path.is_file()}
    assert {f"torch_cutlass/csrc/{name}" for name in sources} <= files
    assert {"torch_cutlass/cli/verify.py", "torch_cutlass/py.typed"} <= files
    assert {f"{INFO}/licenses/LICENSE", f"{INFO}/licenses/NOTICE"} <= files
    assert not [name for name in files if "stale" in name]
    facts = read(wheel, "METADATA")
    assert (facts["License-Expression"], facts["Requires-Python"]) == ("BSD-3-Clause", ">=3.10")


def test_an_installed_wheel_works_in_another_folder(wheel, tmp_path):
    site = tmp_path / "site"
    install = ["install", "--no-index", "--no-deps", "--no-compile", "--target", site, wheel]
    run([sys.executable, "-m", "pip", *install])
    settings = {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": "", "TORCH_CUTLASS_LIB_DIR": ""}
    job = [sys.executable, MAIN_JOB, site, "convert", "dense", "narrow", "grouped"]
    assert "passed convert" in run(job, cwd=tmp_path, **settings)


def test_the_shared_form_shows_in_the_name_and_the_dependencies(wheel, tmp_path):
    shared = build_wheel(copy_project(tmp_path), "shared")
    assert shared.name == wheel.name.replace("-py3-", "-1shared-py3-")
    assert (read(wheel, "WHEEL")["Build"], read(shared, "WHEEL")["Build"]) == (None, "1shared")
    usual, more = (set(read(w, "METADATA").get_all("Requires-Dist")) for w in (wheel, shared))
    assert {name for name in usual if "extra" not in name} == {
        *("cuda-bindings", "filelock", "torch>=2.11")
    }
    assert more == usual | {packages.DSL_LIBRARIES}


@pytest.mark.parametrize(
    ("form", "before", "message"),
    [
        ("dynamic", "pass", "TORCH_CUTLASS_DSL_RUNTIME takes static or shared, not 'dynamic'"),
        ("", "import setuptools; setuptools.__version__ = '65.5.0'", "'setuptools>=77' filelock`"),
    ],
)
def test_a_build_that_cannot_start_says_why_in_one_line(tmp_path, form, before, message):
    with pytest.raises(BuildError, match=f"failed:\nerror: .*{message}\n$"):
        build_wheel(copy_project(tmp_path), form, before)


def test_messages_name_the_requirements_of_the_build_and_of_its_extra():
    text = (ROOT / "pyproject.toml").read_text()
    tools = (packages.TOOLKIT, packages.CUTLASS, packages.DSL)
    assert [text.count(f'"{requirement}"') for requirement in tools] == [2, 2, 2]
