"""`epilogue(fn)` against `fn` itself in FP64: values, types and gradients, for each spelling."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.emulator.epilogue_op import EmulatedEpilogues
from tests.support.epilogue_cases import BUILT, check, operands
from torch_cutlass import epilogue
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.frontend.plans import kernels_for

F64, BF16 = torch.float64, torch.bfloat16


def in_place(z, x):
    y = z * 2
    alias = y.to(y.dtype)
    y += x
    alias.sub_(x, alpha=3).masked_fill_(x > 0, 1)
    z *= 2
    return F.relu(y, inplace=True) + z


UNARY = "abs neg relu sigmoid tanh erf sin cos tan sinh cosh expm1 exp exp2 square sign sgn"
UNARY += " floor ceil round trunc frac reciprocal nan_to_num clone contiguous"
MODULES = "ReLU ReLU6 GELU SiLU Mish ELU CELU SELU LeakyReLU Softplus Softsign Tanhshrink Hardtanh"
MODULES += " Hardswish Hardsigmoid Hardshrink Softshrink LogSigmoid Identity"
SPELLINGS = {
    **{x: lambda z, _, name=x: getattr(z, name)() for x in UNARY.split()},
    **{x: lambda z, _, f=getattr(torch.nn, x)(): f(z) for x in MODULES.split()},  # noqa: B008
    **{
        x: lambda z, _, name=x: getattr(torch, name)(z.abs() + 1)
        for x in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt")
    },
    "operators": lambda z, x: (1 - z) * (2 + x) / (3 + z * z) - 2 / (1 + abs(x)) + (-z) * +x,
    "powers": lambda z, x: z**4 + z**3 + 2**z + (z * z + 1) ** x + (z.abs() + 1) ** -2 + z**0,
    "roots": lambda z, x: (z * z + 1) ** 0.5 + (z * z + 1) ** -0.5 + (z * z + 1).pow(1.7),
    "keywords": lambda z, x: torch.add(input=z, other=x, alpha=2) + F.gelu(z, approximate="tanh"),
    "parameters": lambda z, x: F.softplus(z, 2, 3) + F.elu(z, 0.3) + F.threshold(z, 1, -2),
    "extremes": lambda z, x: torch.maximum(z, x) + 2 * z.minimum(x) + 4 * torch.max(z, x),
    "clamps": lambda z, x: z.clamp(-1.1, 2.1) + z.clamp_min(x + 0.1) + torch.clip(x, max=z + 0.1),
    "selections": lambda z, x: torch.where(z > x, z, 0.5) + z.masked_fill((x <= 0) & ~(z == 1), 2),
    "logic": lambda z, x: z * ((z != x) ^ (z >= 1) | z.isnan()) + torch.where(x < 0, 1, -1),
    "ternaries": lambda z, x: z.lerp(x, 0.3) + x.lerp(z, z) + z.addcmul(x, z, value=2),
    "quotients": lambda z, x: z.addcdiv(x, z * z + 1) + torch.logaddexp(z, x),
    "constants": lambda z, x: torch.ones_like(z) - torch.full_like(x, 3) * z + z.new_ones(z.shape),
    "shapes": lambda z, x: z / z.shape[-1] + x.size(0) * (x * 2).ndim + len(z * x) + z.numel(),
    "numpy": lambda z, x: np.float32(2) * z + np.int64(3),
    "devices": lambda z, x: z.to(z.device, x.dtype).to("cpu") + x.type_as(z) + x.to(z),
    "straight through": lambda z, x: z + (z.round() - z).detach() * x,
    "dropout in eval": lambda z, x: F.dropout(z, 0.5, training=False),
    "in place": in_place,
    "overflow not taken": lambda z, x: F.softplus(z * 1000) + F.elu(z * 1000),
    "sums": lambda z, x: (z.sum(-1), (z * x).sum(0, keepdim=True), torch.sum(z), z.sum(axis=1)),
    "means": lambda z, x: [z.mean(dim=1, keepdim=True).square(), z.mean(0), (z * x).mean()],
    "maxima": lambda z, x: (z.amax(-1), z.amin(0), (z + x).max(), z.abs().amax(1, True)),
    "first of ties": lambda z, x: (z.max(1).values, (z * x).min(0, True)[0], z.clamp(-1, 1).amin()),
    "pairs after": lambda z, x: z.sum(1).max(0).values * next(iter(z.mean(0).sort())),
    "any op before": lambda z, x: z * x.softmax(0) + (x * 2).norm(dim=0) - x.sort(0).values.atan(),
    "same shapes": lambda z, x: z.view_as(x) * x.data + (x[0] * 2).expand_as(x + 1).sum(0),
    "after": lambda z, x: (z.square().mean(-1) + 1).rsqrt().to(z.sum(0).dtype) * x[:, 0].exp(),
    "before": lambda z, x: z * (1 + x).mean(0) + x.T[0].exp().unsqueeze(1) + x.max(0).values,
    "counts": lambda z, x: (z, (z > x).sum(-1), (z > 0).long(), (z > 0).amax(0)),
    "bytes": lambda z, x: (z, (z * 1.3).to(torch.int8), x * 2, z),
    "detached infinity": lambda z, x: (z * x, z.abs().log().detach().clamp_min(0)),
}


def leaves(*tensors):
    return [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]


def trained(function, tensors, used=None):
    tensors = leaves(*tensors)
    results = function(*tensors)
    listed = [results] if isinstance(results, torch.Tensor) else list(results)
    generator = torch.Generator().manual_seed(0)
    terms = [
        x * torch.randn(x.shape, generator=generator) for x in listed[:used] if x.requires_grad
    ]
    trainable = [x for x in tensors if x.requires_grad]
    grads = torch.autograd.grad(sum(x.sum() for x in terms), trainable, materialize_grads=True)
    return results, grads


def assert_same(fn, a, b, *tensors, used=None):
    got = trained(epilogue(fn), (a, b, *tensors), used)
    wanted = trained(lambda a, b, *rest: fn(a @ b, *rest), (a, b, *tensors), used)
    assert type(got[0]) is type(wanted[0])
    # The slope of PyTorch's hardsigmoid is an FP32 number.
    torch.testing.assert_close(got, wanted, rtol=1e-7, atol=1e-10)


def halves(*shape):
    """They fall on kinks and ties."""
    return torch.randint(-3, 4, shape, dtype=F64) / 2


@pytest.mark.parametrize("name", SPELLINGS)
def test_values_and_gradients_are_those_of_the_function(name):
    # A reciprocal has no gradient at zero.
    a, b = (x + 0.01 * (name == "reciprocal") for x in (2 * halves(24, 2), halves(2, 10)))
    assert_same(SPELLINGS[name], a, b, halves(24, 10))


@pytest.mark.parametrize(
    "shape", [(), (1,), (6,), (1, 6), (5, 1), (5, 6), (3, 1, 1), (3, 1, 6), (3, 5, 1)]
)
@pytest.mark.parametrize("b_batch", [(), (3,)])
def test_tensors_broadcast_against_leading_axes(shape, b_batch):
    def fn(z, x):
        y = (z * x).tanh()
        return y, y.sum((0, 1)), y.mean((1, 2), keepdim=True), y.amax(-1)

    assert_same(fn, halves(3, 5, 4), halves(*b_batch, 4, 6), halves(*shape))


@pytest.mark.parametrize(("rows", "n", "k"), [((), 3, 2), ((1,), 1, 2), ((0,), 3, 2), ((2,), 3, 0)])
def test_vectors_and_empty_axes(rows, n, k):
    def fn(z, x):
        return z * x + x, (z + x).sum(-1)

    assert_same(fn, halves(*rows, k), halves(k, n), halves(n))


def test_an_unused_result_with_an_infinite_slope_spoils_no_gradient():
    assert_same(lambda z: (z * 2, z.abs().sqrt(), z.amax(1)), halves(9, 1), halves(1, 9), used=1)


def tied(z):
    largest, _ = z.max(1)
    return largest, torch.min(z, dim=0, keepdim=True).values, z.amax()


def test_ties_get_the_gradient_that_pytorch_gives_them(monkeypatch):
    a, b = halves(24, 8).sign().float(), halves(8, 16).sign().float()
    wanted = trained(lambda a, b: tied(a @ b), (a, b))
    with EmulatedEpilogues(monkeypatch, Manifest(ops=["gemm"])):
        torch.testing.assert_close(trained(epilogue(tied), (a, b)), wanted)
    functions = epilogue(tied), lambda a, b: tied(a @ b)
    torch.testing.assert_close(*(torch.func.jacfwd(f)(a[:4], b) for f in functions))
    with torch.no_grad():
        torch.testing.assert_close(epilogue(tied)(a, b), wanted[0])


def test_what_no_gradient_reaches_gets_none():
    def fn(z, mask, fixed, aside):
        return z * (mask > 0) + fixed.detach(), z * aside, (z > 0).float(), z.char().float()

    a, b, *tensors = leaves(halves(5, 3), halves(3, 4), halves(4), halves(4), halves(4))
    results = epilogue(fn)(a, b, *tensors)
    assert [x.requires_grad for x in results] == [True, True, False, False]
    results[0].sum().backward()
    assert [x.grad for x in tensors] == [None] * 3
    torch.testing.assert_close(a.grad, ((tensors[0] > 0) * b).sum(1).expand(5, 3))


def test_masks_and_indices():
    def fn(z, mask, target):
        is_target = torch.arange(z.shape[1], device=z.device) == target[:, None]
        z = z * F.one_hot(target.long(), 4).bool() - (target[:, None] - mask.long()).abs().to(z)
        return (z * is_target).sum(1), z.masked_fill(mask, -1) * (target.unsqueeze(1) >= 2)

    assert_same(fn, halves(5, 3), halves(3, 4), halves(5, 4) > 0, torch.randint(4, (5,)).int())


def test_captured_tensors_get_gradients():
    slope, scale = torch.nn.PReLU(4, dtype=F64), halves(5, 1).requires_grad_()

    def fn(z):
        return scale * slope(z) + scale.add(z) / torch.tensor(3.0)

    a, b = halves(5, 3), halves(3, 4)
    got, wanted = (
        torch.autograd.grad(y.square().sum(), [scale, slope.weight])
        for y in (epilogue(fn)(a, b), fn(a @ b))
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_types_are_promoted_and_rounded_as_in_pytorch(dtype):
    def fn(z, x, scalar):
        y = (z.to(x.dtype) * x + 0.1) * scalar
        return y, y.float() / 4, (z.to(x.dtype) > 0.1) | (x == 0.1), z.to(torch.float8_e4m3fn)

    a, b = halves(30, 4).to(dtype), (halves(4, 20) / 5).to(dtype)
    x, scalar = (halves(30, 20) / 5).to(dtype), torch.tensor(0.75, dtype=F64)
    got, wanted = epilogue(fn)(a, b, x, scalar), fn(a.float() @ b.float(), x, scalar)
    assert [y.dtype for y in got] == [y.dtype for y in wanted]
    # PyTorch adds a Python number unrounded on CUDA, and rounds it first on the CPU.
    exact = (((a.float() @ b.float()).to(dtype) * x).float() + 0.1).to(dtype) * 0.75
    assert torch.equal(got[0], exact)
    assert torch.equal(got[1], exact.float() / 4)
    assert all(torch.equal(x.float(), y.float()) for x, y in zip(got[2:], wanted[2:], strict=True))


@pytest.mark.parametrize("factor", [1e6, 1e-10])
def test_a_gradient_beside_fp16_operands_keeps_its_range(factor):
    a, b = leaves(
        torch.ones(2, 2).half(), torch.full((2, 2), 2.0 ** (-10 if factor > 1 else 14)).half()
    )
    (grad,) = torch.autograd.grad(epilogue(lambda z: z * factor)(a, b).sum(), a)
    assert torch.equal(grad, (b.double().sum(1) * factor).half().expand(2, 2))


@pytest.mark.parametrize("name", BUILT)
@pytest.mark.parametrize("rows", [5, 200])
def test_the_plans_give_the_values_and_the_gradients(name, rows, monkeypatch):
    fused, (a, b, *tensors) = BUILT[name].fused, operands(name, rows, 136, 32, "cpu")
    own = kernels_for(fused._call(a, b, tensors, {}, prefers_built=False)[0].epilogue, 90, a, b)
    with EmulatedEpilogues(monkeypatch, [*Manifest(ops=["gemm"]), *own]) as gpu:
        check(name, a, b, *tensors)
    forward, backward = gpu.plans[:2]
    assert forward.spec in own
    assert {step.entry for step in backward.steps} == {"finish"}
