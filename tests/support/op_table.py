"""Every public op, and those of converted models, at any size, with its results and gradients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import torch
import torch.nn.functional as F

import torch_cutlass as ours
from tests.support import reference
from tests.support.conv_cases import channels_last
from tests.support.grouped_op_cases import ScaledGrouped
from tests.support.loss_cases import eager_log_probs, eager_loss
from tests.support.quantized_cases import BF16, E4M3, Scaled, Weight, powers_of_two, scale_shape
from tests.support.rowwise_reference import plain_norm, plain_rope
from torch_cutlass.catalog.manifest import PACKS
from torch_cutlass.ops.float8.operands import STRAIGHT, TRANSPOSED
from torch_cutlass.ops.fused.projections import Adapter, Projection, project
from torch_cutlass.ops.rowwise.heads import Packed, prepare_heads
from torch_cutlass.ops.rowwise.norm import Norm, normalize
from torch_cutlass.testing.cases.blas3 import Blas3Case
from torch_cutlass.testing.cases.case import Case, Size, Storage
from torch_cutlass.testing.cases.grouped import GroupedCase
from torch_cutlass.testing.cases.quantized import UNBIASED
from torch_cutlass.testing.reference import spread, wide

INT8 = torch.int8
GROUPS = 5
RELU = {"activation": "relu"}
GRAD = "grad"

# A decode step, a few tiles with a long K, and a problem that needs copies.
SIZES = DECODE, LONG, RAGGED = Size(8, 512, 1024), Size(264, 256, 4096), Size(131, 93, 67)
# Sizes that take each tensor in turn past 2^31 elements, even before the last ones, `TAIL`.
TAIL = Size(136, 136, 256)
_LARGE_PRODUCTS = Size(1 << 21, 0, 768), Size(0, 1 << 21, 768), Size(1 << 21, 896, 0)
_LARGE_IMAGES = Size(1 << 21, 0, 3840), Size(1 << 20, 896, 0)
_LARGE_UPDATES = Size(46336, 0, 0), Size(2048, 0, 1 << 20)
_LARGE_SQUARES = Size(46336, 0, 0), Size(1024, 1 << 21, 0)


@dataclass(frozen=True)
class Draw:
    """Makes -1, 0 and 1, with so many zeros that bf16 holds every sum that a plan may store."""

    sizes: Size
    dtype: torch.dtype
    device: str

    def __call__(self, *shape, dtype=None):
        dtype, shape = dtype or self.dtype, (*self.sizes.batch, *shape)
        density = min(2 / 3, 4 / max(1, *self.sizes[:3]) ** 0.5)
        chance = torch.rand(1 + dtype.is_complex, *shape, device=self.device)
        parts = (chance < density / 2).float() - (chance > 1 - density / 2).float()
        values = torch.complex(*parts) if dtype.is_complex else parts[0].clone()
        return (values.abs() if dtype == torch.uint8 else values).to(dtype)

    @property
    def unbatched(self):
        return replace(self, sizes=self.sizes._replace(batch=()))

    def below(self, limit, count):
        return torch.randint(limit, (count,), device=self.device, dtype=torch.int32)


@dataclass(frozen=True)
class Op:
    name: str
    # Both take the tensors by name; `exact` gets floats in FP64 or complex128, on the CPU.
    call: Callable
    exact: Callable
    # From a `Draw`, M, N and K to those tensors.
    make: Callable
    # The names of those that have a gradient.
    trained: str = ""
    dtype: torch.dtype = BF16
    # What a GPU needs beyond the default packs, and whether both families can run the call.
    pack: str | None = None
    has_families: bool = False
    has_batches: bool = False
    may_be_empty: str = "mnk"
    large: tuple[Size, ...] = _LARGE_PRODUCTS
    follows_autocast: bool = True
    # If no values make it exact: the error allowed, as a share of a result's largest value or of 1.
    tolerance: float = 0.0
    device: str = "cpu"

    def __str__(self):
        return self.name

    def on(self, device):
        return replace(self, device=device)

    def is_built(self, specs):
        return not self.pack or any(spec.op in PACKS[self.pack] for spec in specs)

    def operands(self, sizes):
        return self.make(Draw(sizes, self.dtype, self.device), *sizes[:3])

    def tensors(self, sizes):
        """The operands and, if any is trained, a gradient of the result."""
        tensors = self.operands(sizes)
        if self.trained:
            out = self.call(**{name: x.to("meta") for name, x in tensors.items()})
            grad = Draw(sizes, out.dtype, self.device).unbatched(*out.shape)
            grad = grad + 2 if out.shape == (1,) else grad  # A lone 0 would show nothing.
            tensors[GRAD] = torch.empty_like(out, device=self.device).copy_(grad)
        return tensors

    def run(self, tensors):
        """The results and, if `tensors` has their gradient, those of the operands."""
        return self._through(self.call, tensors)

    def expected(self, tensors):
        return self._through(self.exact, _widened(tensors))

    def assert_right(self, results, tensors):
        if not self.tolerance:
            return assert_rounded_once(results, self.expected(tensors))
        for index, (x, exact) in enumerate(zip(results, self.expected(tensors), strict=True)):
            atol = self.tolerance * F.pad(exact.flatten(), (0, 1), value=1).abs().max().item()
            message = f"result {index}: {{}}".format
            torch.testing.assert_close(wide(x), exact, rtol=0, atol=atol, msg=message)
        return None

    def check(self, tensors):
        self.assert_right(self.run(tensors), tensors)

    def _through(self, function, tensors):
        operands = {name: x for name, x in tensors.items() if name != GRAD}
        if GRAD not in tensors:
            return list(reference.as_tuple(function(**operands)))
        leaves = {name: operands[name].detach().requires_grad_() for name in self.trained.split()}
        (out,) = reference.as_tuple(function(**operands | leaves))
        gradients = torch.autograd.grad(out, [*leaves.values()], tensors[GRAD].to(out.dtype))
        return [out.detach(), *gradients]


def _widened(tensors):
    pairs = reference.widened(tensors).items()
    return {name: x.clone(memory_format=torch.contiguous_format) for name, x in pairs}


def assert_rounded_once(results, expected):
    for index, (result, exact) in enumerate(zip(results, expected, strict=True)):
        pair = (wide(x) for x in (result, exact.to(result.dtype)))
        torch.testing.assert_close(*pair, rtol=0, atol=0, msg=f"result {index}: {{}}".format)


def assert_same_bits(runs):
    """Of the results of each run. The host waits for the GPU only once."""
    runs = (torch.cat([_bytes_of(x) for x in results]) for results in runs)
    first = next(runs)
    assert torch.stack([(run != first).any() for run in runs]).nonzero().tolist() == []


def _bytes_of(x):
    return x.resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def overwrite(tensors, others):
    for name, x in tensors.items():
        x.copy_(others[name])


def _of_case(names, kind=Case, op="", layout="rc", **fields):
    """A `make` that takes the shapes from the package's case."""

    def make(draw, m, n, k):
        storage = Storage(*3 * [draw.dtype], layout=layout)
        case = kind(op, draw.sizes, storage=storage, **fields)
        return {x: Case.placed(case, x, draw.unbatched(*case.shape(x))) for x in names.split()}

    return make


