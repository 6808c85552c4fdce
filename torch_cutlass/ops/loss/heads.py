"""Two ways from a chunk of rows to its softmax, and on to the gradient of its logits."""

from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...planner.matrices import LINE_BYTES, round_up
from ...planner.support import runs_on
from ...runtime import devices, packs
from ..dispatch.arithmetic import wide_dtype
from ..dispatch.shortcut import shortened
from ..grouped.rows import COMBINE_ROWS_GRAD
from .products import LIMITED_GEMM, SOFTMAX_MOMENTS, SOFTMAX_TERMS
from .row_passes import SCALE_ROWS, SOFTMAX_GRADIENT, SOFTMAX_STATISTICS
from .softmax import LN_2, LOG2_E, Pull, Rivals, Settings

# A row with a higher exponent is computed again. bf16 and FP32 end at 127, and sums need room.
HIGHEST_EXPONENT = 60
# With fewer rows, the kernels that take no limit are faster than any skipping.
FEW_ROWS = 256

_rows_and_dots = shortened(COMBINE_ROWS_GRAD)


class Chunk(NamedTuple):
    """The rows that count come first. The others are zeros, whose results go unused."""

    x: Tensor
    # int32, among this rank's classes, or else -1.
    target: Tensor
    counts: Tensor
    # How many count, as one int32.
    limit: Tensor

    @property
    def gemm_limit(self) -> Tensor | None:
        return self.limit if len(self.x) > FEW_ROWS else None


class Head(ABC):
    """Its buffer has a row for each of a chunk's, with a spare column after this rank's classes."""

    def __init__(self, weight: Tensor, bias: Tensor | None, settings: Settings) -> None:
        self._weight, self._bias, self._settings = weight, bias, settings
        self._scale = self._number(settings.scale * LOG2_E)
        self._gain = (
            self._number(settings.logit_scale / settings.softcap) if settings.softcap else None
        )
        self.buffer: Tensor | None = None

    def allocate(self, rows: int) -> None:
        weight = self._weight
        self.buffer = weight.new_empty(
            rows, round_up(len(weight) + 1, LINE_BYTES // weight.itemsize)
        )

    def clear(self, chunk: Chunk) -> None:
        """A weight's gradient may multiply the rows that do not count, so they must be finite."""
        SCALE_ROWS(self._matrix(chunk), chunk.counts.to(self._scale.dtype))

    @abstractmethod
    def rivals(self, chunk: Chunk) -> Rivals: ...

    @abstractmethod
    def gradient(self, chunk: Chunk, rivals: Rivals, pull: Pull) -> tuple[Tensor, Tensor | None]:
        """Of the chunk's products: a matrix, and a factor for each row, unless those are 1."""

    def _number(self, value: float) -> Tensor:
        return self._weight.new_full((1,), value, dtype=wide_dtype(self._weight.dtype))

    def _padded(self, chunk: Chunk) -> Tensor:
        assert self.buffer is not None
        return self.buffer[: len(chunk.x)]

    def _matrix(self, chunk: Chunk) -> Tensor:
        return self._padded(chunk)[:, : len(self._weight)]


class FusedHead(Head):
    """The GEMM stores the terms, relative to the target's logit. Without a buffer it only adds."""

    def __init__(self, weight: Tensor, bias: Tensor | None, settings: Settings) -> None:
        if settings.softcap and bias is None:
            bias = weight.new_zeros(len(weight))
        super().__init__(weight, bias, settings)
        self._classes = torch.arange(len(weight), dtype=torch.int32, device=weight.device)

    def rivals(self, chunk: Chunk) -> Rivals:
        own = self._target_scores(chunk)
        start = own * self._scale
        shift = start.where(chunk.counts, torch.inf)
        best, *sums = self._terms(chunk, shift, chunk.limit)
        # The second product has a limit of 0, unless a rival is far above its target.
        highest = best * self._scale
        overflows = highest - shift > HIGHEST_EXPONENT
        shift = highest.where(overflows, shift)
        _, *again = self._terms(chunk, shift, chunk.limit * overflows.any())
        sums = [new.where(overflows, old) for new, old in zip(again, sums, strict=True)]
        return Rivals(own, best, (shift - start).mul_(LN_2), *sums)

    def gradient(self, chunk: Chunk, rivals: Rivals, pull: Pull) -> tuple[Tensor, Tensor]:
        exact = pull.of_target / pull.of_term
        if self._gain is not None:
            exact *= 1 - rivals.own.square()
        rounded = exact.nan_to_num_(0).to(self._weight.dtype)
        columns = chunk.target.long().remainder_(len(self._weight) + 1)
        self._padded(chunk).scatter_(1, columns[:, None], rounded[:, None])
        # The target's entry is the largest, so the factor makes up for its rounding.
        factor = exact.div_(rounded).nan_to_num_(1).mul_(pull.of_term)
        return self._matrix(chunk), factor.where(chunk.counts, 0)

    def _target_scores(self, chunk: Chunk) -> Tensor:
        ones = self._scale.expand(len(chunk.x))
        scores: Tensor = _rows_and_dots(self._weight, chunk.x, chunk.target, ones)[1]
        if self._bias is not None:
            scores += self._bias[chunk.target].where(chunk.target >= 0, 0)
        self._settings.summed(scores)
        return scores if self._gain is None else scores.mul_(self._gain).tanh_()

    def _terms(self, chunk: Chunk, shift: Tensor, limit: Tensor) -> tuple[Tensor, ...]:
        op = SOFTMAX_MOMENTS if self._settings.moments else SOFTMAX_TERMS
        inputs = shift, self._scale, chunk.target, self._classes, self._bias, self._gain
        out = None if self.buffer is None else self._padded(chunk)
        sums: tuple[Tensor, ...] = op(chunk.x, self._weight.t(), *inputs, limit, out)
        return sums


class PlainHead(Head):
    """A plain GEMM stores the logits. One pass reads them, and another replaces them."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, settings: Settings, class_weight: Tensor | None
    ) -> None:
        super().__init__(weight, bias, settings)
        self._inputs = self._scale, self._gain, class_weight

    def rivals(self, chunk: Chunk) -> Rivals:
        operands = chunk.x, self._weight.t(), self._bias
        LIMITED_GEMM(self._padded(chunk), *operands, chunk.gemm_limit, axis="m")
        best, mass, moment, total, own = SOFTMAX_STATISTICS(
            self._matrix(chunk), chunk.target, *self._inputs, chunk.limit
        )
        offset = (best - self._settings.summed(own)).mul_(self._settings.scale)
        return Rivals(own, best, offset, mass, moment, total)

    def gradient(self, chunk: Chunk, rivals: Rivals, pull: Pull) -> tuple[Tensor, None]:
        matrix = self._matrix(chunk)
        SOFTMAX_GRADIENT(matrix, chunk.target, *self._inputs, chunk.limit, rivals.best, *pull)
        self.clear(chunk)
        return matrix, None


def can_fuse(weight: Tensor) -> bool:
    """fp16 lacks the range for terms. Only a kernel with a limit can skip the second product."""
    if weight.dtype != torch.bfloat16:
        return False
    return not weight.is_cuda or _has_kernel(weight.get_device(), len(packs.kernels()))


@cache
def _has_kernel(index: int, _loaded_kernels: int) -> bool:
    gpu = devices.describe(index)
    return any(x.op == "softmax_gemm" and runs_on(x.arch, gpu) for x in packs.kernels())
