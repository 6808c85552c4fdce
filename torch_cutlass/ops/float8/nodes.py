"""The autograd nodes of FP8 layers: projections of one input, and a whole MLP.

Each operand is quantized once, in both forms, and the transposed one is saved. An MLP also saves
its first product, `pre`. Its hidden values and their gradient exist only in FP8.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, bfloat16, is_grad_enabled

from ...compat import any_requires_grad, caller, is_transformed, unsafe_view
from ..dense.derivatives import is_column_major
from ..dispatch.autograd import Context, Gradients, single_level_apply
from ..dispatch.shortcut import shortcut
from ..quantized.scaled_gemm import SCALED_GEMM
from .norms import quantized_tokens, saved_tokens
from .operands import STRAIGHT, TRANSPOSED, WIDE, Forms, of_hidden, of_pre_gradient, of_tokens
from .weights import quantized_weights, saved_weights

_scaled_gemm, _unsafe_view = caller(SCALED_GEMM), caller(unsafe_view)  # type: ignore[arg-type]
_ABSENT = None, None


class Precision(NamedTuple):
    recipe: str
    # Only for the forward products.
    fast_accum: bool = False


def multiply(
    a: Any,
    b: Any,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accum: bool = False,
    c: Tensor | None = None,
) -> Any:
    """`a @ b.T + bias + c`, of two `Operand`s. `c` may have leading axes, and sets the dtype."""
    tensors: tuple[Any, ...] = a[0], b[0].mT, a[1], b[1].mT, bias
    if c is not None:
        tensors, dtype = (*tensors, None, _rows(c)), c.dtype
    if dtype is bfloat16 and not fast_accum:  # Keywords cost host time.
        return _scaled_gemm(*tensors)
    return _scaled_gemm(*tensors, out_dtype=dtype, fast_accum=fast_accum)


def refuse_second_derivatives() -> NoReturn:
    raise RuntimeError(
        "FP8 layers have no second derivatives, so their backward pass cannot run with "
        "create_graph=True; keep the layer in high precision"
    )


def _rows(x: Tensor) -> Tensor:
    rank = x.dim()
    return x if rank == 2 else x.flatten(0, -2) if rank > 2 else x[None]


def _like(rows: Any, x: Tensor) -> Any:
    """Fresh `rows`, with the leading axes of `x`. A view would lose its hooks if written to."""
    return rows if x.dim() == 2 else _unsafe_view(rows, (*x.shape[:-1], rows.shape[1]))


class _Stack:
    """What the backward pass needs to know of a product's input and its weights."""

    def __init__(self, x: Tensor, weights: Sequence[Tensor], recipe: str) -> None:
        self.recipe, self.k = recipe, weights[0].shape[1]
        self.x_dtype, self.weight_dtype = x.dtype, weights[0].dtype
        self.sizes = [weight.shape[0] for weight in weights]
        self.trained = [weight.requires_grad for weight in weights]
        self.is_column_major = is_column_major(weights[0].stride())

    def gradients(self, grads: Forms, saved: Sequence[Any], like: Tensor) -> list[Tensor | None]:
        """The input's and the weights', from what `_first_product` saved."""
        grad_x = grads.straight and _like(
            self.of_input(grads.straight, saved[2:4], self.x_dtype), like
        )
        if grads.transposed is None:
            return [grad_x, *[None] * len(self.sizes)]
        tokens_t = saved_tokens(saved[:2], self.recipe, self.x_dtype)
        return [grad_x, *self.of_weights(grads.transposed, tokens_t)]

    def of_input(self, grads: Any, saved: Any, dtype: torch.dtype) -> Any:
        return multiply(grads, saved_weights(saved, self.recipe, self.k, grads[0]), dtype)

    def of_weights(self, grads_t: Any, tokens_t: Any) -> Sequence[Tensor | None]:
        if False in self.trained:
            parts = zip(self.trained, *(x.split(self.sizes) for x in grads_t), strict=True)
            return [self._product(own, tokens_t) if trains else None for trains, *own in parts]
        whole = self._product(grads_t, tokens_t)
        return whole.split_with_sizes(self.sizes) if len(self.sizes) > 1 else (whole,)

    def _product(self, grads_t: Any, tokens_t: Any) -> Any:
        if self.is_column_major:  # Autograd keeps that layout with no copy.
            return multiply(tokens_t, grads_t, self.weight_dtype).mT
        return multiply(grads_t, tokens_t, self.weight_dtype)


