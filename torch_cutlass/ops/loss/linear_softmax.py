"""`_linear_softmax`: each row's loss, and with it the gradients, a chunk of rows at a time.

The rows that count are moved to the front. Their number stays on the device, as the limit of every
product, so ignored rows cost next to nothing, and a CUDA graph replays with other targets.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...planner.gpus import MIB
from ...planner.matrices import ceil_div, round_up
from ..dispatch.arithmetic import wide_dtype
from ..dispatch.autocast import cast_under_autocast
from ..dispatch.autograd import detach_arguments
from ..dispatch.flops import count_as_matmul
from ..dispatch.library import declare, kernel
from ..dispatch.storage import check_storage
from .heads import FusedHead, Head, PlainHead, Tokens, can_fuse
from .order import Rows
from .products import LIMITED_GEMM
from .row_passes import SCALE_ROWS
from .softmax import Settings

# `of_loss` and `of_entropy` are the gradients of each row's results. `needs` is for x, the weight
# and the bias. If `skips_unpulled`, a row whose gradients are 0 counts as ignored.
LINEAR_SOFTMAX = declare(
    "_linear_softmax(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
    "Tensor? of_loss, Tensor? of_entropy, bool[] needs, bool has_wide_gradient, "
    "bool skips_unpulled, int? ignore_index, float label_smoothing, float? softcap, "
    "float logit_scale, float z_loss, bool moments, str? group, SymInt first_class, SymInt classes)"
    f" -> ({', '.join(['Tensor'] * 8)})",
    copies_other_layouts=True,
)

ROW_STEP = 256
# Shorter chunks would spend too long on adding to the weight's gradient.
LEAST_ROWS = 2048
# Multiply-adds of a product. The host would fall behind shorter ones.
LEAST_WORK = 1 << 39
SMALL_BUFFER, USUAL_BUFFER, LARGEST_BUFFER = 512 * MIB, 1024 * MIB, 2048 * MIB
# A bf16 gradient is rounded once for each chunk. With more, it is added up in FP32.
MOST_ROUNDINGS = 4
# fp16 gradients of the logits are scaled so that the largest is about this, and those of x less.
FP16_PEAK, FP16_X_PEAK = 1024, 16
# The bias's gradient is a product with as many equal columns as TMA needs.
BIAS_COLUMNS = 8


class Results(NamedTuple):
    """What was not asked for is empty. The gradient of x is `grad_x * factor[:, None]`."""

    loss: Tensor
    entropy: Tensor
    mean_logit: Tensor
    is_top: Tensor
    grad_x: Tensor
    factor: Tensor
    grad_weight: Tensor
    grad_bias: Tensor


class _Call(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    class_weight: Tensor | None
    of_loss: Tensor | None
    of_entropy: Tensor | None
    needs: Sequence[bool]
    has_wide_gradient: bool
    skips_unpulled: bool
    settings: Settings

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "_Call":
        count = len(cls._fields) - 1
        return cls._make((*arguments[:count], Settings(*arguments[count:])))

    @property
    def pulls(self) -> list[Tensor]:
        return [x for x in (self.of_loss, self.of_entropy) if x is not None]

    @property
    def wide(self) -> torch.dtype:
        return wide_dtype(self.x.dtype)

    @property
    def gradient_dtype(self) -> torch.dtype:
        return self.wide if self.has_wide_gradient else self.x.dtype


def chunk_rows(x: Tensor, classes: int, needs_weight: bool, is_wide: bool) -> int:
    """As few as are fast, but enough to add up a narrow gradient in its own dtype, if they fit."""
    tokens, features = x.shape

    def fitting(size: int) -> int:
        return max(ROW_STEP, size // (classes * x.itemsize) // ROW_STEP * ROW_STEP)

    rows = max(LEAST_ROWS, features * needs_weight, fitting(SMALL_BUFFER))
    rows = max(rows, min(LEAST_WORK // max(1, classes * features), fitting(USUAL_BUFFER)))
    if needs_weight:
        rows = max(rows, ceil_div(tokens, MOST_ROUNDINGS))
    largest = min(max(2 * LEAST_ROWS, fitting(USUAL_BUFFER)), fitting(LARGEST_BUFFER))
    if needs_weight and not is_wide and tokens > MOST_ROUNDINGS * largest:
        largest = fitting(USUAL_BUFFER)  # The FP32 sums take the rest of the room.
    count = max(1, ceil_div(tokens, min(rows, largest)))
    return round_up(max(1, ceil_div(tokens, count)), ROW_STEP)


class _Gradients:
    """Takes each chunk's gradient back through the product."""

    def __init__(self, call: _Call, rows: Rows, chunks: int) -> None:
        self._call = call
        (tokens, features), (needs_x, needs_weight, needs_bias) = call.x.shape, call.needs
        self.factor = call.x.new_zeros(tokens + 1, dtype=call.wide)
        self._x = call.x.new_zeros(tokens + 1, features) if needs_x else None
        self._words = None if self._x is None else _as_words(self._x)
        dtype = call.wide if chunks > MOST_ROUNDINGS else call.gradient_dtype
        self._weight = call.x.new_empty(call.weight.shape, dtype=dtype) if needs_weight else None
        shape = call.weight.shape[0], BIAS_COLUMNS
        self._bias = call.x.new_empty(shape, dtype=call.wide) if needs_bias else None

        scale = call.settings.logit_scale
        self.pulls = [x if scale == 1 else x * scale for x in call.pulls]
        # In fp16, the pulls count in this unit.
        self._unit: Tensor | None = None
        self._alpha = 1.0
        if call.x.dtype == torch.float16:
            largest = torch.cat([rows.taken(x) for x in self.pulls]).abs_().amax()
            if call.class_weight is not None:
                largest *= call.class_weight.abs().amax()
            self._unit, self._alpha = (largest / FP16_PEAK).clamp_(1e-30), FP16_X_PEAK / FP16_PEAK
            self.pulls = [x / self._unit for x in self.pulls]

    def add(self, head: Head, rows: Rows, x: Tensor, is_first: bool) -> None:
        """It overwrites `x`, which the head returned."""
        call = self._call
        limit = depth = rows.gemm_limit
        if is_first and limit is not None and any(call.needs[1:]):
            depth = limit.clamp(min=1)  # Even with no rows, the sums must be written.
        keywords = {"axis": "k", "beta": float(not is_first)}
        if self._weight is not None:
            LIMITED_GEMM(self._weight, head.transposed, x, None, depth, **keywords)
        if self._bias is not None:
            columns = self.factor[rows.order].to(x.dtype)[:, None].repeat(1, BIAS_COLUMNS)
            LIMITED_GEMM(self._bias, head.transposed, columns, None, depth, **keywords)
        if self._words is not None:
            LIMITED_GEMM(x, head.matrix, call.weight, None, limit, axis="m", alpha=self._alpha)
            rows.put(self._words, _as_words(x))

    def results(self) -> Iterator[tuple[str, Tensor]]:
        unit = self._unit
        if self._x is not None:
            factor = self.factor[:-1]
            yield "grad_x", self._x[:-1]
            yield "factor", factor if unit is None else factor * (unit / self._alpha)
        if self._weight is not None:
            if unit is not None:
                SCALE_ROWS(self._weight, unit.expand(len(self._weight)))
            yield "grad_weight", self._weight.to(self._call.gradient_dtype)
        if self._bias is not None:
            yield "grad_bias", self._bias[:, 0] * (1 if unit is None else unit)


