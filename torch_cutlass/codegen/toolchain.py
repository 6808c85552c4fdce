"""Finds the compilers and headers that a build needs."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ..catalog.architectures import ARCHITECTURES, BUILDABLE, dotted, why_not_buildable

CUDA_MAJOR = 13
INSTALL_HINT = "`pip install '.[build]'` in a torch_cutlass checkout installs it"
PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries csrc inside the package; a checkout has it beside.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"


class BuildError(RuntimeError):
    """A build cannot go on. The message says what to do."""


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


def package_path(package: str, *parts: str) -> Path | None:
    """A file or folder inside an installed package, which is not imported."""
    spec = find_spec(package)
    roots = spec.submodule_search_locations if spec else None
    return next((path for r in roots or () if (path := Path(r, *parts)).exists()), None)


def _required(path: Path | None, what: str) -> Path:
    if path is None:
        raise BuildError(f"{what} was not found; {INSTALL_HINT}")
    return path


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str


@cache
def host_compiler() -> Compiler:
    name = os.environ.get("CXX", "g++")
    path = shutil.which(name)
    if path is None:
        raise BuildError(f"the C++ compiler {name!r} was not found; install g++ or set CXX")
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
    raise BuildError(f"nvcc {CUDA_MAJOR} was not found in CUDA_HOME or PATH; {INSTALL_HINT}")


@cache
def cuda_runtime_archive() -> Path:
    # nvcc may be a wrapper script, so ask it where it lives.
    top = re.search(r"TOP=(.*)", run([nvcc().path, "--dryrun", "-E", "-x", "cu", os.devnull]))
    folders = ("lib64", "lib", "targets/*/lib")
    found = (p for f in folders if top for p in Path(top[1]).glob(f"{f}/libcudart_static.a"))
    return _required(next(found, None), "the static CUDA runtime")


def cutlass_include() -> Path:
    if root := os.environ.get("CUTLASS_PATH"):
        if not Path(root, "include", "cutlass", "cutlass.h").is_file():
            raise BuildError(f"CUTLASS_PATH is {root}, which has no include/cutlass/cutlass.h")
        return Path(root, "include")
    return _required(package_path("cutlass_library", "source", "include"), "nvidia-cutlass")


def dsl_runtime_archive() -> Path:
    parts = (f"cu{CUDA_MAJOR}", "lib", "libcuda_dialect_runtime_static.a")
    return _required(package_path("nvidia_cutlass_dsl", *parts), "nvidia-cutlass-dsl")


def dsl_version() -> str:
    dsl_runtime_archive()
    return metadata.version("nvidia-cutlass-dsl")


def torch_path(*parts: str) -> Path:
    return _required(package_path("torch", *parts), "torch")


def cuobjdump() -> Path:
    on_path = shutil.which("cuobjdump")
    from_pip = package_path("nvidia", f"cu{CUDA_MAJOR}", "bin", "cuobjdump")
    return _required(from_pip or (Path(on_path) if on_path else None), "cuobjdump")


def target_archs() -> list[int]:
    """From TORCH_CUDA_ARCH_LIST, else the visible GPUs, else Hopper."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    names = re.split(r"[;,\s]+", listed) if listed else _visible_capabilities()
    archs = []
    for name in filter(None, names):
        found = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", name)
        arch = int(found[1] + found[2]) if found else 0
        if arch in BUILDABLE:
            archs.append(arch)
        elif listed and arch in ARCHITECTURES:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST names {name!r}, but {why_not_buildable(arch)}")
        elif listed:
            known = ", ".join(map(dotted, BUILDABLE))
            raise BuildError(f"TORCH_CUDA_ARCH_LIST names {name!r}; the targets are {known}")
    return sorted(set(archs)) or [90]


def _visible_capabilities() -> list[str]:
    import torch

    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [f"{major}.{minor}" for major, minor in capabilities]