def _first_product(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    addend: Tensor | None,
    precision: Precision,
    dtype: torch.dtype,
    saves: bool,
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """As rows, with the operands of the weights' gradient and of the input's."""
    recipe, fast_accum = precision
    wanted = _wanted(True, saves and any_requires_grad(*weights))
    tokens = quantized_tokens(x, recipe, wanted) or of_tokens(_rows(x), recipe, wanted)
    whole = quantized_weights(weights, recipe, _wanted(True, saves and x.requires_grad))
    out = multiply(tokens.straight, whole.straight, dtype, bias, fast_accum, addend)
    return out, (*(tokens.transposed or _ABSENT), *(whole.transposed or _ABSENT))


def _wanted(straight: bool, transposed: bool, wide: bool = False) -> int:
    return STRAIGHT * straight + TRANSPOSED * transposed + WIDE * wide


def _of_gradient(rows: Tensor, recipe: str, needs_x: bool, needs_weights: bool) -> Forms:
    wanted = _wanted(needs_x, needs_weights)
    return of_tokens(rows, recipe, wanted) if wanted else Forms(None, None)


def _summed(rows: Any, dtype: torch.dtype | None) -> Tensor | None:
    """A bias's gradient, if it has that dtype."""
    return None if dtype is None else rows.sum(0, dtype=dtype)


def _if_trained(x: Tensor | None) -> torch.dtype | None:
    return x.dtype if x is not None and x.requires_grad else None


class Float8Projected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, settings: tuple[Any, ...], *tensors: Any) -> Tensor:
        (precision, dtype), (x, bias, addend, *weights) = settings, tensors
        with shortcut(*tensors):
            rows, saved = _first_product(x, weights, bias, addend, precision, dtype, saves=True)
            out: Tensor = _like(rows, x)
        ctx.save_for_backward(*saved)
        ctx.settings = precision.recipe, _Stack(x, weights, precision.recipe), _if_trained(bias)
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        if is_grad_enabled():
            refuse_second_derivatives()
        saved, (recipe, stack, bias_dtype) = ctx.saved_tensors, ctx.settings
        with shortcut(grad, *saved):
            rows = _rows(grad)
            grads = _of_gradient(rows, recipe, saved[2] is not None, saved[0] is not None)
            grad_x, *of_weights = stack.gradients(grads, saved, grad)
        grad_addend = grad if ctx.needs_input_grad[3] else None
        return None, grad_x, _summed(rows, bias_dtype), grad_addend, *of_weights


class Mlp(NamedTuple):
    """`addend` joins the first product, and `residual` the second.

    With `shows_hidden`, the hidden values are a result too.
    """

    precision: Precision
    dtype: torch.dtype
    activation: str
    halves: str | None
    shows_hidden: bool

    def run(
        self,
        x: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
        down_bias: Tensor | None,
        residual: Tensor | None,
        down: Tensor,
        *weights: Tensor,
        saves: bool = False,
    ) -> tuple[tuple[Tensor, Any], tuple[Tensor | None, ...]]:
        """The results, and what is to be saved."""
        precision, dtype, activation, halves, shows_hidden = self
        recipe, fast_accum = precision
        reaches_pre = saves and any_requires_grad(x, bias, addend, *weights)
        with shortcut(x, bias, addend, down_bias, residual, down, *weights):
            pre, saved = _first_product(x, weights, bias, addend, precision, dtype, saves)
            hidden = of_hidden(pre, activation, halves, recipe, _wanted(True, False, shows_hidden))
            last = quantized_weights((down,), recipe, _wanted(True, reaches_pre))
            out = multiply(hidden.straight, last.straight, dtype, down_bias, fast_accum, residual)
            out = _like(out, x)
            shown = None if hidden.wide is None else _like(hidden.wide, x)
        return (out, shown), (*saved, *(last.transposed or _ABSENT), pre)


