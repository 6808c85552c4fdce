"""Two ways from a chunk of rows to its softmax, and on to the gradient of its logits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...planner.matrices import LINE_BYTES, round_up
from ...planner.support import runs_on
from ...runtime import devices, packs
from ..dispatch.arithmetic import wide_dtype
from .order import Rows
from .products import LIMITED_GEMM, SOFTMAX_MOMENTS, SOFTMAX_TERMS
from .row_passes import SCALE_ROWS, SOFTMAX_GRADIENT, SOFTMAX_STATISTICS
from .softmax import LOG2_E, Pull, Rivals, Settings, Softmax
from .terms import RAISE_SHIFTS, ROW_LOSSES, START_TERMS, complete_terms, started


class Tokens(NamedTuple):
    """What a call has for each row, in its own order."""

    x: Tensor
    # The weight of the target's class, and the gradients of the row's results.
    weight: Tensor | None
    of_loss: Tensor | None
    of_entropy: Tensor | None
    # The results, which `Rows.put` can fill in. The moments are there if the settings ask for them.
    loss: Tensor
    moments: list[Tensor]
    # With `of_loss`: what makes the row of the head's matrix the gradient of its logits.
    factor: Tensor | None


class Head(ABC):
    """Its buffer has a row for each of a chunk's, with a spare column after this rank's classes."""

    def __init__(
        self, tokens: Tokens, weight: Tensor, bias: Tensor | None, settings: Settings
    ) -> None:
        self._tokens, self._settings = tokens, settings
        self._weight, self._columns, self._bias = weight, weight.t(), bias
        self._scale = self._number(settings.scale * LOG2_E)
        self._gain = (
            self._number(settings.logit_scale / settings.softcap) if settings.softcap else None
        )
        self._weight_sum: Tensor | int = settings.classes
        self._buffer: Tensor | None = None

    def allocate(self, rows: int) -> None:
        weight = self._weight
        width = round_up(weight.shape[0] + 1, LINE_BYTES // weight.itemsize)
        self._hold(weight.new_empty(rows, width))

    def shorten(self, rows: int) -> None:
        if self._buffer is not None and rows < self._buffer.shape[0]:
            self._hold(self._buffer[:rows])

    @abstractmethod
    def run(self, rows: Rows, is_first: bool, needs: Sequence[bool]) -> Tensor:
        """Fills in the chunk's results and the matrix, and returns its rows of x.

        If the weight `needs` a gradient they are multiplied by their factors. That product, and the
        bias's, may read the matrix's rows that do not count, so those are finite.
        """

    def _hold(self, buffer: Tensor) -> None:
        self._buffer, self.matrix = buffer, buffer[:, : self._weight.shape[0]]
        self.transposed = self.matrix.t()

    def _number(self, value: float) -> Tensor:
        return self._weight.new_full((1,), value, dtype=wide_dtype(self._weight.dtype))

    def _derive(self, rows: Rows, rivals: Rivals) -> Pull | None:
        """Fills in the results by PyTorch's ops."""
        tokens, settings = self._tokens, self._settings
        weight, of_loss, of_entropy = (
            None if x is None else rows.taken(x)
            for x in (tokens.weight, tokens.of_loss, tokens.of_entropy)
        )
        softmax = Softmax(rivals, settings, settings.moments or of_entropy is not None)
        rows.put(tokens.loss, softmax.loss(weight, self._weight_sum))
        if settings.moments:
            moments = softmax.entropy, softmax.mean_logit(), softmax.is_top()
            for results, values in zip(tokens.moments, moments, strict=True):
                rows.put(results, values)
        if of_loss is None:
            return None
        return softmax.pull(of_loss, of_entropy, weight, self._weight_sum)