def _as_words(x: Tensor) -> Tensor:
    """PyTorch moves indexed rows an element at a time."""
    return x.view(torch.int64) if x.numel() and x.shape[1] % 4 == 0 else x


def _tokens_of(call: _Call, gradients: _Gradients | None) -> Tokens:
    x, weights = call.x, call.class_weight
    if weights is not None:
        weights = weights[call.target.long().clamp(0, len(weights) - 1)]
    pulls = gradients.pulls if gradients else []
    of_loss, of_entropy, *_ = *pulls, None, None
    dtypes = call.wide, *(call.wide, call.wide, torch.bool) * call.settings.moments
    loss, *moments = (x.new_zeros(x.shape[0] + 1, dtype=dtype) for dtype in dtypes)
    factor = gradients.factor if gradients else None
    return Tokens(x, weights, of_loss, of_entropy, loss, moments, factor)


def _head_of(call: _Call, tokens: Tokens, length: int) -> Head:
    operands = tokens, call.weight, call.bias, call.settings
    is_fused = can_fuse(call.weight) and not call.settings.label_smoothing
    is_fused &= call.of_entropy is None
    head = FusedHead(*operands) if is_fused else PlainHead(*operands, call.class_weight)
    if any(call.needs) or not is_fused:
        head.allocate(min(length, call.x.shape[0]))
    return head