def _op(op, variant, make, trained="", dtype=BF16, keywords=(), **fields):
    """With the package's function of that name, and its reference."""
    name = "-".join(filter(None, (op, variant, dtype != BF16 and not variant and _short(dtype))))
    functions = (partial(f, **dict(keywords)) for f in (getattr(ours, op), reference.of(op)))
    return Op(name, *functions, make, trained, dtype, **fields)


def _short(dtype):
    return str(dtype).removeprefix("torch.")


def _accumulated(out, a, b):
    """It starts afresh, so that a repeat gives the same."""
    return ours.gemm_(ours.gemm_(out, a, b, beta=0), a, b, alpha=2).clone()


def _dense():
    flags, factors = {"has_families": True, "has_batches": True}, _of_case("a b")

    def in_place(draw, m, n, k):
        return {"out": draw(m, n, dtype=torch.float32), **factors(draw, m, n, k)}

    def linear(draw, m, n, k):
        return {"x": draw(m, k), "weight": draw(n, k), "bias": draw(n)}

    names, scalars = "a b bias c", RELU | {"alpha": 2, "beta": -1}
    yield _op("gemm", "", _of_case(names), names, keywords=scalars, **flags)
    yield Op("gemm_", _accumulated, lambda out, a, b: 3 * a @ b, in_place, **flags)
    yield _op("linear", "", linear, "x weight bias", has_families=True)
    yield _op("gated_gemm", "", _of_case(names := "a b_gate b_up"), names, keywords=RELU, **flags)
    complexes = (torch.complex64, torch.complex128)
    for dtype in (torch.float16, torch.float32, torch.float64, *complexes, INT8, torch.uint8):
        trained, pack = "a b" * (dtype.itemsize > 1), "complex" if dtype.is_complex else None
        # The others share their kernels' templates with one of these.
        large = _LARGE_PRODUCTS if dtype in (torch.float32, INT8, torch.complex64) else ()
        yield _op("gemm", "", factors, trained, dtype, pack=pack, has_batches=True, large=large)


