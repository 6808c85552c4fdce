"""Every way to install, each in a new virtual environment: `make test-installs`.

These tests take minutes and need a package index, so the file's name keeps pytest from finding it.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.installs.sources import MAIN_JOB, copy_project
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.codegen.build import launcher_objects
from torch_cutlass.host import packages

# The torch of these tests, so that pip fetches no CUDA build of several GB in its place.
TORCH = f"torch=={metadata.version('torch')}"
TOOLS = (packages.TOOLKIT, packages.CUTLASS, packages.DSL)
# Two that compile in seconds.
SHIPPED, EXTRA, *_ = (spec.name for spec in Manifest(include=["dsl_*0_gemm_bf16_rc_8x*"]))
# The packs are too small for the job on a GPU.
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_CUDA_ARCH_LIST": "9.0a",
    "TORCH_CUTLASS_INCLUDE": SHIPPED,
}
PACK = "torch_cutlass/_lib/gemm.pack.so"


class Environment:
    """A virtual environment, whose commands run in an empty folder with no CUDA toolkit in PATH."""

    def __init__(self, folder, *templates, **settings):
        self.root, self.work = folder / "venv", folder / "work"
        self.work.mkdir()
        venv.create(self.root, symlinks=True, with_pip=not templates)
        [self.site] = self.root.glob("lib/*/site-packages")
        for template in templates:
            self.add(template)
        ours = ("TORCH_CUTLASS", "CUDA_HOME", "CUTLASS_PATH", "PYTHON")
        folders = (f for f in os.get_exec_path() if not Path(f, "nvcc").exists())
        self.variables = {name: v for name, v in os.environ.items() if not name.startswith(ours)}
        self.variables |= SETTINGS | {"PATH": os.pathsep.join([str(self.root / "bin"), *folders])}
        self.variables |= settings

    def add(self, template):
        """The packages of another, by hard links: installing torch anew takes a minute."""

        def link(source, target):
            if not Path(target).exists():
                os.link(source, target)

        shutil.copytree(template.site, self.site, copy_function=link, dirs_exist_ok=True)

    def run(self, *command, status=0, **settings):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.work,
            env=self.variables | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert done.returncode == status, done.stdout[-5000:]
        return done.stdout

    def pip(self, *arguments, **settings):
        return self.run("python", "-m", "pip", *arguments, **settings)

    def info(self, *command, **settings):
        lines = self.run(*command or ["torch-cutlass"], "info", **settings).splitlines()
        return {line[:16].strip(): line[16:] for line in lines}

    def run_main_job(self, python="python", folder=None, **settings):
        parts = ("compile", "convert", "dense", "narrow", "grouped")
        job = shutil.copy(MAIN_JOB, self.work)
        assert "passed compile" in self.run(python, job, folder or self.site, *parts, **settings)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    """What a user of PyTorch has."""
    template = Environment(tmp_path_factory.mktemp("runtime"))
    # Build constraints came with pip 25.3.
    template.pip("install", "--no-compile", "pip>=25.3", TORCH, "cuda-bindings", "numpy")
    # Leaves bytecode for the copies.
    template.run("python", "-c", "import pip._internal.cli.main, torch._inductor.compile_fx")
    return template


@pytest.fixture(scope="module")
def tools(tmp_path_factory, runtime):
    template = Environment(tmp_path_factory.mktemp("tools"), runtime)
    template.pip("install", "--no-compile", "setuptools>=77", "build", "twine", *TOOLS)
    return template


@pytest.fixture(scope="module")
def new_environment(tmp_path_factory):
    launcher = launcher_objects().make()

    def make(*templates):
        """Its cache starts with the launcher, which takes minutes, but with no kernel."""
        cache = tmp_path_factory.mktemp("cache")
        for path in launcher:
            shutil.copy(path, cache)
        folder = tmp_path_factory.mktemp("user")
        return Environment(folder, *templates, TORCH_CUTLASS_CACHE=str(cache))

    return make


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = copy_project(tmp_path_factory.mktemp("checkout"))
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def dist(new_environment, tools, checkout):
    """The sdist, and the wheel in both forms."""
    builder = new_environment(tools)
    command = ("python", "-m", "build", "--no-isolation", "--outdir", "dist", checkout)
    builder.run(*command, "--sdist", "--wheel")
    builder.run(*command, "--wheel", TORCH_CUTLASS_DSL_RUNTIME="shared")
    globs = {"sdist": "*.tar.gz", "wheel": "*[0-9]-py3-*.whl", "shared": "*-1shared-py3-*.whl"}
    return {form: next(builder.work.glob(f"dist/{glob}")) for form, glob in globs.items()}


def check_installed(user, tools, dist):
    """The pack is that of the wheel, the job runs, and `build` adds to the installed copy."""
    with zipfile.ZipFile(dist["wheel"]) as wheel:
        assert (user.site / PACK).read_bytes() == wheel.read(PACK)
    user.run_main_job()
    facts = user.info()
    assert facts["library folder"] == str((user.site / PACK).parent)
    assert (facts["launcher"], facts["kernels"]) == ("loaded", "1 sm_90 dsl gemm")
    assert facts["DSL runtime"].startswith("static in gemm.pack.so")
    user.add(tools)
    user.run("torch-cutlass", "build", "--include", EXTRA)
    script = "import torch_cutlass; print(*(spec.name for spec in torch_cutlass.kernels()))"
    assert set(user.run("python", "-c", script).split()) == {SHIPPED, EXTRA}


def test_from_a_wheel(new_environment, runtime, tools, dist):
    user = new_environment(runtime)
    user.pip("install", "--no-index", dist["wheel"])
    check_installed(user, tools, dist)


@pytest.mark.parametrize("isolation", ["isolated", "not_isolated"])
@pytest.mark.parametrize("route", ["folder", "sdist", "git"])
def test_from_source(new_environment, runtime, tools, checkout, dist, route, isolation):
    source = {"folder": checkout, "sdist": dist["sdist"], "git": f"git+{checkout.as_uri()}"}[route]
    if isolation == "isolated":
        user = new_environment(runtime)
        (user.work / "constraints.txt").write_text(TORCH)
        user.pip("install", "--build-constraint", "constraints.txt", source)
    else:
        user = new_environment(tools)
        user.pip("install", "--no-build-isolation", source)
    check_installed(user, tools, dist)


def test_the_shared_wheel_brings_nvidias_library(new_environment, runtime, dist):
    user = new_environment(runtime)
    user.pip("install", "--no-deps", dist["shared"])
    assert user.info()["kernels"].endswith(packages.pip_install(packages.DSL_LIBRARIES))
    user.pip("install", "--no-compile", dist["shared"])
    [library] = user.site.glob(f"**/cu13/lib/{packages.SHARED_DSL_RUNTIME}")
    assert user.info()["DSL runtime"] == f"shared by gemm.pack.so ({library})"
    user.run_main_job()


def test_the_command_in_the_message_supplies_the_missing_tools(new_environment, runtime, dist):
    user = new_environment(runtime)
    user.pip("install", "--no-index", dist["wheel"])
    # With pip's nvcc, this compiles a kernel of each family.
    instance = next(iter(Manifest(include=["cutlass_*_gemm_f64_rc_*"])))
    command = ("torch-cutlass", "build", "--include", EXTRA, "--include", instance.name)
    [message] = user.run(*command, status=1).splitlines()
    user.pip(*shlex.split(re.search("`pip (.*)`", message)[1]), "--no-compile")
    user.run(*command)
    assert user.info()["kernels"] == "1 sm_90 cutlass gemm"


def test_an_install_without_its_tools_names_them_once(new_environment, runtime, checkout):
    user = new_environment(runtime)
    user.pip("install", "--no-compile", "setuptools>=77")
    printed = user.pip("install", "--no-build-isolation", checkout, status=1, CXX="absent++")
    [message] = [line for line in printed.splitlines() if "not found" in line]
    assert message.endswith(f"install g++ or set CXX, and {packages.pip_install(*TOOLS)}")
    assert "Traceback" not in printed


def test_the_archives_pass_twine_and_carry_the_licences(tools, dist):
    tools.run("python", "-m", "twine", "check", "--strict", *dist.values())
    with tarfile.open(dist["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"LICENSE", "NOTICE", "csrc/abi.h", "torch_cutlass/py.typed"} <= names
    assert not [name for name in names if name.endswith(".so")]


@pytest.mark.skipif(not os.environ.get("OTHER_PYTHON"), reason="needs OTHER=python")
def test_the_wheel_serves_another_python_and_torch(new_environment, runtime, dist):
    python = Path(shutil.which(os.environ["OTHER_PYTHON"])).absolute()
    assert python != Path(sys.executable)
    user = new_environment(runtime)
    site = user.work / "site"
    user.run(python, "-m", "pip", "install", "--no-deps", "--target", site, dist["wheel"])
    user.run_main_job(python, site, PYTHONPATH=str(site))
    facts = user.info(python, "-m", "torch_cutlass", PYTHONPATH=str(site))
    assert (facts["launcher"], facts["kernels"]) == ("loaded", "1 sm_90 dsl gemm")
