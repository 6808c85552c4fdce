"""The problems, data and reference that the tests of the grouped ops share."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from tests.support.cases import ACTIVATIONS, LAYOUTS, assert_exact, integers
from tests.support.quantized_cases import (
    A_BLOCKS,
    B_BLOCKS,
    E4M3,
    laid_out,
    powers_of_two,
    scale_shape,
    small,
)
from tests.support.quantized_cases import times_scale as dequantized
from torch_cutlass import grouped_gemm

# The ragged axis, or "g" for plain batches.
FORMS = "mnkg"
EXTRAS = {
    "m": ["", "bias", "index", "bias index wide", "gate", "gate index", "gate wide"],
    "n": ["", "wide"],
    "k": ["", "bias", "bias wide"],
    "g": ["", "bias", "gate"],
}


def ends_of(sizes, device="cpu"):
    return torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=device)


def looped(a, b, offs, bias=None, index=None, b_up=None, activation=None):
    """`grouped_gemm` as it is documented, in PyTorch's own ops. `offs` may be a list."""
    if b_up is not None:
        gate = looped(a, b, offs, None, index, None, activation or "silu")
        return gate * looped(a, b_up, offs, None, index)
    if offs is not None and a.dim() == 3:
        return looped(b.mT, a.mT, offs, activation=activation).mT
    if index is not None:
        is_good = (index >= 0) & (index < len(a))
        a = torch.cat([a, a.new_zeros(1, a.shape[1])])[torch.where(is_good, index, len(a))]
    if offs is None:
        out = a @ b if bias is None else a @ b + bias[:, None]
    else:
        start, extent, parts = 0, len(b if b.dim() == 2 else a), []
        for group, end in enumerate(offs if isinstance(offs, list) else offs.tolist()):
            end = min(max(start, end), extent)
            part = a[:, start:end] @ b[start:end] if b.dim() == 2 else a[start:end] @ b[group]
            parts.append(part if bias is None else part + bias[group])
            start = end
        rest = a.new_zeros(extent - start, b.shape[-1])
        out = torch.stack(parts) if b.dim() == 2 else torch.cat([*parts, rest])
    return ACTIVATIONS[activation](out) if activation else out


@dataclass(frozen=True)
class Grouped:
    """A call on small integers, whose result and gradients are exact."""

    form: str = "m"
    sizes: tuple[int, ...] = (70, 0, 1, 140, 9)
    # How much of the ragged axis is in no group.
    spare: int = 12
    # The ragged one of these three does not count.
    m: int = 40
    n: int = 136
    k: int = 72
    # Any of "bias", "index", "gate" and "wide", which is an FP32 result.
    extras: str = ""
    activation: str | None = None
    layouts: tuple[str, str] = ("rows", "columns")
    dtype: torch.dtype = torch.bfloat16

    def __str__(self):
        words = self.form, "x".join(map(str, self.extents)), *self.extras.split(), self.activation
        return "-".join(filter(None, (*words, *self.layouts, str(self.dtype)[6:])))

    @property
    def extents(self):
        ragged = sum(self.sizes) + self.spare
        return [ragged if axis == self.form else getattr(self, axis) for axis in "mnk"]

    @property
    def keywords(self):
        out_dtype = torch.float32 if "wide" in self.extras else None
        return {"activation": self.activation, "out_dtype": out_dtype}

    def tensors(self, device, make=integers):
        """By name."""
        (m, n, k), groups = self.extents, len(self.sizes)
        a_layout, b_layout = self.layouts
        rows = m // 2 + 1 if "index" in self.extras else m

        def operand(*shape, layout, thinned=False):
            x = make(*shape, dtype=self.dtype, device=device)
            if thinned and make is integers:  # Else a gate's gradients outgrow bf16's integers.
                x *= torch.rand(shape, device=device) < 1 / 8
            return LAYOUTS[layout](x)

        is_gated = "gate" in self.extras
        b_shape = (groups, k, n) if self.form in "mg" else (k, n)
        tensors = {
            "a": operand(*(groups,) * (self.form in "ng"), rows, k, layout=a_layout),
            "b": operand(*b_shape, layout=b_layout, thinned=is_gated),
            "offs": None if self.form == "g" else ends_of(self.sizes, device),
        }
        if "bias" in self.extras:
            tensors["bias"] = operand(groups, n, layout=b_layout)
        if "index" in self.extras:
            tensors["index"] = torch.randint(rows, (m,), device=device)
        if is_gated:
            tensors["b_up"] = operand(*b_shape, layout=b_layout, thinned=True)
        return tensors

    def ours(self, **tensors):
        return grouped_gemm(**tensors, **self.keywords)

    def theirs(self, **tensors):
        return looped(**tensors, activation=self.activation)

    def assert_right(self, tensors, grad=None):
        """The result and every gradient, against the loop in FP64."""
        actual = with_gradients(self.ours, tensors, grad)
        assert actual[0].is_contiguous()
        assert actual[0].dtype == (self.keywords["out_dtype"] or self.dtype)
        for ours, exact in zip(
            actual, with_gradients(self.theirs, widened(tensors), grad), strict=True
        ):
            assert_exact(ours, exact.cpu())


