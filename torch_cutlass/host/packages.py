"""NVIDIA's Python packages, which are searched for files and never imported."""

import shlex
from importlib.util import find_spec
from pathlib import Path

from .driver import CUDA_MAJOR

DSL_RELEASE = "4.9.0"
# These three are pyproject.toml's `build` extra.
# torch pins the toolkit's release. Some releases of nvcc do not pin nvvm and crt, and need theirs.
TOOLKIT = f"cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]=={CUDA_MAJOR}.*"
CUTLASS = "nvidia-cutlass==4.2.0.0"
DSL = f"nvidia-cutlass-dsl[cu{CUDA_MAJOR}]=={DSL_RELEASE}"
# The part of the DSL that has its run-time library, in both forms.
DSL_LIBRARIES = f"nvidia-cutlass-dsl-libs-cu{CUDA_MAJOR}=={DSL_RELEASE}"
STATIC_DSL_RUNTIME = "libcuda_dialect_runtime_static.a"
SHARED_DSL_RUNTIME = "libcute_dsl_runtime.so"


def package_path(package: str, *parts: str) -> Path | None:
    """A file or folder inside an installed package."""
    spec = find_spec(package)
    roots = spec.submodule_search_locations if spec else None
    return next((path for r in roots or () if (path := Path(r, *parts)).exists()), None)


def dsl_library(name: str) -> Path | None:
    return package_path("nvidia_cutlass_dsl", f"cu{CUDA_MAJOR}", "lib", name)


def pip_install(*requirements: str) -> str:
    """Advice for a message. It avoids `torch-cutlass[build]`, which pip may seek on an index."""
    return f"run `pip install {shlex.join(requirements)}`"
