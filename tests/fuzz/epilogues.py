"""Every fused operation of the catalog, drawn from its epilogue."""

from dataclasses import replace

import torch

from torch_cutlass.catalog.operations import OPERATIONS
from torch_cutlass.testing.cases.case import Size, Storage
from torch_cutlass.testing.cases.fused import FACTORS, case_of

from .bounds import ACTIVATIONS, Ball, Expected
from .dense import REAL
from .problems import Builder, Problem

FUSED = [name for name, each in OPERATIONS.items() if not (each.is_linear or each.is_grouped)]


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
    values = {}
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
