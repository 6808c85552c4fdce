"""grouped_gemm, and the private op for a ragged K in FP8."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cutlass
from tests.support import reference
from torch_cutlass.testing.reference import spread

from .bounds import ACTIVATIONS, Arithmetic, Keep
from .dense import gate_weights
from .problems import FLOATS, FP8, HALVES, Builder, Problem, unit_of
from .quantized import BLOCK, RESULTS, blocks, bytes_of, largest_factor

MAX_GROUPS = 1024
ROUTINGS = ("random", "random", "short", "short", "tiles", "one", "none", "wild")


def grouped_gemm(build: Builder) -> Problem:
    draw = build.draw
    form = draw.pick("form", ("m", "m", "m", "m", "n", "k", "k", "batches"))
    extras = {"m": (None, None, "gate", "fp8"), "batches": (None, "gate")}
    is_blackwell = build.has_microscaling and not build.is_reference
    extras["k"] = (None,) if is_blackwell else (None, None, "fp8")
    extra = draw.pick("extra", extras.get(form, (None,)))
    if (form, extra) == ("k", "fp8"):
        return _scaled_sums(build)
    m, n, k = draw.mnk()
    matrix = {"m": k * n, "n": m * k, "k": m * n, "batches": m * n * k // 32 + (m + n) * k + m * n}
    room = min(2**19 // max(1, matrix[form]), draw.span({6: 12, 40: 5, 200: 2, MAX_GROUPS: 0.3}))
    groups = min(draw.size("groups", (1, max(room, 2)), is_stepped=False), MAX_GROUPS)
    offs = None if form == "batches" else draw_ends(build, groups, {"m": m, "n": n, "k": k}[form])
    rows = m
    if is_indexed := form == "m" and draw.flag("index", 0.4):
        rows = draw.size("rows", (1, max(2, m)), is_stepped=False)
        _index(build, m, rows)
    a_shape = (groups, m, k) if form in ("n", "batches") else (rows, k)
    b_shape = (groups, k, n) if form in ("m", "batches") else (k, n)
    shape = (m, n) if form in ("m", "n") else (groups, m, n)

    arithmetic = _arithmetic(build, form, extra, k, max(m, n, k) * (1 + is_indexed * m // 2))
    constants, split = {}, lambda b: (b, None)
    if extra == "fp8":
        constants = _scaled_factors(build, arithmetic, a_shape, b_shape)
    elif extra == "gate":
        split = gate_weights(build, arithmetic, a_shape, b_shape)
    else:
        orders = "columns rows" if form == "k" else "rows columns"
        build.factors(arithmetic, orders, a=a_shape, b=b_shape)
    if form != "n" and extra != "gate" and draw.flag("bias", 0.4):
        dtypes = RESULTS if extra == "fp8" else (arithmetic.operand, arithmetic.result)
        build.addend("bias", (groups, n), draw.pick("bias.dtype", dtypes))
    if offs is not None and not is_indexed:
        _spoil_the_rest(build, form, offs[-1], m, n, k)

    def call(a, offs=None, bias=None, index=None, scale_a=None, scale_b=None, **weights) -> Tensor:
        b, b_up = split(**weights)
        return torch_cutlass.grouped_gemm(
            *(a, b, offs, bias, index, scale_a, scale_b, b_up),
            activation=arithmetic.activation,
            out_dtype=arithmetic.result,
        )

    index = build.operands["index"].values.long() if is_indexed else None
    ends = None if offs is None else offs[1:]

    def formula(keep: Keep, a, bias=None, left=None, right=None, **others: Tensor):
        weights = split(**{name: x for name, x in others.items() if name in ("b", "b_up")})
        a, weights = (a, weights) if left is None else (left, (right, None))
        if index is not None:
            a = keep(reference.taken(a, index))
        own = (lambda: keep(a)) if extra == "gate" else (lambda: a)
        products = (reference.grouped_gemm(own(), b, ends, bias) for b in weights if b is not None)
        return tuple(products) if extra == "gate" else next(products)

    differentiable = () if extra == "fp8" else ("a", "b", "b_up", "bias")
    return build.product(call, formula, arithmetic, shape, differentiable, constants)


def _scaled_sums(build: Builder) -> Problem:
    draw, dtype = build.draw, FP8[0]
    m, n, k = draw.mnk()
    k, groups = (
        BLOCK * blocks(k),
        draw.size("groups", (1, max(2, min(40, 2**19 // max(1, m * n)))), is_stepped=False),
    )
    ends = [BLOCK * end for end in draw_ends(build, groups, k // BLOCK)]
    arithmetic = Arithmetic(dtype, draw.pick("out_dtype", RESULTS), k, k, None)
    most, factors = largest_factor(dtype, k, fast_accum=False), []
    for name, rows in (("a", m), ("b", n)):
        x = build.add(name, bytes_of(build, name, (rows, k), dtype, most), dtype)
        build.spoil(name, torch.arange(k) >= ends[-1])
        if draw.pick(f"scale_{name}", ("row", "block")) == "row":
            scales = build.scales(f"scale_{name}", (groups, rows, 1), torch.float32)[..., 0].T
            owners = torch.bucketize(torch.arange(k), torch.tensor(ends[1:]), right=True)
            factors.append(x * F.pad(scales, (0, 1))[:, owners])
        else:
            scales = build.scales(f"scale_{name}", (rows, k // BLOCK), torch.float32)
            factors.append(x * scales.repeat_interleave(BLOCK, 1))

    def call(**tensors: Tensor) -> Tensor:
        return torch.ops.cutlass._grouped_scaled_sums(**tensors, out_dtype=arithmetic.result)

    def formula(_: Keep, left, right, **_stored: Tensor) -> Tensor:
        return reference.grouped_gemm(left, right.T, ends[1:])

    constants = dict(zip(("left", "right"), factors, strict=True))
    return build.product(call, formula, arithmetic, (groups, m, n), constants=constants)


def _arithmetic(build: Builder, form: str, extra: str | None, k: int, longest: int) -> Arithmetic:
    draw = build.draw
    if extra == "fp8":
        dtype, result = draw.pick("dtype", FP8, 0.3), draw.pick("out_dtype", RESULTS)
    else:
        dtype = draw.pick("dtype", FLOATS if build.is_reference or form == "batches" else HALVES)
        result = torch.float32 if dtype in HALVES and draw.flag("widens", 0.2) else dtype
    is_gated = extra == "gate"
    activation = draw.pick("activation", tuple(ACTIVATIONS)) if is_gated else build.activation()
    uses_tf32 = build.allows_tf32 and dtype == torch.float32
    return Arithmetic(dtype, result, k, longest, activation, is_gated, uses_tf32)


def draw_ends(build: Builder, groups: int, size: int) -> list[int]:
    """Adds `offs`. Returns 0 and then each group's end, as the op is to take it."""
    routing = build.draw.pick("routing", ("even", *ROUTINGS))
    ends = build.integers("offs", (groups,), 0, size).sort().values
    if routing == "even":
        ends = (torch.arange(groups).double() + 1) * size // max(groups, 1)
    elif routing == "random":
        ends[-1:] = size
    elif routing == "tiles":
        ends = ends // 64 * 64
    elif routing in ("one", "none"):
        ends = (ends >= size // 2).double() * (size if routing == "one" else 0)
    elif routing == "wild":
        ends = build.integers("offs", (groups,), -size // 2 - 1, size + size // 4 + 1)
    return reference.group_bounds(build.add("offs", ends, torch.int32).long(), size)


def _index(build: Builder, count: int, rows: int) -> None:
    dtype = build.draw.pick("index.dtype", (torch.int32, torch.int64))
    beyond = 3 if build.draw.flag("index.wild", 0.25) or not rows else 0
    index = build.integers("index", (count,), -beyond, rows - 1 + beyond)
    if beyond and dtype == torch.int64:
        index[::5] += 2**32  # In range again if it is cut to 32 bits.
    build.add("index", index, dtype)


def _scaled_factors(build: Builder, arithmetic: Arithmetic, a_shape, b_shape) -> dict[str, Tensor]:
    draw, (rows, k), (groups, _, n) = build.draw, a_shape, b_shape
    a_dtype, b_dtype = arithmetic.operand, draw.pick("b_dtype", FP8, 0.3)
    most = largest_factor(a_dtype, k, fast_accum=False)
    a = build.add("a", bytes_of(build, "a", a_shape, a_dtype, most), a_dtype)
    b = build.add("b", bytes_of(build, "b", b_shape, b_dtype, most), b_dtype, "columns")
    # By name: the scale's shape, and that with every axis if it lacks one.
    of_a = {"tensor": [()], "vector": [(rows,), (rows, 1)], "row": [(rows, 1)]}
    of_a["block"] = [(rows, blocks(k))]
    of_b = {
        "tensor": [()],
        "vector": [(groups,), (groups, 1, 1)],
        "groups": [(groups, 1, 1)],
        "matrix": [(groups, n), (groups, 1, n)],
        "row": [(groups, 1, n)],
        "block": [(groups, blocks(k), blocks(n))],
        "group": [(groups, blocks(k), n)],
    }

    def scaled(x: Tensor, name: str, recipes: dict, unit: float) -> Tensor:
        shapes = recipes[draw.pick(name, tuple(recipes))]
        scales = build.scales(name, shapes[0], torch.float32, unit)
        return x * spread(scales.view(shapes[-1]), x.shape)

    unit = unit_of(arithmetic) / 16 if arithmetic.activation else 1
    return {"left": scaled(a, "scale_a", of_a, 1), "right": scaled(b, "scale_b", of_b, unit)}


def _spoil_the_rest(build: Builder, form: str, end: int, m: int, n: int, k: int) -> None:
    """Nothing past the last group may reach a result."""
    is_past = torch.arange({"m": m, "n": n, "k": k}[form]) >= end
    if form != "n":
        build.spoil("a", is_past[:, None] if form == "m" else is_past)
    if form != "m":
        build.spoil("b", is_past[:, None] if form == "k" else is_past)