def _scaled(name, recipes, dtype=E4M3, **keywords):
    def make(draw, m, n, k):
        tensors = Scaled(m, n, k, recipes, (dtype, dtype)).tensors(draw.device)
        return dict(zip(UNBIASED, tensors, strict=True)) | {"bias": draw(n, dtype=BF16)}

    return _op("scaled_gemm", name, make, "", dtype, keywords)


def _mixed(name, dtype):
    def make(draw, m, n, k):
        weight = Weight(k, n, None if k % 128 else 128, dtype, "whole")
        packed, scales, zeros = weight.make(draw.device)[0]
        # Tests pad each axis, so it has as few as it can.
        parts = {"weight": packed.flatten(2), "scales": scales, "zeros": zeros}
        return {"a": draw(m, k), **parts, "bias": draw(n)}

    return _op("mixed_gemm", name, make, "a bias")


def _unlike_rows(draw, rows, columns):
    factors = powers_of_two(rows, 1, device=draw.device) * 2.0 ** draw.below(20, 1)
    return (draw(rows, columns) * factors).to(BF16)


def _quantized(block, *matrices):
    """The values and the scales of each."""
    extents, results = [None if side == -1 else side for side in block or (-1, -1)], []
    for x in matrices:
        counts = scale_shape(x.shape, extents)
        rows, columns = (side or max(size, 1) for side, size in zip(extents, x.shape, strict=True))
        padding = (0, counts[1] * columns - x.shape[1], 0, counts[0] * rows - x.shape[0])
        blocks = F.pad(x, padding).reshape(counts[0], rows, counts[1], columns)
        scale = (blocks.abs().amax((1, 3)) / 448).clamp(min=2.0**-126)
        results += x * spread(1 / scale, x.shape), scale
    return tuple(results)


def _quantizing(name, block, transposed):
    return Op(
        f"quantize-{name}",
        lambda x: ours.quantize(x, E4M3, block, transposed),
        lambda x: _quantized(block, *[x, x.T][: 1 + transposed]),
        lambda draw, m, n, k: {"x": _unlike_rows(draw, m, k)},
        large=_LARGE_PRODUCTS[:1],
    )


def _narrow():
    yield _scaled("tensor", ("tensor", "tensor"))
    yield _scaled("row", ("row", "row"))
    yield _scaled("fast", ("row", "row"), fast_accum=True)
    yield _scaled("block", ("block", "block"))
    yield _scaled("group", ("block", "group"))
    yield _scaled("int8", ("row", "row"), INT8)
    yield _mixed("int4", torch.uint8)
    yield _mixed("fp8", E4M3)
    yield _quantizing("tensor", None, True)
    yield _quantizing("row", (1, -1), False)
    yield _quantizing("block", (1, 128), True)


def _ends(draw, extent):
    """Groups may be empty, and leave some of the axis over."""
    return draw.below(extent + 1, GROUPS).sort().values


def _fp8_groups(draw, m, n, k):
    case = ScaledGrouped(sizes=(m, *(GROUPS - 1) * (0,)), spare=0, n=n, k=k, extras="index")
    return case.tensors(draw.device) | {"offs": _ends(draw, m)}


def _grouped():
    def grouped(name, names, form="m", layout="rc", keywords=()):
        def make(draw, m, n, k):
            # With a ragged N too, M counts the tokens.
            sizes, rows = Size(n, m, k) if form == "n" else draw.sizes, m // 4 + 1
            index = {"index": draw.below(rows, m)} if name == "m" else {}
            fields = {"tensors": tuple(index), "ends": GROUPS * (0,), "ragged": form, "rows": rows}
            floats = _of_case(names, GroupedCase, layout=layout, **fields)
            offs = _ends(draw, getattr(sizes, form))
            return floats(replace(draw, sizes=sizes), m, n, k) | {"offs": offs} | index

        return _op("grouped_gemm", name, make, names, BF16, keywords, has_families=True, large=())

    # Padding would move the groups, so tests/gpu/test_grouped.py has the large problems.
    yield grouped("m", "a b bias", keywords=RELU)
    yield grouped("gate", "a b b_up", keywords=RELU)
    yield grouped("n", "a b", "n")
    yield grouped("k", "a b", "k", "cr")
    yield _op("grouped_gemm", "fp8", _fp8_groups, dtype=E4M3, large=())