class FusedHead(Head):
    """The GEMM stores the terms, relative to the target's logit. Without a buffer it only adds."""

    def __init__(
        self, tokens: Tokens, weight: Tensor, bias: Tensor | None, settings: Settings
    ) -> None:
        super().__init__(tokens, weight, bias, settings)
        classes = weight.shape[0]
        if settings.softcap and bias is None:
            bias = weight.new_zeros(classes)
        numbers = torch.arange(classes, dtype=torch.int32, device=weight.device)
        self._inputs = numbers, bias, self._gain

    def run(self, rows: Rows, is_first: bool, needs: Sequence[bool]) -> Tensor:
        tokens, settings = self._tokens, self._settings
        # Later chunks find finite terms in every row.
        cleared = self._buffer if is_first and any(needs[1:]) else None
        operands = tokens.x, self._weight, self._bias, rows.order, rows.target
        start = partial(started, settings=settings) if settings.group else START_TERMS
        x, own, shift = start(*operands, self._scale, self._gain, cleared)
        best, *sums = self._terms(x, rows, shift, rows.limit)
        # The second product has a limit of 0, unless a rival is far above its target.
        shift, offset, limit = RAISE_SHIFTS(best, shift, self._scale, rows.limit)
        _, *again = self._terms(x, rows, shift, limit)
        scaled = x if needs[1] else None
        if settings.group:
            sums = [new.where(offset > 0, old) for new, old in zip(again, sums, strict=True)]
            self._across_ranks(rows, Rivals(own, best, offset, *sums), scaled)
            return x
        moment = raised_moment = entropy = None
        if settings.moments:
            moment, raised_moment, (entropy, mean_logit, is_top) = sums[1], again[1], tokens.moments
            rows.put(mean_logit, sums[2] * (settings.scale / settings.classes))
            rows.put(is_top, own > best)
        ROW_LOSSES(
            *(rows.order, rows.target, own, offset, sums[0], again[0], moment, raised_moment),
            *(tokens.weight, tokens.of_loss, tokens.loss, entropy, tokens.factor),
            *(self._buffer, scaled),
            scale=settings.scale,
            z_loss=settings.z_loss,
            is_capped=self._gain is not None,
        )
        return x

    def _across_ranks(self, rows: Rows, rivals: Rivals, scaled: Tensor | None) -> None:
        if (pull := self._derive(rows, rivals)) is None:
            return
        assert self._buffer is not None
        assert self._tokens.factor is not None
        capped = None if self._gain is None else rivals.own
        factor = complete_terms(self._buffer, rows.target, pull, capped).where(rows.counts, 0)
        rows.put(self._tokens.factor, factor)
        if scaled is not None:
            SCALE_ROWS(scaled, factor)

    def _terms(self, x: Tensor, rows: Rows, shift: Tensor, limit: Tensor) -> tuple[Tensor, ...]:
        op = SOFTMAX_MOMENTS if self._settings.moments else SOFTMAX_TERMS
        inputs = shift, self._scale, rows.target, *self._inputs
        sums: tuple[Tensor, ...] = op(x, self._columns, *inputs, limit, self._buffer)
        return sums


class PlainHead(Head):
    """A plain GEMM stores the logits. One pass reads them, and another replaces them."""

    def __init__(
        self,
        tokens: Tokens,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
        class_weight: Tensor | None,
    ) -> None:
        super().__init__(tokens, weight, bias, settings)
        own_weights = None
        if class_weight is not None and settings.label_smoothing:
            self._weight_sum = class_weight.sum()
            own_weights = class_weight.narrow(0, settings.first_class, weight.shape[0])
        self._inputs = self._scale, self._gain, own_weights

    def run(self, rows: Rows, is_first: bool, needs: Sequence[bool]) -> Tensor:
        x = rows.taken(self._tokens.x)
        LIMITED_GEMM(self._buffer, x, self._columns, self._bias, rows.gemm_limit, axis="m")
        shared = self.matrix, rows.target, *self._inputs, rows.limit
        best, mass, moment, total, own = SOFTMAX_STATISTICS(*shared)
        offset = (best - self._settings.summed(own)).mul_(self._settings.scale)
        pull = self._derive(rows, Rivals(own, best, offset, mass, moment, total))
        if pull is not None:
            assert self._tokens.factor is not None
            SOFTMAX_GRADIENT(*shared, best, *pull)
            factor = rows.counts.to(self._scale.dtype)
            SCALE_ROWS(self.matrix, factor)
            rows.put(self._tokens.factor, factor)
        return x


def can_fuse(weight: Tensor) -> bool:
    """fp16 lacks the range for terms. Only a kernel with a limit can skip the second product."""
    if weight.dtype != torch.bfloat16:
        return False
    return not weight.is_cuda or _has_kernel(weight.get_device(), len(packs.kernels()))


@cache
def _has_kernel(index: int, _loaded_kernels: int) -> bool:
    gpu = devices.describe(index)
    return any(x.op == "softmax_gemm" and runs_on(x.arch, gpu) for x in packs.kernels())
