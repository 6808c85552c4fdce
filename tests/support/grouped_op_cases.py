"""The problems, data and reference that the tests of the grouped ops share."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from tests.support import reference
from tests.support.cases import LAYOUTS, assert_exact, integers, uniform
from tests.support.quantized_cases import E4M3, factors_of, laid_out
from torch_cutlass import grouped_gemm
from torch_cutlass.testing.cases.case import Size, Storage
from torch_cutlass.testing.cases.grouped import GroupedCase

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
        extras = {"bias": "bias", "index": "index", "gate": "b_up"}
        names = ("a", "b", "offs", *(x for word, x in extras.items() if word in self.extras))
        size = Size(*self.extents)
        case = GroupedCase("", size, names, ends=self.sizes, ragged=self.form, rows=size.m // 2 + 1)

        def tensor(name):
            if name == "offs":
                return None if self.form == "g" else ends_of(self.sizes, device)
            if name == "index":
                return torch.randint(case.rows, (size.m,), device=device)
            x = make(*case.shape(name), dtype=self.dtype, device=device)
            if "b_up" in names and name != "a" and make is integers:
                x *= torch.rand(x.shape, device=device) < 1 / 8  # Or gradients outgrow bf16.
            return LAYOUTS[self.layouts[name != "a"]](x)

        return {name: tensor(name) for name in names}

    def ours(self, **tensors):
        return grouped_gemm(**tensors, **self.keywords)

    def theirs(self, **tensors):
        return reference.grouped_gemm(**tensors, activation=self.activation)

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
        size = Size(sum(self.sizes) + self.spare, self.n, self.k)
        names = ("a", "b", "scale_a", "scale_b", "offs", *self.extras.split())
        call = "grouped_gemm", size, names, (), None, Storage(*self.dtypes, layout="rr")
        ends, rows = tuple(accumulate(self.sizes)), size.m // 2 + 1
        case = GroupedCase(*call, factors_of(self.recipes), ends=ends, rows=rows)
        tensors = {n: x.to(device) for n, x in case.stored(case.values(uniform(device))).items()}
        return tensors | {
            n: laid_out(tensors[n], x) for n, x in zip(names, self.layouts, strict=False)
        }

    def theirs(self, **arguments):
        return reference.exact("grouped_gemm", arguments)[0]