def _sparse():
    def make(draw, m, n, k):
        places = torch.arange(k, device=draw.device) + draw.below(4, n)[:, None]
        values, meta = ours.compress_2to4(draw(n, k) * (places % 4 < 2))
        return {"values": values, "meta": meta.flatten(2), "b": draw(m, k).T, "bias": draw(n)}

    # Zeros are no valid `meta`, so tests/gpu/test_sparse.py has the large problems.
    return _op("sparse_gemm", "", make, "b bias", pack="sparse", large=())


def _images(draw, m, n, k, image=(4, 3), window=(3, 3), is_transposed=False):
    """About as much work as the product of these sizes. A batch takes the place of M."""
    (count,), channels, draw = draw.sizes.batch or [ceil(m / 4)], ceil(k / 8), draw.unbatched
    weight = draw(*((channels, n) if is_transposed else (n, channels)), *window)
    tensors = {"x": draw(count, channels, *image), "weight": weight, "bias": draw(n)}
    return {name: channels_last(x) for name, x in tensors.items()}


# PyTorch has no convolution without channels.
_Convolution = partial(Op, pack="conv", has_batches=True, may_be_empty="m", large=_LARGE_IMAGES)


def _convolution(name, make, dtype=BF16, **geometry):
    return _Convolution(
        name if dtype == BF16 else f"{name}-{_short(dtype)}",
        lambda x, **others: getattr(ours, name)(x, **others, **geometry, activation="relu"),
        lambda x, weight, bias: F.relu(getattr(F, name)(x, weight, bias, **geometry)),
        make,
        "x weight bias",
        dtype,
    )


def _quantized_convolution(bits):
    def make(draw, m, n, k):
        tensors, scale = _images(draw, m, n, k), powers_of_two(n, device=draw.device)
        return tensors | {"bias": tensors["bias"].float(), "scale": scale}

    def exact(x, weight, scale, bias):
        sums = F.conv2d(x.double(), weight.double(), padding=1)
        return (sums * scale[:, None, None] + bias[:, None, None]).round().clamp(-128, 127)

    call = partial(ours.quantized_conv2d, padding=1, bits=bits)
    return _Convolution(f"quantized_conv2d-{bits}", call, exact, make, dtype=INT8)


def _convolutions():
    yield _convolution("conv2d", _images, padding=1)
    yield _convolution("conv2d", _images, torch.float32, padding=1)
    volumes = partial(_images, image=(2, 2, 3), window=(2, 2, 2))
    yield _convolution("conv3d", volumes, padding=(1, 0, 1))
    transposed = partial(_images, is_transposed=True)
    yield _convolution("conv_transpose2d", transposed, stride=(2, 1), padding=1)
    yield from map(_quantized_convolution, (8, 4))


_BLAS3 = {"syrk": "a", "syr2k": "a b c", "symm": "a b", "trmm": "a b"}


def _blas3(name, dtype, **flags):
    large = _LARGE_UPDATES if name.startswith("syr") else _LARGE_SQUARES
    make, trained = _of_case(_BLAS3[name], Blas3Case, name, "rr"), _BLAS3[name][:3]
    fields = {"pack": "complex", "large": ()} if dtype.is_complex else {"large": large}
    return _op(name, "", make, trained, dtype, flags, has_batches=True, **fields)


# Zeros before an axis would change their results.
_Layer = partial(Op, may_be_empty="m", large=(), follows_autocast=False, tolerance=2**-6)
# So large that a row of few values, or of none, has a tame gradient.
EPS = 2**-4


def _norm(name, centers):
    def make(draw, m, n, k):
        return {"x": draw(m, k), "addend": draw(m, k), "weight": draw(k), "bias": draw(k)}

    def call(x, addend, weight, bias):
        return torch.cat(normalize(x, Norm(weight, bias, EPS, centers, 2.0), BF16, addend=addend))

    def exact(x, addend, weight, bias):
        stream = x + addend
        return torch.cat([plain_norm(stream, Norm(weight, bias, EPS, centers, 2.0)), stream])

    return _Layer(name, call, exact, make, "x addend weight bias")