def exact_case(form, extras, **fields):
    """Of the activations, only ReLU keeps integers whole."""
    activation = "relu" if "gate" in extras or "bias" in extras else None
    return Grouped(form, extras=extras, activation=activation, **fields)


def is_float(x):
    return x is not None and x.is_floating_point()


def widened(tensors):
    return {name: x.double() if is_float(x) else x for name, x in tensors.items()}


def of_floats(function, tensors):
    """`function` as one of the floating-point tensors alone, by position, and those tensors."""
    floats = {name: x for name, x in tensors.items() if is_float(x)}
    return lambda *xs: function(**tensors | dict(zip(floats, xs, strict=True))), [*floats.values()]


def with_gradients(function, tensors, grad=None):
    """The result, then the gradients. By default the result's own gradient is a fixed pattern."""
    call, floats = of_floats(function, tensors)
    leaves = [x.detach().requires_grad_() for x in floats]
    out = call(*leaves)
    if grad is None:
        places = torch.arange(out.numel(), device=out.device).view(out.shape)
        grad = places * places % 8191 % 3 - 1
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out), materialize_grads=True)]


@dataclass(frozen=True)
class ScaledGrouped:
    """A ragged M in FP8, whose sums are exact."""

    recipes: tuple[str, str] = ("block", "block")
    sizes: tuple[int, ...] = (70, 0, 1, 140, 9)
    spare: int = 12
    n: int = 272
    k: int = 400
    extras: str = ""
    dtypes: tuple[torch.dtype, torch.dtype] = (E4M3, E4M3)
    # Of a, b, scale_a and scale_b.
    layouts: tuple[str, ...] = ("rows", "columns", "rows", "rows")

    def __str__(self):
        sizes = f"{sum(self.sizes) + self.spare}x{self.n}x{self.k}"
        return "-".join([*self.recipes, sizes, *self.extras.split()])

    def tensors(self, device):
        m, groups = sum(self.sizes) + self.spare, len(self.sizes)
        rows = m // 2 + 1 if "index" in self.extras else m
        a_shape, b_shape = (rows, self.k), (self.k, self.n)
        made = {
            "a": small(*a_shape, dtype=self.dtypes[0], device=device),
            "b": small(groups, *b_shape, dtype=self.dtypes[1], device=device),
            "scale_a": powers_of_two(*scale_shape(a_shape, self._blocks[0]), device=device),
            "scale_b": powers_of_two(groups, *scale_shape(b_shape, self._blocks[1]), device=device),
        }
        tensors = {
            name: laid_out(made[name], x) for name, x in zip(made, self.layouts, strict=True)
        }
        tensors["offs"] = ends_of(self.sizes, device)
        if "bias" in self.extras:
            tensors["bias"] = integers(groups, self.n, device=device)
        if "index" in self.extras:  # Some are out of range.
            tensors["index"] = torch.randint(-2, rows + 2, (m,), device=device, dtype=torch.int32)
        return tensors

    def theirs(self, a, b, scale_a, scale_b, **others):
        a_block, b_block = self._blocks
        weights = [dequantized(*pair, b_block) for pair in zip(b, scale_b, strict=True)]
        return looped(dequantized(a, scale_a, a_block), torch.stack(weights), **others).cpu()

    @property
    def _blocks(self):
        return A_BLOCKS[self.recipes[0]], B_BLOCKS[self.recipes[1]]
