"""The support kernels' own source, compiled for the CPU and run a thread at a time."""

import pytest

from tests.support.adapter_kernels import AdapterKernels
from tests.support.experts_kernels import ExpertsKernels
from tests.support.host_library import compiled_for_the_host
from tests.support.microscaled_kernels import MicroscaledKernels
from tests.support.norm_kernels import NormKernels
from tests.support.operand_kernels import OperandKernels
from tests.support.quantized_kernels import NarrowKernels
from tests.support.row_kernels import RowKernels
from tests.support.softmax_kernels import SoftmaxKernels
from tests.support.support_kernels import SupportKernels
from torch_cutlass.catalog.operations import shipped_finishes
from torch_cutlass.codegen.emit_epilogue import finish_source
from torch_cutlass.planner.plan import FINISH, LAUNCHER_ENTRIES


@pytest.fixture(scope="module")
def host_library(tmp_path_factory):
    includes = (f'#include "launcher/{name}.cu"\n' for name in LAUNCHER_ENTRIES if name != FINISH)
    source = "".join(includes) + finish_source(shipped_finishes())
    return compiled_for_the_host(source, tmp_path_factory.mktemp("host_cuda"))


class TestOnTheHost(
    SupportKernels,
    NarrowKernels,
    MicroscaledKernels,
    OperandKernels,
    RowKernels,
    ExpertsKernels,
    NormKernels,
    SoftmaxKernels,
    AdapterKernels,
):
    device = "cpu"

    @pytest.fixture(autouse=True)
    def _library(self, host_library):
        self.library = host_library
