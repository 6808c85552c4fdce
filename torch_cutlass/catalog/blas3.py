"""CUTLASS's rank-k, rank-2k, symmetric and triangular products.

A layout's letters are those of the left and the right factor. The traits say, in this order: the
side of the square factor, the triangle, "unit" or "hermitian", and any special arithmetic.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from .architectures import ARCHITECTURES
from .dtypes import COMPLEX_TYPES, DTYPES
from .layouts import CPP_LAYOUTS, LAYOUTS
from .levels import Level, legal, up_to
from .rule import Rules, first_broken
from .spec import KernelSpec, Shape

HEADER = "kernels/blas3.cuh"
BATCHING = (4, 1.5, 0.4)

RANK_UPDATES = ("syrk", "syr2k")
OPS = (*RANK_UPDATES, "symm", "trmm")
# The tile, a warp's share of it, and the stages.
Blocking = tuple[Shape, Shape, int]
# The most elements that SIMT kernels pad a stage's two operands by, for each step of K.
SIMT_PADDING = 64


@dataclass(frozen=True)
class Arithmetic:
    dtype: str
    schedule: str
    # With the first architecture to have each.
    instructions: dict[Shape, int]
    # CUTLASS's name for it.
    tag: str
    # What each level of tiles adds.
    blockings: tuple[tuple[Blocking, ...], ...]
    traits: tuple[str, ...] = ()


_FMA: dict[Shape, int] = {(1, 1, 1): 80}
_TF32: dict[Shape, int] = {(16, 8, 8): 80}
_FP64: dict[Shape, int] = {(8, 8, 4): 80, (16, 8, 4): 90}

_SIMT_TILES = (
    # The small tile adds complex numbers in two levels: see csrc/kernels/staged_sums.cuh.
    (((128, 128, 8), (32, 64, 8), 4), ((64, 64, 8), (32, 32, 8), 4)),
    (((64, 128, 8), (32, 64, 8), 4),),
)
_TF32_TILES = (
    (((128, 128, 16), (64, 64, 16), 5),),
    (((256, 128, 16), (64, 64, 16), 3), ((128, 256, 16), (64, 64, 16), 3)),
    (((128, 128, 32), (64, 64, 32), 4), ((256, 128, 32), (64, 64, 32), 3)),
)
_F64_TILES = (
    (((128, 128, 16), (32, 64, 16), 3),),
    (((128, 64, 16), (64, 32, 16), 3), ((64, 128, 16), (32, 64, 16), 3)),
    (((64, 64, 16), (32, 32, 16), 4),),
)
_C64_TILES = (
    (((128, 64, 16), (32, 32, 16), 4),),
    (((64, 128, 16), (32, 32, 16), 4), ((64, 64, 16), (32, 32, 16), 4)),
)
_C128_TILES = (
    (((128, 64, 8), (32, 32, 8), 3),),
    (((64, 128, 8), (32, 32, 8), 3), ((64, 64, 8), (32, 32, 8), 3)),
)
_GAUSSIAN_TILES = (
    (((64, 64, 8), (16, 32, 8), 3),),
    (((64, 32, 8), (32, 16, 8), 4), ((32, 64, 8), (16, 32, 8), 4)),
)

_COMPLEX = "OpMultiplyAddComplex"
_GAUSSIAN = "OpMultiplyAddGaussianComplex"
# What each level of instructions adds.
ARITHMETICS = (
    (
        Arithmetic("f32", "simt", _FMA, "OpMultiplyAdd", _SIMT_TILES),
        Arithmetic("f64", "tensorop", _FP64, "OpMultiplyAdd", _F64_TILES),
        Arithmetic("c64", "simt", _FMA, _COMPLEX, _SIMT_TILES),
        Arithmetic("c128", "tensorop", _FP64, _COMPLEX, _C128_TILES),
    ),
    (
        Arithmetic("tf32", "tensorop", _TF32, "OpMultiplyAdd", _TF32_TILES),
        Arithmetic("c64", "tensorop", _TF32, _COMPLEX, _C64_TILES, ("tf32",)),
    ),
    (
        Arithmetic("f32", "tensorop", _TF32, "OpMultiplyAddFastF32", _TF32_TILES, ("3xtf32",)),
        Arithmetic("c64", "tensorop", _TF32, f"{_COMPLEX}FastF32", _C64_TILES, ("3xtf32",)),
        Arithmetic("c128", "tensorop", _FP64, _GAUSSIAN, _GAUSSIAN_TILES, ("gaussian",)),
    ),
)

# The op, its types, its layouts and its variants. syr2k and symm do no less work than the GEMM that
# otherwise serves them, and save only a pass over memory.
SHIPPED = (
    ("syrk", "f32 f64", "rc cr", "lower"),
    ("syrk", "c64 c128", "rc", "lower lower_hermitian"),
    ("syr2k", "f64", "rc", "lower"),
    ("syr2k", "c128", "rc", "lower_hermitian"),
    ("symm", "f64", "rr", "left_lower"),
    ("symm", "c128", "rr", "left_lower_hermitian"),
    ("trmm", "f64 c128", "rr", "left_lower left_upper right_lower right_upper"),
)


def variants(op: str, dtype: str) -> list[tuple[str, ...]]:
    sides = [()] if op in RANK_UPDATES else [("left",), ("right",)]
    special = [("unit",)] if op == "trmm" else [("hermitian",)] if dtype in COMPLEX_TYPES else []
    choices = product(sides, ("lower", "upper"), [(), *special])
    return [(*side, triangle, *rest) for side, triangle, rest in choices]


def _layouts(op: str) -> tuple[str, ...]:
    return ("rc", "cr") if op in RANK_UPDATES else tuple(LAYOUTS)


def _arithmetic_of(spec: KernelSpec) -> Arithmetic | None:
    for each in up_to(ARITHMETICS, len(ARITHMETICS)):
        if (each.dtype, each.schedule) == (spec.dtype_a, spec.schedule) and any(
            spec.traits == (*variant, *each.traits) for variant in variants(spec.op, each.dtype)
        ):
            return each
    return None


def rules(spec: KernelSpec) -> Rules:
    yield spec.family == "cutlass", "our own kernel for syrk has the op triangular_gemm"
    yield spec.layout in _layouts(spec.op), f"layout must be one of {list(_layouts(spec.op))}"
    yield (
        (spec.dtype_b, spec.dtype_out) == (spec.dtype_a, spec.operand.storage.name),
        "both factors and the result have one type",
    )
    arithmetic = _arithmetic_of(spec)
    if arithmetic is None:
        known = ["_".join(variant) for variant in variants(spec.op, spec.dtype_a)]
        sums = [(x.dtype, x.schedule, *x.traits) for x in up_to(ARITHMETICS, len(ARITHMETICS))]
        yield False, f"the traits must be one of {known}, then any that one of {sums} has"
        return
    yield spec.schedule != "simt" or spec.op == "syrk", f"CUTLASS's {spec.op} needs tensor cores"
    since = arithmetic.instructions.get(spec.instruction or (0, 0, 0))
    yield since is not None, f"the instruction must be one of {list(arithmetic.instructions)}"
    yield spec.arch >= (since or 0), f"this kernel needs sm_{since}"
    tiles = [(tile, warp) for row in arithmetic.blockings for tile, warp, _ in row]
    yield (spec.tile, spec.warp_tile) in tiles, f"its thread maps take these tile and warp: {tiles}"
    yield spec.alignment == 1, "a triangle is masked element by element, so alignment is 1"
    yield (spec.stages or 0) >= 3, "these main loops use cp.async, with three stages or more"
    rows = spec.tile[0] + spec.tile[1] + (SIMT_PADDING if spec.schedule == "simt" else 0)
    yield (
        (spec.stages or 0) * rows * spec.tile[2] * spec.operand.bytes
        <= ARCHITECTURES[spec.arch].smem_bytes,
        "the stages do not fit in shared memory",
    )
    blocking = (spec.tile, spec.warp_tile or spec.tile, spec.stages or 0)
    plain = _spec(spec.op, spec.arch, arithmetic, spec.layout, (), blocking)
    yield (
        spec == replace(plain, traits=spec.traits, instruction=spec.instruction),
        "it takes no cluster, scales, scheduler or other switch of a GEMM",
    )


def why_pruned(spec: KernelSpec) -> str | None:
    if spec.op in RANK_UPDATES and "upper" in spec.traits:
        return "either triangle gives the whole result"
    if spec.op == "symm" and spec.layout != "rr":
        return "it reads its square factor in both layouts anyway"
    if spec.instruction == (8, 8, 4) and spec.arch >= 90:
        return "the larger FP64 instruction is faster"
    return None


def _spec(
    op: str,
    arch: int,
    arithmetic: Arithmetic,
    layout: str,
    variant: tuple[str, ...],
    blocking: Blocking,
) -> KernelSpec:
    """With the largest instruction that the architecture has, if it has any."""
    tile, warp_tile, stages = blocking
    dtype, shapes = arithmetic.dtype, arithmetic.instructions
    return KernelSpec(
        *(op, "cutlass", arch, dtype, dtype, DTYPES[dtype].storage.name),
        *(layout, tile, arithmetic.schedule),
        stages=stages,
        warp_tile=warp_tile,
        instruction=max((x for x in shapes if shapes[x] <= arch), default=min(shapes)),
        alignment=1,
        traits=(*variant, *arithmetic.traits),
    )


def shipped(arch: int) -> Iterator[KernelSpec]:
    by_type = {each.dtype: each for each in ARITHMETICS[0]}
    for op, *columns in SHIPPED:
        for dtype, layout, variant in product(*map(str.split, columns)):
            arithmetic, traits = by_type[dtype], tuple(variant.split("_"))
            for blocking in arithmetic.blockings[0]:
                yield from legal([_spec(op, arch, arithmetic, layout, traits, blocking)], rules)


def space(arch: int, level: Level) -> Iterator[KernelSpec]:
    for op, arithmetic in product(OPS, up_to(ARITHMETICS, level.instructions)):
        for layout, variant, blocking, instruction in product(
            _layouts(op),
            variants(op, arithmetic.dtype),
            up_to(arithmetic.blockings, level.multipliers),
            arithmetic.instructions,
        ):
            spec = _spec(op, arch, arithmetic, layout, variant, blocking)
            yield from level.keeps([replace(spec, instruction=instruction)], rules, why_pruned)


def instance(spec: KernelSpec) -> str:
    arithmetic = _arithmetic_of(spec)
    if not (arithmetic and spec.warp_tile and spec.instruction):
        raise ValueError(f"{spec.name} is illegal: {first_broken(rules(spec))}")

    def either(enum: str, trait: str, otherwise: str) -> str:
        return f"cutlass::{enum}::k{trait.title() if trait in spec.traits else otherwise}"

    shapes = (spec.tile, spec.warp_tile, spec.instruction)
    arguments = (
        f"tc::blas3::Op::k{spec.op.capitalize()}",
        spec.operand.cpp,
        *(CPP_LAYOUTS[letter] for letter in spec.layout),
        *(f"tc::blas3::Shape<{', '.join(map(str, shape))}>" for shape in shapes),
        str(spec.stages),
        f"cutlass::arch::{arithmetic.tag}",
        either("SideMode", "right", "Left"),
        either("FillMode", "upper", "Lower"),
        either("DiagType", "unit", "NonUnit"),
        either("BlasMode", "hermitian", "Symmetric"),
    )
    return f"tc::blas3::Product<{', '.join(arguments)}>"
