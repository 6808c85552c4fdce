"""The tests of all the launcher's kernels, which run on a GPU and compiled for the host."""

from tests.support.adapter_kernels import AdapterKernels
from tests.support.experts_kernels import ExpertsKernels
from tests.support.microscaled_kernels import MicroscaledKernels
from tests.support.norm_kernels import NormKernels
from tests.support.operand_kernels import OperandKernels
from tests.support.quantized_kernels import NarrowKernels
from tests.support.row_kernels import RowKernels
from tests.support.softmax_kernels import SoftmaxKernels
from tests.support.support_kernels import SupportKernels


class LauncherKernels(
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
    """A subclass gives the `device` and the `library`."""
