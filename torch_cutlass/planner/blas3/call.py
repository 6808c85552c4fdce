"""A BLAS 3 call, and the matrices that it names."""

from dataclasses import dataclass
from functools import cached_property

from ...catalog import abi
from ..gemm.long_sums import Sums
from ..matrices import Matrix, as_matrix
from ..views import View, common_batch, packed_strides


@dataclass(frozen=True)
class Blas3Call:
    """Checked arguments. syrk and syr2k also have the floats `alpha` and `beta`."""

    op: str
    a: View
    # For syrk, `a` again.
    b: View
    # None when beta is 0.
    c: View | None = None
    # Only with complex factors.
    hermitian: bool = False
    left: bool = True
    upper: bool = False
    unit_diagonal: bool = False

    @property
    def is_rank_update(self) -> bool:
        return self.op in ("syrk", "syr2k")

    @cached_property
    def out(self) -> View:
        batch = common_batch(self.a, self.b)
        shape = (*batch, *(2 * self.a.shape[-2:-1] if self.is_rank_update else self.b.shape[-2:]))
        return View("result_out", self.a.dtype, shape, packed_strides(shape))

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    @property
    def sums(self) -> Sums:
        batch, m, n = self.batched(self.out).shape
        return Sums(batch, m, n, self.k, self.out.dtype)

    @property
    def form(self) -> int:
        """What `mirror` makes of the square factor of symm or trmm."""
        if self.op == "symm":
            return int(abi.SYMMETRIC)
        return int(abi.UNIT_TRIANGULAR if self.unit_diagonal else abi.TRIANGULAR)

    def batched(self, view: View) -> Matrix:
        """A factor or the result, broadcast to the result's batches."""
        return as_matrix(view, self.out.shape[:-2], view.shape[-2:-1], view.shape[-1:])

    @property
    def addend(self) -> Matrix | None:
        shape = self.out.shape
        return as_matrix(self.c, shape[:-2], shape[-2:-1], shape[-1:]) if self.c else None
