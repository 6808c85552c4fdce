"""What the norm's ops and the heads' share."""

import torch
from torch import Tensor

from ...runtime.dtypes import REAL_DTYPES
from ..dispatch.checks import Checks
from ..dispatch.library import Result

# An op has a fixed number of results. One that a call does not ask for is empty.
ABSENT = Result((0,), torch.float32)


class RowChecks(Checks):
    def real(self, **dtypes: torch.dtype | None) -> None:
        for name, dtype in dtypes.items():
            if dtype is not None:
                self.dtype(name, dtype, REAL_DTYPES)

    def shaped(self, shape: tuple[int, ...], meaning: str, /, **tensors: Tensor | None) -> None:
        for name, x in tensors.items():
            if x is not None:
                self.dtype(name, x.dtype, REAL_DTYPES)
                self.exact_shape(name, x, shape, meaning)


def result_if(shape: tuple[int, ...], dtype: torch.dtype | None) -> Result:
    return ABSENT if dtype is None else Result(shape, dtype)


def rounded_if(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(ABSENT.shape, dtype=ABSENT.dtype) if dtype is None else x.to(dtype)
