"""Every fused operation of the catalog, drawn from its epilogue."""

from dataclasses import replace

import torch

from torch_cutlass.catalog.operations import OPERATIONS
from torch_cutlass.testing.cases.case import Size, Storage
from torch_cutlass.testing.cases.fused import FACTORS, FusedCase, case_of
from torch_cutlass.testing.cases.loss import LimitedCase, softmax_case

from .bounds import ACTIVATIONS, Ball, Expected
from .dense import REAL
from .problems import Builder, Problem

FUSED = [name for name, x in OPERATIONS.items() if not (x.is_linear or x.is_grouped or x.has_limit)]
SOFTMAXES = [name for name, x in OPERATIONS.items() if x.has_limit and not x.is_linear]


def fused(build: Builder) -> Problem:
    draw = build.draw
    op, dtype, (m, n, k) = draw.pick("operation", FUSED), draw.pick("dtype", REAL), draw.mnk()
    epilogue = OPERATIONS[op].epilogue
    if any(output.reduction == "max" for output in epilogue.outputs):
        m, n = max(m, 1), max(n, 1)
    size = Size(m, n, k, (2,) * (m * n * k < 2**20 and draw.flag("batch", 0.2)))
    case = case_of(op, epilogue, size, Storage(dtype), draw.flag("saves"))
    if epilogue.takes_activation:
        case = replace(case, scalars=(("activation", draw.pick("activation", tuple(ACTIVATIONS))),))
    return _problem(build, case)


def softmax(build: Builder) -> Problem:
    draw = build.draw
    op, dtype, (m, n, k) = draw.pick("operation", SOFTMAXES), draw.pick("dtype", REAL), draw.mnk()
    size, limit = Size(m, max(n, 1), k), draw.pick("limit", (None, 0, m // 3, m + 1))
    return _problem(build, softmax_case(op, size, Storage(dtype), draw.flag("saves"), limit))


def limited_gemm(build: Builder) -> Problem:
    draw = build.draw
    dtype, size, axis = draw.pick("dtype", REAL), Size(*draw.mnk()), draw.pick("axis", ("m", "k"))
    extent = getattr(size, axis)
    limit = draw.pick("limit", (0, extent // 3, extent + 1))
    case = LimitedCase("_limited_gemm_", size, ("a", "b", "c"), axis=axis, limit=limit)
    # A repeated row of `b` would not be zero past the limit.
    values = {
        name: build.add(name, x, dtype, may_repeat=name == "a").double()
        for name, x in case.values(build.integers).items()
    }
    exact = (values["c"] + 2 * values["a"] @ values["b"])[: limit if axis == "m" else None]
    return Problem(
        build.operands,
        lambda **tensors: case(tensors)[0].contiguous(),
        lambda: [Expected("out", Ball(exact, exact * 0), dtype, torch.contiguous_format)],
    )


def _problem(build: Builder, case: FusedCase) -> Problem:
    values, dtype = {}, case.storage.a
    for name, x in case.values(build.integers).items():
        own = dtype if name in FACTORS else case.dtype_of(name)
        values[name] = build.add(name, x, own, "columns" if case.side(name) else "rows")

    def expected(index: int, ends: tuple[torch.Tensor, ...]) -> Expected:
        low, high = ends[0].double(), ends[-1].double()
        ball = Ball((low + high) / 2, (high - low).nan_to_num(0) / 2)
        return Expected(f"result {index}", ball, ends[0].dtype, torch.contiguous_format)

    return Problem(
        build.operands,
        lambda **tensors: case(tensors),
        lambda: [expected(*pair) for pair in enumerate(case.bounds(values))],
    )
