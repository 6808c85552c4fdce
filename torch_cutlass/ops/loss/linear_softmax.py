"""`_linear_softmax`: each row's loss, and with it the gradients, a chunk of rows at a time.

The rows that count are moved to the front. Their number stays on the device, as the limit of every
product, so ignored rows cost next to nothing, and a CUDA graph replays with other targets.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import assert_on_device
from ...planner.gpus import MIB
from ...planner.matrices import ceil_div, round_up
from ..dispatch.arithmetic import wide_dtype
from ..dispatch.autocast import cast_under_autocast
from ..dispatch.autograd import detach_arguments
from ..dispatch.flops import count_as_matmul
from ..dispatch.library import declare, kernel
from ..dispatch.shortcut import shortened
from ..dispatch.storage import check_storage
from ..grouped.rows import TAKE_ROWS
from .heads import Chunk, FusedHead, Head, PlainHead, can_fuse
from .products import LIMITED_GEMM
from .row_passes import SCALE_ROWS
from .softmax import Pull, Rivals, Settings, Softmax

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
SMALL_BUFFER, USUAL_BUFFER, LARGEST_BUFFER = 512 * MIB, 1024 * MIB, 2048 * MIB
# A bf16 gradient is rounded once for each chunk. With more, it is added up in FP32.
MOST_ROUNDINGS = 4
# fp16 gradients of the logits are scaled so that the largest is about this, and those of x less.
FP16_PEAK, FP16_X_PEAK = 1024, 16
# The bias's gradient is a product with as many equal columns as TMA needs.
BIAS_COLUMNS = 8

_take_rows = shortened(TAKE_ROWS)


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
    if needs_weight:
        rows = max(rows, ceil_div(tokens, MOST_ROUNDINGS))
    largest = min(max(2 * LEAST_ROWS, fitting(USUAL_BUFFER)), fitting(LARGEST_BUFFER))
    if needs_weight and not is_wide and tokens > MOST_ROUNDINGS * largest:
        largest = fitting(USUAL_BUFFER)  # The FP32 sums take the rest of the room.
    count = max(1, ceil_div(tokens, min(rows, largest)))
    return round_up(max(1, ceil_div(tokens, count)), ROW_STEP)


class _Rows:
    """The call's rows, with those that count moved to the front."""

    def __init__(self, call: _Call) -> None:
        target, settings, tokens = call.target.long(), call.settings, len(call.target)
        counts = torch.ones_like(target, dtype=torch.bool)
        if settings.ignore_index is not None:
            counts = target != settings.ignore_index
        held = target.clamp(0, settings.classes - 1)
        _check_range(target, counts & (held != target))
        if call.skips_unpulled:
            pulls = [x != 0 for x in (call.of_loss, call.of_entropy) if x is not None]
            counts &= pulls[0] | pulls[-1]
        ends = counts.cumsum(0)
        self._count, self._places = ends[-1:], (ends - 1).where(counts, tokens)
        # The call's row at each place, or -1.
        numbers = torch.arange(tokens, device=target.device)
        self.order = target.new_full((tokens + 1,), -1).scatter_(0, self._places, numbers)[:-1]
        self.counts, self.target = self.order >= 0, held[self.order]

    def moved(self, x: Tensor) -> Tensor:
        return x[self.order].where(self.counts, 0)

    def restored(self, parts: Sequence[Tensor]) -> Tensor:
        """In the call's order, with zeros for the rows that do not count."""
        return torch.cat([*parts, parts[0].new_zeros(1)])[self._places]

    def chunks(self, call: _Call, rows: int) -> Iterator[tuple[slice, Chunk]]:
        own = self.target - call.settings.first_class
        target = own.where(self.counts & (own >= 0) & (own < len(call.weight)), -1).int()
        starts = torch.arange(0, len(target), rows, device=target.device)
        # Four to a chunk, so that each is aligned alike, and the launcher sees one kind of call.
        limits = (self._count - starts).clamp_(min=0).int()[:, None].repeat(1, 4)
        for index, limit in enumerate(limits[:, :1]):
            part = slice(index * rows, (index + 1) * rows)
            x = _take_rows(call.x, self.order[part])
            yield part, Chunk(x, target[part], self.counts[part], limit)


def _check_range(target: Tensor, is_outside: Tensor) -> None:
    if not target.is_cpu:
        assert_on_device(~is_outside.any(), "cutlass: a target is out of bounds")
    elif is_outside.any():
        raise IndexError(f"Target {int(target[is_outside][0])} is out of bounds.")