def sweep(*arguments: Any) -> Results:
    call = _Call.of(arguments)
    x, settings = call.x, call.settings
    check_storage("linear_cross_entropy", **call._asdict())
    if not (count := x.shape[0]):
        return Results._make(each.zero_() for each in _allocated(call))
    is_wanted = reduce(or_, (each != 0 for each in call.pulls)) if call.skips_unpulled else None
    rows = Rows.of(call.target, is_wanted, settings, call.weight.shape[0])
    length = chunk_rows(x, settings.largest_share, call.needs[1], call.gradient_dtype == call.wide)
    gradients = _Gradients(call, rows, ceil_div(count, length)) if any(call.needs) else None
    tokens = _tokens_of(call, gradients)
    head = _head_of(call, tokens, length)
    for start in range(0, count, length):
        chunk = rows.chunk(start, length)
        head.shorten(count - start)
        taken = head.run(chunk, start == 0, call.needs)
        if gradients:
            gradients.add(head, chunk, taken, start == 0)
    del head  # Its buffer is not to lie beside the rounded gradient.

    of_rows = (each[:-1] for each in (tokens.loss, *tokens.moments))
    found = dict(zip(Results._fields, of_rows, strict=False))
    found.update(gradients.results() if gradients else ())
    return Results._make(
        found[name] if name in found else x.new_empty(0) for name in Results._fields
    )


def _allocated(call: _Call) -> Results:
    x, tokens, (needs_x, needs_weight, needs_bias) = call.x, call.x.shape[:1], call.needs

    def result(is_wanted: bool, shape: Sequence[int], dtype: torch.dtype = call.wide) -> Tensor:
        return x.new_empty(shape, dtype=dtype) if is_wanted else x.new_empty(0)

    moments = call.settings.moments
    return Results(
        result(True, tokens),
        result(moments, tokens),
        result(moments, tokens),
        result(moments, tokens, torch.bool),
        result(needs_x, x.shape, x.dtype),
        result(needs_x, tokens),
        result(needs_weight, call.weight.shape, call.gradient_dtype),
        result(needs_bias, call.weight.shape[:1]),
    )


def _products(given: Mapping[str, Any]) -> int:
    count: int = given["x"].numel() * given["weight"].shape[0] * (1 + sum(given["needs"][:2]))
    return count


kernel(LINEAR_SOFTMAX, "CompositeExplicitAutograd")(lambda *given: tuple(sweep(*given)))
kernel(LINEAR_SOFTMAX, "Meta")(lambda *given: tuple(_allocated(_Call.of(given))))
detach_arguments(LINEAR_SOFTMAX)
cast_under_autocast(LINEAR_SOFTMAX, lambda arguments, *_: list(arguments))
count_as_matmul(LINEAR_SOFTMAX, _products)
