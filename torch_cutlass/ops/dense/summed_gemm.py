"""`_summed_gemm`: `gemm` summed over its batches, which is how a DTensor weight gets its gradient.

Plain tensors fold the batches into K by a view. DTensor cannot always do that to a sharded
sequence, so this op has each rank fold its own part.
"""

from torch import Tensor

from ..dispatch.autograd import differentiate_as
from ..dispatch.describe import describe
from ..dispatch.library import declare, kernel
from .derivatives import batches_folded
from .gemm import gemm
from .wide_gradients import needs_range, wide_gemm

SUMMED_GEMM = declare(
    "_summed_gemm(Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, *, float alpha=1.)"
    " -> Tensor"
)


@kernel(SUMMED_GEMM, "CompositeExplicitAutograd")
def _summed_gemm(
    a: Tensor, b: Tensor, bias: Tensor | None = None, c: Tensor | None = None, *, alpha: float = 1.0
) -> Tensor:
    product = wide_gemm if needs_range(a, b) else gemm
    return product(*batches_folded(a, b, (1,) * (a.dim() - 2)), bias, c, alpha=alpha)


differentiate_as(SUMMED_GEMM, _summed_gemm)
describe(SUMMED_GEMM, "...mk, ...kn, +n, +mn -> mn", general=_summed_gemm)
