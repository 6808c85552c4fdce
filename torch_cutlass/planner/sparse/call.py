"""A call of `sparse_gemm`."""

from dataclasses import dataclass

from ...catalog.dtypes import DType
from ...catalog.sparse.rules import OP
from ...catalog.spec import Shape
from ..views import View


@dataclass(frozen=True)
class SparseCall:
    """The op's checked arguments."""

    values: View
    meta: View
    b: View
    bias: View | None
    out_dtype: DType
    fast_accum: bool = False

    @property
    def name(self) -> str:
        return OP

    @property
    def sizes(self) -> Shape:
        return self.values.shape[0], self.b.shape[1], self.b.shape[0]

    @property
    def dtypes(self) -> tuple[DType, DType, DType]:
        return self.values.dtype, self.b.dtype, self.out_dtype
