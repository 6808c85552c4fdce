"""The problems, data and references that the tests of the ops share."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import TESTS
from torch_cutlass.testing.reference import wide as wide

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
DTYPES = (*FLOAT_DTYPES, torch.int8, torch.uint8)


def result_dtype(dtype):
    return dtype if dtype.is_floating_point else torch.int32


def integers(*shape, dtype=torch.bfloat16, device="cpu"):
    """Values so small that sums of their products are exact in every dtype."""
    low = 0 if dtype == torch.uint8 else -1
    return torch.empty(shape, dtype=dtype, device=device).random_(low, 2)


def normal(*shape, dtype=torch.bfloat16, device="cpu", scale=1.0):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def uniform(device="cpu"):
    """A `Draw` of fresh values, for the package's cases."""

    def draw(name, shape, low, high):
        return torch.randint(low, high + 1, shape, dtype=torch.float32, device=device)

    return draw


def _inside(x, shape, window):
    """`x` as a window of a buffer whose other elements would spoil any result that read them."""
    has_nan = x.is_floating_point() or x.is_complex()
    return window(x.new_full(shape, torch.nan if has_nan else 99)).copy_(x)


def _in_window(x):
    padded = [(size + 47) // 16 * 16 for size in x.shape]
    return _inside(x, padded, lambda buffer: buffer[tuple(slice(16, 16 + n) for n in x.shape)])


LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "window": _in_window,
    "unaligned": lambda x: _inside(x, (x.numel() + 1,), lambda buffer: buffer[1:].view(x.shape)),
    "strided": lambda x: _inside(x, (*x.shape, 3), lambda buffer: buffer[..., 1]),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@dataclass(frozen=True)
class Case:
    a_shape: tuple[int, ...]
    b_shape: tuple[int, ...]
    a_layout: str = "rows"
    b_layout: str = "columns"

    def __str__(self):
        a, b = ("x".join(map(str, shape)) for shape in (self.a_shape, self.b_shape))
        return f"{a}_{self.a_layout}@{b}_{self.b_layout}"

    @property
    def shape(self):
        a, b = (torch.zeros(shape) for shape in (self.a_shape, self.b_shape))
        return (a @ b).shape

    def operands(self, dtype, device):
        a, b = (
            integers(*shape, dtype=dtype, device=device) for shape in (self.a_shape, self.b_shape)
        )
        return LAYOUTS[self.a_layout](a), LAYOUTS[self.b_layout](b)


def _cases():
    for a_layout in ("rows", "columns"):
        for b_layout in ("rows", "columns"):
            yield Case((136, 72), (72, 200), a_layout, b_layout)
    shapes = [
        ((131, 67), (67, 93)),  # Ragged everywhere.
        ((1, 72), (72, 40)),
        ((24, 72), (72, 1)),
        ((24, 1), (1, 40)),
        ((0, 8), (8, 16)),
        ((8, 8), (8, 0)),
        ((8, 0), (0, 16)),
        ((0, 8, 8), (8, 16)),
        ((24,), (24,)),
        ((24,), (24, 40)),
        ((16, 24), (24,)),
        ((24,), (3, 24, 40)),
        ((3, 16, 24), (24,)),
        ((3, 16, 24), (24, 40)),
        ((16, 24), (3, 24, 40)),
        ((3, 16, 24), (3, 24, 40)),
        ((1, 16, 24), (1, 24, 40)),
        ((2, 1, 9, 24), (3, 24, 10)),
        ((2, 3, 9, 24), (2, 1, 24, 10)),
    ]
    # Of coprime lengths, so that the pairs of layouts vary.
    a_layouts, b_layouts = cycle(LAYOUTS), cycle(list(LAYOUTS)[1:])
    for a_shape, b_shape in shapes:
        yield Case(a_shape, b_shape)
        yield Case(a_shape, b_shape, next(a_layouts), next(b_layouts))


CASES = tuple(_cases())


def assert_exact(actual, expected):
    """`actual` is the FP64 `expected`, rounded once."""
    torch.testing.assert_close(actual.cpu(), expected.to(actual.dtype), rtol=0, atol=0)


def results_and_gradients(function, inputs, make=integers):
    """The result, then the gradient of each input, for an output gradient that its shape fixes."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        grad = make(*out.shape)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out))]


def assert_exact_with_gradients(ours, reference, inputs):
    actual = results_and_gradients(ours, inputs)
    expected = results_and_gradients(reference, map(wide, inputs))
    for pair in zip(actual, expected, strict=True):
        assert_exact(*pair)


def assert_as_accurate(ours, pytorch, inputs):
    """The result and each gradient have at most twice PyTorch's error against FP64."""
    runs = (ours, inputs), (pytorch, inputs), (pytorch, map(wide, inputs))
    results = (results_and_gradients(function, tensors, normal) for function, tensors in runs)
    for actual, theirs, exact in zip(*results, strict=True):
        assert (actual.dtype, actual.shape) == (theirs.dtype, theirs.shape)
        assert (wide(actual) - exact).norm() <= 2 * (wide(theirs) - exact).norm()


@contextmanager
def guarded(x, layout="window"):
    """Yields `x` inside a larger buffer of NaN, all of which must still be there afterwards."""
    window = LAYOUTS[layout](x)
    yield window
    window.fill_(torch.nan)
    assert window._base.isnan().all()


class Calls(TorchDispatchMode):
    """Records the ops that reach a backend, but for views."""

    def __init__(self):
        super().__init__()
        self.names, self.arguments = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.names.append(op._opname)
            self.arguments.append(args)
        return op(*args, **(kwargs or {}))


def run_python(*arguments):
    """The output of a fresh Python in tests/scripts, which finds the modules that this one does."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.check_output(
        [sys.executable, *arguments], cwd=TESTS / "scripts", env=environment, text=True
    )
