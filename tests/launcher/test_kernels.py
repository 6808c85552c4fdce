"""The support kernels' own source, compiled for the CPU and run a thread at a time."""

import pytest

from tests.support.host_library import compiled_for_the_host
from tests.support.launcher_kernels import LauncherKernels
from torch_cutlass.catalog.operations import shipped_finishes
from torch_cutlass.codegen.emit_epilogue import finish_source
from torch_cutlass.planner.plan import FINISH, LAUNCHER_ENTRIES


@pytest.fixture(scope="module")
def host_library(tmp_path_factory):
    includes = (f'#include "launcher/{name}.cu"\n' for name in LAUNCHER_ENTRIES if name != FINISH)
    source = "".join(includes) + finish_source(shipped_finishes())
    return compiled_for_the_host(source, tmp_path_factory.mktemp("host_cuda"))


class TestOnTheHost(LauncherKernels):
    device = "cpu"

    @pytest.fixture(autouse=True)
    def _library(self, host_library):
        self.library = host_library
