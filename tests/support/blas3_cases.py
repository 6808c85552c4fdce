"""Calls of the BLAS 3 ops on small integers, and their values by the definitions."""

from dataclasses import dataclass, field
from itertools import product

import torch

from tests.support import reference
from torch_cutlass.testing.cases.blas3 import spoiled_triangle

HALVES = (torch.bfloat16, torch.float16)
DTYPES = (*HALVES, torch.float32, torch.float64, torch.complex64, torch.complex128)


def by_definition(op, *tensors, **others):
    return getattr(reference, op)(*tensors, **others)


def integers(shape, dtype, device="cpu"):
    parts = torch.randint(-2, 3, (2, *shape), dtype=torch.float32, device=device)
    return (torch.complex(*parts) if dtype.is_complex else parts[0]).to(dtype)


def _window(x):
    room = x.new_full([size + 3 for size in x.shape], torch.nan)
    return room[tuple(slice(1, 1 + size) for size in x.shape)].copy_(x)


def _reversed_axes(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


STRIDES = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "window": _window,
    "reversed": _reversed_axes,
    "repeated": lambda x: x[:1].expand(x.shape),
}


@dataclass(frozen=True)
class Case:
    op: str
    shapes: dict
    keywords: dict = field(default_factory=dict)

    def tensors(self, dtype, strides="rows", device="cpu"):
        """All that the op must not read is NaN."""
        made = {name: integers(shape, dtype, device) for name, shape in self.shapes.items()}
        flags = self.keywords
        if self.op in ("symm", "trmm") and (strides != "repeated" or made["a"].dim() > 2):
            made["a"] = spoiled_triangle(made["a"], flags)
        if flags.get("beta") == 0:
            made["c"].fill_(torch.nan)
        return {name: STRIDES[strides](x) for name, x in made.items()}

    def check(self, result, tensors):
        expected = reference.exact(self.op, tensors | self.keywords)[0].to(tensors["a"].dtype)
        torch.testing.assert_close(
            result.cpu(), expected, rtol=0, atol=0, msg=lambda text: f"{self}: {text}"
        )
        assert result.is_contiguous()


def rank_updates(n, k, batches=((), ())):
    a, b = ((*batch, n, k) for batch in batches)
    for op, hermitian in product(("syrk", "syr2k"), (False, True)):
        factors = {"a": a} if op == "syrk" else {"a": a, "b": b}
        yield Case(op, factors, {"hermitian": hermitian})
        scaled = {"alpha": -2.0, "beta": 3.0, "hermitian": hermitian}
        yield Case(op, {**factors, "c": (*batches[0], n, n)}, scaled)


def square_factors(n, m, batches=((), ())):
    specials = {"symm": "hermitian", "trmm": "unit_diagonal"}
    for op, left, upper, special in product(specials, *3 * [(False, True)]):
        shapes = {"a": (*batches[0], n, n), "b": (*batches[1], *((n, m) if left else (m, n)))}
        yield Case(op, shapes, {"left": left, "upper": upper, specials[op]: special})


def variants(n, k, batches=((), ())):
    return [*rank_updates(n, k, batches), *square_factors(n, k, batches)]


BROADCAST = ((2, 1), (3,))
EDGES = [
    *(case for sizes in ((0, 4), (4, 0), (1, 1), (1, 9), (9, 1)) for case in variants(*sizes)),
    *variants(4, 5, ((0,), (1,))),
    *(Case("syrk", {"a": (2, 8, 8), "c": c}, {"beta": 2.0}) for c in ((), (8,), (2, 8, 1))),
    Case("syrk", {"a": (8, 8), "c": (8, 8)}, {"beta": 0.0}),
    Case("syr2k", {"a": (5, 3), "b": (5, 3), "c": (5, 5)}, {"beta": 0.0}),
]
