"""The support kernels' own source, compiled for the CPU and run a thread at a time."""

from ctypes import CDLL

import pytest

from tests.support import HOST_CUDA
from tests.support.microscaled_kernels import MicroscaledKernels
from tests.support.quantized_kernels import NarrowKernels
from tests.support.row_kernels import RowKernels
from tests.support.support_kernels import SupportKernels
from torch_cutlass.catalog.operations import shipped_finishes
from torch_cutlass.codegen.emit_epilogue import finish_source
from torch_cutlass.codegen.toolchain import CSRC, host_compiler, nvcc, run
from torch_cutlass.planner.plan import FINISH, LAUNCHER_ENTRIES

# A misaligned vector access is an error on a GPU, so it traps here too.
HOST_FLAGS = "-fPIC,-fno-strict-aliasing,-fsanitize=alignment,-fsanitize-undefined-trap-on-error"


@pytest.fixture(scope="module")
def host_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host_cuda")
    includes = (f'#include "launcher/{name}.cu"\n' for name in LAUNCHER_ENTRIES if name != FINISH)
    (folder / "kernels.cpp").write_text("".join(includes) + finish_source(shipped_finishes()))
    search = (f"-I{HOST_CUDA}", f"-I{CSRC}")
    flags = ("-std=c++17", "-shared", "-cudart=none", "-cudadevrt=none", f"-Xcompiler={HOST_FLAGS}")
    command = (nvcc().path, "-ccbin", host_compiler().path, *flags, *search)
    run([*command, "kernels.cpp", "-o", "kernels.so"], cwd=folder)
    return CDLL(str(folder / "kernels.so"))


class TestOnTheHost(SupportKernels, NarrowKernels, MicroscaledKernels, RowKernels):
    device = "cpu"

    @pytest.fixture(autouse=True)
    def _library(self, host_library):
        self.library = host_library
