"""Finds the compilers and headers that a build needs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from ..catalog import abi
from ..catalog.targets import capabilities_of, target_for, why_no_build
from ..host import packages
from ..host.driver import CUDA_MAJOR
from ..host.driver import visible_capabilities as _visible_capabilities
from ..host.packages import package_path

PACKAGE = Path(__file__).resolve().parents[1]
CSRC = abi.CSRC
_DSL = f"the CuTe DSL {packages.DSL_RELEASE} or later"


class BuildError(RuntimeError):
    """A build cannot go on. The message says what to do."""


class MissingToolError(BuildError):
    """Its argument has pip's requirement for each tool, or None for the C++ compiler."""

    def __str__(self) -> str:
        *others, last = tools = self.args[0]
        names = f"{', '.join(others)} and {last} were" if others else f"{last} was"
        requirements = [requirement for requirement in tools.values() if requirement]
        remedies = ["install g++ or set CXX"] if None in tools.values() else []
        remedies += [packages.pip_install(*requirements)] if requirements else []
        return f"{names} not found; {', and '.join(remedies)}"


@contextmanager
def naming_all_missing_tools() -> Iterator[None]:
    """Where one tool is missing, others often are: one message and one command cover them all."""
    try:
        yield
    except MissingToolError as first:
        tools = dict(first.args[0])
        for find in (host_compiler, nvcc, cutlass_include, dsl_version, torch_path):
            tools |= _missing(find)
        raise MissingToolError(tools) from None


def _missing(find: Callable[[], object]) -> dict[str, str | None]:
    try:
        find()
    except MissingToolError as error:
        return dict(error.args[0])
    return {}


def run(command: Sequence[str | Path], cwd: Path | None = None, **environment: str) -> str:
    """Run a tool and return what it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if done.returncode:
        raise BuildError(f"{shlex.join(words)[:600]} failed:\n{done.stdout[-6000:]}")
    return done.stdout


def _required(path: Path | None, what: str, requirement: str) -> Path:
    if path is None:
        raise MissingToolError({what: requirement})
    return path


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str


@cache
def host_compiler() -> Compiler:
    name = os.environ.get("CXX") or "g++"
    path = shutil.which(name)
    if path is None:
        raise MissingToolError({f"the C++ compiler {name!r}": None})
    return Compiler(Path(path), run([path, "-dumpfullversion", "-dumpversion"]).strip())


@cache
def nvcc() -> Compiler:
    """The toolkit's nvcc if it is new enough, else pip's."""
    home = os.environ.get("CUDA_HOME")
    for candidate in (
        home and shutil.which(Path(home, "bin", "nvcc")),
        shutil.which("nvcc"),
        package_path("nvidia", f"cu{CUDA_MAJOR}", "bin", "nvcc"),
    ):
        found = candidate and re.search(r"V((\d+)[\d.]+)", run([candidate, "--version"]))
        if candidate and found and int(found[2]) == CUDA_MAJOR:
            return Compiler(Path(candidate), found[1])
    raise MissingToolError({f"nvcc {CUDA_MAJOR}": packages.TOOLKIT})


@cache
def cuda_runtime_archive() -> Path:
    # nvcc may be a wrapper script, so ask it where it lives.
    top = re.search(r"TOP=(.*)", run([nvcc().path, "--dryrun", "-E", "-x", "cu", os.devnull]))
    folders = ("lib64", "lib", "targets/*/lib")
    found = (p for f in folders if top for p in Path(top[1]).glob(f"{f}/libcudart_static.a"))
    if archive := next(found, None):
        return archive
    raise BuildError(
        f"the toolkit of {nvcc().path} has no libcudart_static.a; "
        f"set CUDA_HOME to a whole CUDA {CUDA_MAJOR} toolkit"
    )


def cutlass_include() -> Path:
    if root := os.environ.get("CUTLASS_PATH"):
        if not Path(root, "include", "cutlass", "cutlass.h").is_file():
            raise BuildError(f"CUTLASS_PATH is {root}, which has no include/cutlass/cutlass.h")
        return Path(root, "include")
    include = package_path("cutlass_library", "source", "include")
    return _required(include, "CUTLASS", packages.CUTLASS)


def shares_dsl_runtime() -> bool:
    """Whether packs take the DSL's run-time library from NVIDIA's package, or hold a copy."""
    setting = os.environ.get("TORCH_CUTLASS_DSL_RUNTIME", "")
    form = setting.strip().lower() or "static"
    if form not in ("static", "shared"):
        raise BuildError(f"TORCH_CUTLASS_DSL_RUNTIME takes static or shared, not {setting!r}")
    return form == "shared"


def dsl_runtime_archive() -> Path:
    return _required(packages.dsl_library(packages.STATIC_DSL_RUNTIME), _DSL, packages.DSL)


def dsl_runtime_library() -> Path:
    return _required(packages.dsl_library(packages.SHARED_DSL_RUNTIME), _DSL, packages.DSL)


def dsl_version() -> str:
    dsl_runtime_archive()
    try:
        version = metadata.version("nvidia-cutlass-dsl")
    except metadata.PackageNotFoundError:
        # A wheel that shares the run-time library brings that, but not the whole DSL.
        version = "0"
    if _numbers(version) < _numbers(packages.DSL_RELEASE):
        raise MissingToolError({_DSL: packages.DSL})
    return version


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def torch_path(*parts: str) -> Path:
    return _required(package_path("torch", *parts), "torch", "torch")


def cuobjdump() -> Path:
    on_path = shutil.which("cuobjdump")
    from_pip = package_path("nvidia", f"cu{CUDA_MAJOR}", "bin", "cuobjdump")
    found = from_pip or (Path(on_path) if on_path else None)
    return _required(found, "cuobjdump", "nvidia-cuda-cuobjdump")


def target_archs() -> list[int]:
    """From TORCH_CUDA_ARCH_LIST, else the visible GPUs, else Hopper.

    A GPU that runs none of our code is passed over with a note, unless all are such.
    """
    listed = re.findall(r"[^;,\s\"']+", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    is_native = [word.lower() for word in listed] in ([], ["native"], ["auto"])
    source = "a visible GPU is" if is_native else "TORCH_CUDA_ARCH_LIST names"
    archs, faults = set(), []
    for word in dict.fromkeys((_visible_capabilities() or ["9.0"]) if is_native else listed):
        if not (capabilities := capabilities_of(word)):
            raise BuildError(
                f"{source} {word!r}, which is no capability such as 9.0a or 8.6+PTX, "
                "and no name such as Hopper"
            )
        for capability in capabilities:
            if reason := why_no_build(capability):
                faults.append(f"{source} {word!r}, but {reason}")
            else:
                archs.add(target_for(capability))
    if not archs:
        raise BuildError(f"{faults[0]}; set TORCH_CUDA_ARCH_LIST to the GPUs to build for")
    for fault in faults:
        print(f"note: {fault}; it gets no kernels", file=sys.stderr)
    return sorted(filter(None, archs))