def _heads(name, has_norm, interleaved):
    heads = (3, 1, 1)

    def make(draw, m, n, k):
        width = 2 * min(ceil(k / 2), 64)
        tables = {name: draw(m, width) for name in ("cos", "sin")}
        weight = {"weight": draw(width)} if has_norm else {}
        return {"packed": draw(2, m, sum(heads) * width), **tables, **weight}

    def norm(weight):
        return Norm(weight, None, EPS, False, 2.0) if has_norm else None

    def call(packed, cos, sin, weight=None):
        form = {"interleaved": interleaved, "out_dtypes": [BF16] * 3}
        sources, norms = Packed(packed, heads), [norm(weight), None]
        return torch.cat(prepare_heads(sources, cos.shape[1], norms, cos, sin, **form), 1)

    def exact(packed, cos, sin, weight=None):
        q, k, v = packed.unflatten(2, (sum(heads), cos.shape[1])).transpose(1, 2).split(heads, 1)
        turned = (plain_rope(x, cos, sin, interleaved) for x in (plain_norm(q, norm(weight)), k))
        return torch.cat([*turned, v], 1)

    return _Layer(name, call, exact, make, "packed weight" if has_norm else "packed")


def _heads_gemm():
    heads, dim = (3, 1, 1), 64
    widths = [dim * count for count in heads]

    def make(draw, m, n, k):
        vectors = {"bias": draw(sum(widths)), "gain": draw(dim)}
        tables = {name: draw(m, dim) for name in ("cos", "sin")}
        return {"x": draw(2, m, k), "weight": draw(sum(widths), k), **vectors, **tables}

    def call(x, weight, bias, gain, cos, sin):
        tensors = x, *weight.split(widths), *bias.split(widths), gain, None, cos, sin
        results = torch.ops.cutlass._heads_gemm(*tensors, EPS, 2.0, None, 0.0, dim, False, True)
        return torch.cat(results[:4], 1)

    def exact(x, weight, bias, gain, cos, sin):
        q, k, v = F.linear(x, weight, bias).unflatten(2, (-1, dim)).transpose(1, 2).split(heads, 1)
        normed = plain_norm(q, Norm(gain, None, EPS, False, 2.0))
        return torch.cat([plain_rope(normed, cos, sin), plain_rope(k, cos, sin), v, q], 1)

    return _Layer("heads_gemm", call, exact, make, may_be_empty="")


def _losses():
    def make(draw, m, n, k):
        target = draw.below(n, m).where(draw.below(4, m) > 0, -100).long()
        return {"x": draw(m, k), "weight": draw(n, k), "bias": draw(n), "target": target}

    def total(function, x, weight, bias, target):
        return function(x, weight, target.long(), linear_bias=bias, reduction="sum").repeat(1)

    def by_row(function, x, weight, bias, target):
        return torch.stack(function(x, weight, target.long(), linear_bias=bias, entropy=True))

    def exact_log_probs(x, weight, target, **keywords):
        results = eager_log_probs(x, weight, target.clamp(min=0), **keywords)
        return [y * (target >= 0) for y in results]

    pair = partial(total, ours.linear_cross_entropy), partial(total, eager_loss)
    yield _Layer("linear_cross_entropy", *pair, make, "x weight bias", tolerance=2**-5)
    log_probs = partial(ours.linear_log_probs, ignore_index=-100)
    pair = partial(by_row, log_probs), partial(by_row, exact_log_probs)
    yield _Layer("linear_log_probs", *pair, make, "x weight bias", tolerance=2**-5)


def _adapted():
    def make(draw, m, n, k):
        adapter = {"a": draw(8, k, dtype=torch.float32), "b": draw(n, 8, dtype=torch.float32)}
        return {"x": draw(m, k), "weight": draw(n, k), **adapter}

    return _Layer(
        "lora",
        lambda x, weight, a, b: project(x, Projection(weight, None, Adapter(a, b))),
        lambda x, weight, a, b: x @ (weight + b @ a).T,
        make,
        "x a b",
    )