class _Gradients:
    """Takes each chunk's gradient back through the product."""

    def __init__(self, call: _Call, rows: _Rows, chunks: int) -> None:
        self._call, self._rows, self._is_first = call, rows, True
        (tokens, features), (needs_x, needs_weight, needs_bias) = call.x.shape, call.needs
        self._factors: list[Tensor] = []
        # Its last row takes those that do not count.
        self._x = call.x.new_zeros(tokens + 1, features) if needs_x else None
        self._targets = rows.order.remainder(tokens + 1)
        dtype = call.wide if chunks > MOST_ROUNDINGS else call.gradient_dtype
        self._weight = call.x.new_empty(call.weight.shape, dtype=dtype) if needs_weight else None
        shape = len(call.weight), BIAS_COLUMNS
        self._bias = call.x.new_empty(shape, dtype=call.wide) if needs_bias else None

        assert call.of_loss is not None
        pulls = [x for x in (call.of_loss, call.of_entropy) if x is not None]
        self.pulls = [rows.moved(x) * call.settings.logit_scale for x in pulls]
        self._unit, self._alpha = call.x.new_ones((), dtype=call.wide), 1.0
        if call.x.dtype == torch.float16:
            largest = torch.cat(self.pulls).abs_().amax()
            if call.class_weight is not None:
                largest *= call.class_weight.abs().amax()
            self._unit, self._alpha = (largest / FP16_PEAK).clamp_(1e-30), FP16_X_PEAK / FP16_PEAK
            self.pulls = [x / self._unit for x in self.pulls]

    def add(self, head: Head, chunk: Chunk, part: slice, rivals: Rivals, pull: Pull) -> None:
        matrix, factor = head.gradient(chunk, rivals, pull)
        call, limit = self._call, chunk.gemm_limit
        self._factors.append(chunk.counts.to(call.wide) if factor is None else factor)
        if self._x is not None:
            rows = torch.empty_like(chunk.x)
            LIMITED_GEMM(rows, matrix, call.weight, None, limit, axis="m", alpha=self._alpha)
            _as_words(self._x).index_copy_(0, self._targets[part], _as_words(rows))
        if self._is_first and limit is not None:
            limit = limit.clamp(min=1)  # Even with no rows, the sums must be written.
        keywords = {"axis": "k", "beta": float(not self._is_first)}
        if self._weight is not None:
            if factor is not None:
                SCALE_ROWS(chunk.x, factor)
            LIMITED_GEMM(self._weight, matrix.t(), chunk.x, None, limit, **keywords)
        if self._bias is not None:
            columns = self._factors[-1].to(matrix.dtype)[:, None].repeat(1, BIAS_COLUMNS)
            LIMITED_GEMM(self._bias, matrix.t(), columns, None, limit, **keywords)
        self._is_first = False

    def results(self) -> Iterator[tuple[str, Tensor]]:
        call = self._call
        if self._x is not None:
            yield "grad_x", self._x[:-1]
            yield "factor", self._rows.restored(self._factors) * (self._unit / self._alpha)
        if self._weight is not None:
            if call.x.dtype == torch.float16:
                SCALE_ROWS(self._weight, self._unit.expand(len(self._weight)))
            yield "grad_weight", self._weight.to(call.gradient_dtype)
        if self._bias is not None:
            yield "grad_bias", self._bias[:, 0] * self._unit


def _as_words(x: Tensor) -> Tensor:
    """PyTorch moves indexed rows an element at a time."""
    return x.view(torch.int64) if x.numel() and x.shape[1] % 4 == 0 else x


def sweep(*arguments: Any) -> Results:
    call = _Call.of(arguments)
    x, weight, settings = call.x, call.weight, call.settings
    check_storage("linear_cross_entropy", **call._asdict())
    if not len(x):
        return Results._make(each.zero_() for each in _allocated(call))
    rows, (_, needs_weight, needs_bias) = _Rows(call), call.needs
    class_weight = call.class_weight
    weights = None if class_weight is None else class_weight[rows.target]
    weight_sum: Tensor | int = settings.classes
    if class_weight is not None and settings.label_smoothing:
        weight_sum = class_weight.sum()
        class_weight = class_weight.narrow(0, settings.first_class, len(weight))

    head: Head
    if can_fuse(weight) and not settings.label_smoothing and call.of_entropy is None:
        head = FusedHead(weight, call.bias, settings)
    else:
        head = PlainHead(
            weight, call.bias, settings, class_weight if settings.label_smoothing else None
        )
    length = chunk_rows(x, settings.largest_share, needs_weight, call.gradient_dtype == call.wide)
    gradients = _Gradients(call, rows, ceil_div(len(x), length)) if any(call.needs) else None
    if gradients or isinstance(head, PlainHead):
        head.allocate(min(length, len(x)))

    parts: list[list[Tensor]] = []
    for part, chunk in rows.chunks(call, length):
        if not parts and isinstance(head, FusedHead) and (needs_weight or needs_bias):
            head.clear(chunk)
        rivals, own_weights = head.rivals(chunk), None if weights is None else weights[part]
        softmax = Softmax(rivals, settings, settings.moments or call.of_entropy is not None)
        parts.append([softmax.loss(own_weights, weight_sum)])
        if settings.moments:
            parts[-1] += softmax.entropy, softmax.mean_logit(), softmax.is_top()
        if gradients:
            of_loss, of_entropy, *_ = *(each[part] for each in gradients.pulls), None
            pull = softmax.pull(of_loss, of_entropy, own_weights, weight_sum)
            gradients.add(head, chunk, part, rivals, pull)
    head.buffer = None

    found = dict(zip(Results._fields, map(rows.restored, zip(*parts, strict=True)), strict=False))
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
