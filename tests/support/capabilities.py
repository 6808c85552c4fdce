"""What the GPU at hand and its kernels can do, so that no test names an architecture."""

import re
from functools import cache

import pytest
import torch

from torch_cutlass import kernels
from torch_cutlass.catalog.architectures import ARCHITECTURES
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.planner.support import runs_on
from torch_cutlass.runtime.devices import identify

OURS = re.compile(r"(dsl|cutlass)_sm\d+_")
# The planner's words when an architecture, and not just this build, lacks a kernel for a call.
NO_SUCH_KERNEL = re.compile(r"there is no (\w+ )?kernel for .* on the .*")


def this_gpu():
    return identify(torch.cuda.current_device())


def built_kernels():
    gpu = this_gpu()
    return [spec for spec in kernels() if runs_on(spec.arch, gpu)]


@cache
def default_kernels():
    """Those that a default build has for this GPU. Without one, for Hopper."""
    if not torch.cuda.is_available():
        return list(Manifest())
    gpu = this_gpu()
    return list(Manifest(archs=[arch for arch in ARCHITECTURES if runs_on(arch, gpu)][-1:]))


def needs_kernel(what, **fields):
    """The first default kernel with these fields. A build that merely lacks it gets no skip."""
    for spec in default_kernels():
        if all(getattr(spec, name) == value for name, value in fields.items()):
            return spec
    pytest.skip(f"needs {what}, and sm_{this_gpu().arch} has none")