class Float8Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, mlp: Mlp, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        (out, hidden), saved = mlp.run(*tensors, saves=True)
        x, bias, _, down_bias, _, down, *weights = tensors
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if hidden is not None and saved[4] is None:
            ctx.mark_non_differentiable(hidden)
        biases = _if_trained(bias), _if_trained(down_bias)
        stacks = (_Stack(x, each, mlp.precision.recipe) for each in (weights, (down,)))
        ctx.settings = mlp, *stacks, *biases
        return out, hidden

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, of_shown: Tensor | None) -> Gradients:
        if is_grad_enabled():
            refuse_second_derivatives()
        saved, (mlp, first, last, bias_dtype, down_bias_dtype) = ctx.saved_tensors, ctx.settings
        _, _, _, needs_addend, _, needs_residual, needs_down, *_ = ctx.needs_input_grad
        needs_weights, needs_x, reaches_pre = (saved[i] is not None for i in (0, 2, 4))
        recipe, pre, like = mlp.precision.recipe, saved[6], of_shown if grad is None else grad
        form, needs_down = (mlp.activation, mlp.halves, recipe), needs_down and grad is not None
        of_first: Sequence[Tensor | None] = [None] * (3 + len(first.sizes))
        grad_down = grad_down_bias = hidden_t = None
        with shortcut(grad, of_shown, *saved):
            flow: Any = None if of_shown is None else _rows(of_shown)
            if grad is not None:
                grad_down_bias = _summed(rows := _rows(grad), down_bias_dtype)
                grads = _of_gradient(rows, recipe, reaches_pre, needs_down)
                if reaches_pre:
                    product = last.of_input(grads.straight, saved[4:6], pre.dtype)
                    flow = product if flow is None else product.add_(flow)
            if reaches_pre and like is not None:
                wanted = _wanted(needs_x, needs_weights, needs_addend or bias_dtype is not None)
                of_pre, hidden_t = of_pre_gradient(flow, pre, *form, wanted, needs_down)
                grad_x, *of_weights = first.gradients(of_pre, saved, like)
                grad_addend = _like(of_pre.wide, like) if needs_addend else None
                of_first = grad_x, _summed(of_pre.wide, bias_dtype), grad_addend, *of_weights
            if needs_down:
                hidden_t = hidden_t or of_hidden(pre, *form, TRANSPOSED).transposed
                (grad_down,) = last.of_weights(grads.transposed, hidden_t)
        of_last = grad_down_bias, grad if needs_residual else None, grad_down
        return None, *of_first[:3], *of_last, *of_first[3:]


_record_projected, _record_mlp = map(single_level_apply, (Float8Projected, Float8Mlp))


def projected(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    precision: Precision,
    dtype: torch.dtype,
    addend: Tensor | None = None,
) -> Any:
    """`x @ weight.T + bias + addend`, for (N, K) weights of one dtype, one below another."""
    tensors = x, bias, addend, *weights
    if is_grad_enabled() and is_transformed():  # It raises, where a derivative might be lost.
        return Float8Projected.apply((precision, dtype), *tensors)  # type: ignore[no-untyped-call]
    if is_grad_enabled() and any_requires_grad(*tensors):
        return _record_projected((precision, dtype), *tensors)
    with shortcut(*tensors):
        return _like(_first_product(x, weights, bias, addend, precision, dtype, saves=False)[0], x)


def feed_forward(mlp: Mlp, *tensors: Any) -> Any:
    """It takes the tensors of `Mlp.run`, and gives its two results."""
    if is_grad_enabled() and is_transformed():
        return Float8Mlp.apply(mlp, *tensors)  # type: ignore[no-untyped-call]
    if is_grad_enabled() and any_requires_grad(*tensors):
        return _record_mlp(mlp, *tensors)
    return mlp.run(*tensors)[0]