def _restored(values, scales, block):
    """From FP8, with a scale for each `block` of a row."""
    columns = torch.arange(values.shape[1], device=values.device)
    return values.float() * (scales if block < 0 else scales[:, columns // block])


def _fp8_operands(recipe, of_tokens, of_weights):
    ops, both = torch.ops.cutlass, STRAIGHT + TRANSPOSED
    gate = "relu", "gate_first", recipe

    def hidden_of(pre):
        first, second = pre.tensor_split(2, 1)
        return first.relu() * second

    def gradients(dy, pre):
        first, second = pre.tensor_split(2, 1)
        whole = torch.cat([dy * second * (first > 0), dy * first.relu()], 1)
        return _quantized(of_tokens, whole, whole.T, hidden_of(pre).T)

    def call_gradients(dy, pre):
        results = ops._quantize_pre_gradient(dy, pre, *gate, both, True)
        return *results[:4], *results[5:]

    def make_norm(draw, m, n, k):
        return {"x": draw(m, k), "weight": draw(k)}

    def call_norm(x, weight):
        settings = EPS, False, 2.0, 1.0, BF16, recipe, False
        _, _, *straight, terms = ops._normalize_quantized(x, None, weight, None, *settings)
        forms = straight, ops._quantize_normed(x, terms, BF16, recipe)
        return [_restored(*form, of_tokens[1]) for form in forms]

    def exact_norm(x, weight):
        y = plain_norm(x, Norm(weight, None, EPS, False, 2.0))
        return y, y.T

    op = partial(_Layer, tolerance=0.0)
    yield op(
        f"quantize_tokens-{recipe}",
        lambda x: ops._quantize_tokens(x, recipe, both),
        lambda x: _quantized(of_tokens, x, x.T),
        lambda draw, m, n, k: {"x": _unlike_rows(draw, m, k)},
    )
    yield op(
        f"quantize_weights-{recipe}",
        lambda first, second: ops._quantize_weights(recipe, both, first, second),
        lambda first, second: _quantized(of_weights, x := torch.cat([first, second]), x.T),
        lambda draw, m, n, k: {"first": 4 * draw(n, k), "second": draw(m, k)},
    )
    yield op(
        f"quantize_hidden-{recipe}",
        lambda pre: ops._quantize_hidden(pre, *gate, STRAIGHT)[:2],
        lambda pre: _quantized(of_tokens, hidden_of(pre)),
        lambda draw, m, n, k: {"pre": draw(m, 2 * n)},
    )
    yield _Layer(f"quantize_normed-{recipe}", call_norm, exact_norm, make_norm, tolerance=2**-4)
    yield op(
        f"quantize_pre_gradient-{recipe}",
        call_gradients,
        gradients,
        lambda draw, m, n, k: {"dy": _unlike_rows(draw, m, n), "pre": draw(m, 2 * n)},
    )


def _fp8_experts(recipe, step):
    def make(draw, m, n, k):
        inner, width = step * ceil(n / step), 16 * ceil(k / 16)
        routing = {"ids": draw.below(GROUPS, 2 * m).view(m, 2), "weights": draw(m, 2) + 2}
        experts = {"up": draw(GROUPS, 2 * inner, width), "down": draw(GROUPS, width, inner)}
        return {"x": draw(m, width), **routing, **experts}

    def call(x, ids, weights, up, down):
        form = {"activation": "silu", "recipe": recipe}
        return torch.ops.cutlass._float8_experts(x, ids, weights, up, down, **form)

    def exact(x, ids, weights, up, down):
        gates, ups = (x @ up.mT).chunk(2, -1)
        shares = (weights * (ids == torch.arange(GROUPS)[:, None, None])).sum(-1, keepdim=True)
        return ((F.silu(gates) * ups) @ down.mT * shares).sum(0)

    return _Layer(f"fp8_experts-{recipe}", call, exact, make, "x weights up down", tolerance=2**-2)


def _layers():
    yield _norm("rms_norm", False)
    yield _norm("layer_norm", True)
    yield _heads("heads-norm", True, False)
    yield _heads("heads-interleaved", False, True)
    yield from _losses()
    yield _heads_gemm()
    yield _adapted()
    yield from _fp8_operands("row", (1, -1), (1, -1))
    yield from _fp8_operands("block", (1, 128), (128, 128))
    yield _fp8_experts("row", 16)
    yield _fp8_experts("block", 128)


OPS = [
    *_dense(),
    *_narrow(),
    *_grouped(),
    _sparse(),
    *_convolutions(),
    *(_blas3(name, dtype) for dtype in (BF16, torch.float64) for name in _BLAS3),
    _blas3("syr2k", torch.complex64, hermitian=True),
    *_layers(),
]
BY_NAME = {op.name: op for op in OPS}
