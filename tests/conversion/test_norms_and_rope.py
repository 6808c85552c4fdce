"""Norms and rotations are known by what they compute, and keep their values, dtypes and layouts."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.conversion.test_convert import details
from tests.support.cases import Calls, wide
from torch_cutlass import convert

WIDTH, HEAD = 32, 8


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.q, self.k, self.v = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 16), nn.Linear(WIDTH, 16)
        self.norm, self.head_norm, self.eps = nn.RMSNorm(WIDTH, 1e-5), nn.LayerNorm(HEAD), 1e-5


def pair(forward, device, dtype=torch.float32):
    theirs = type("Block", (Parts,), {"forward": forward})().to(device, dtype)
    return convert(deepcopy(theirs), replace_all=True), theirs


def run(model, *inputs):
    """The results, their gradients, and the names of the ops."""
    inputs = [x.clone().requires_grad_(x.requires_grad) for x in inputs]
    with Calls() as calls:
        outs = model(*inputs)
    outs = list(outs) if isinstance(outs, tuple) else [outs]
    weights = (torch.arange(x.numel(), device=x.device).view(x.shape).sin() for x in outs)
    loss = sum((x * w).sum() for x, w in zip(outs, weights, strict=True))
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    grads = torch.autograd.grad(loss, leaves, allow_unused=True)
    return outs + [x for x in grads if x is not None], calls.names


def assert_same(ours, theirs, *inputs, limit=1e-4):
    (actual, names), (expected, _) = run(ours, *inputs), run(theirs, *inputs)
    for x, y in zip(actual, expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert (wide(x) - wide(y)).norm() <= limit * (wide(y).norm() + 1e-2)
    return names


def rows(device, dtype=torch.float32):
    x = torch.randn(2, 5, WIDTH, device=device) * torch.logspace(-4, 2, 5, device=device)[:, None]
    return x.to(dtype).requires_grad_()


def _llama(self, x):
    dtype, x = x.dtype, x.to(torch.float32)
    return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)).to(dtype)


def _gemma(self, x):
    y = x.float() / (x.float().square().mean(dim=-1, keepdim=True) + self.eps).sqrt()
    return (y * (1.0 + self.weight.float())).type_as(x)


def _by_hand(self, x):
    centered = x - x.mean(-1, keepdim=True)
    variance = x.var(-1, keepdim=True, unbiased=False)
    return self.bias + centered / torch.sqrt(variance + 1e-3) * self.weight


NORMS = {
    "llama": (_llama, "rms_norm"),
    "gemma": (_gemma, "rms_norm"),
    "by hand": (_by_hand, "layer_norm"),
    "no weight": (
        lambda self, x: x * ((x * x).sum(-1, True) / x.shape[-1] + 1e-6) ** -0.5,
        "rms_norm",
    ),
    "module": (lambda self, x: self.norm(x + x.flip(0)), "rms_norm"),
    "weight's shape": (
        lambda self, x: F.layer_norm(x, self.weight.shape, self.weight, self.bias, 1e-5),
        "layer_norm",
    ),
    "function": (lambda self, x: F.layer_norm(x, (WIDTH,), None, self.bias, 0.1) * 3, "layer_norm"),
}
NOT_NORMS = {
    "eps outside": lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps),
    "unbiased": lambda self, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "other axis": lambda self, x: x * (x.pow(2).mean(1, keepdim=True) + 1e-5).rsqrt(),
    "no gradient": lambda self, x: x * (x.detach().pow(2).mean(-1, True) + 1e-5).rsqrt(),
    "rounded": lambda self, x: x * (x.to(torch.bfloat16).pow(2).mean(-1, True) + 1e-5).rsqrt(),
    "two axes": lambda self, x: F.layer_norm(x, (5, WIDTH)),
    "own shape": lambda self, x: F.layer_norm(x, x.shape),
    "some columns": lambda self, x: x * (x[..., :8].pow(2).mean(-1, True) + 1e-5).rsqrt(),
}


@pytest.mark.parametrize(("forward", "name"), NORMS.values(), ids=NORMS)
def test_a_norm_is_fused_in_any_spelling(forward, name, device):
    ours, theirs = pair(forward, device)
    names = assert_same(ours, theirs, rows(device))
    assert details(ours, "fused")[0].startswith(name)
    assert names.count("_normalize") == 1


@pytest.mark.parametrize("forward", NOT_NORMS.values(), ids=NOT_NORMS)
def test_what_only_looks_like_a_norm_is_left(forward, device):
    assert "_normalize" not in assert_same(*pair(forward, device), rows(device))


@pytest.mark.parametrize("forward", [_llama, _gemma, _by_hand, NORMS["module"][0]])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_a_norm_gives_the_dtype_of_its_own_code(forward, weights, autocast, device):
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        models = pair(forward, device, weights)
        assert "_normalize" in assert_same(*models, rows(device, torch.bfloat16), limit=0.03)


@pytest.mark.parametrize("forward", [_llama, _gemma])
def test_a_row_of_zeros_and_an_outlier(forward, device):
    x = torch.randn(4, WIDTH, device=device).half()
    x[0], x[1, 3] = 0, 60_000
    ours, theirs = pair(forward, device, torch.float16)
    torch.testing.assert_close(ours(x), theirs(x), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_default_eps_is_pytorchs(dtype, device):
    models = pair(lambda self, x: F.rms_norm(x, (WIDTH,), self.weight), device, dtype)
    assert "_normalize" in assert_same(*models, rows(device, dtype), limit=0.01)


def test_a_norm_that_no_longer_fits_runs_its_own_code(device):
    models = pair(_llama, device)
    for change in ({"eps": 0.5}, {"weight": nn.Parameter(torch.randn(5, 1, device=device))}):
        for model in models:
            vars(model)["eps"] = 1e-5
            setattr(model, *next(iter(deepcopy(change).items())))
        assert "_normalize" not in assert_same(*models, rows(device))


def _before(self, x, y):
    x = x + 0.25 * y
    return self.norm(x).cumsum(1), x


def _two_readers(self, x, y):
    return self.norm(x).cumsum(1) + x, _llama(self, x) * y


def _around(self, x, y):
    total = x + y
    return self.norm(total) + total


def _changed_later(self, x, y):
    x = x + y
    x += _llama(self, x).cumsum(1)
    return x


@pytest.mark.parametrize(
    ("forward", "formulas"),
    [
        (_before, ["rms_norm(x + residual)"]),
        (lambda self, x, y: y + self.norm(x), ["rms_norm(x) + residual"]),
        (_two_readers, ["rms_norm(x)", "rms_norm(x)"]),
        (_around, []),
    ],
)
@pytest.mark.parametrize("other", [(2, 5), (1, 5)], ids=["same shape", "broadcast"])
def test_the_additions_round_a_norm(forward, formulas, other, device):
    ours, theirs = pair(forward, device)
    assert details(ours, "fused")[:-2] == formulas  # The last two are its children's.
    y = torch.randn(*other, WIDTH, device=device, requires_grad=True)
    assert "_normalize" in assert_same(ours, theirs, rows(device), y)


def test_a_norms_input_may_be_changed_in_place_afterwards(device):
    x, y = rows(device, torch.bfloat16), rows(device, torch.bfloat16)
    models = pair(_changed_later, device, torch.bfloat16)
    assert "_normalize" in assert_same(*models, x, y, limit=0.03)


def test_a_norm_under_transforms_and_checkpointing(device):
    ours, theirs = pair(lambda self, x: x + _gemma(self, x.sin() * 1.5).cumsum(-1), device)
    x = torch.randn(3, WIDTH, device=device, requires_grad=True)
    for transform in (
        lambda f: torch.vmap(torch.func.jacrev(f))(x),
        lambda f: torch.func.hessian(lambda y: f(y).square().sum())(x[0]),
        lambda f: torch.autograd.grad(checkpoint(f, x, use_reentrant=False).square().sum(), x),
    ):
        torch.testing.assert_close(transform(ours), transform(theirs), rtol=1e-3, atol=1e-2)


def _halves(x, cos, sin):
    low, high = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-high, low), dim=-1) * sin


def _half_tables(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _pairs(x, cos, sin):
    y = x.float()
    return (sin * torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2) + cos * y).to(x.dtype)


def _in_part(x, cos, sin):
    return torch.cat([_halves(x[..., : cos.size(-1)], cos, sin), x[..., cos.size(-1) :]], -1)


def _backwards(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((high, -low), -1) * sin


def attention(rotate, has_norm=False):
    def forward(self, x, cos, sin):
        sizes = (*x.shape[:-1], -1, HEAD)
        q, k = self.q(x).view(sizes), self.k(x).view(*sizes)
        if has_norm:
            q, k = self.head_norm(q), self.head_norm(k)
        v = self.v(x).reshape(sizes).permute(0, 2, 1, 3)
        return rotate(q.transpose(1, 2), cos, sin), rotate(k.transpose(1, 2), cos, sin), v

    return forward


def tables(columns, device, shape=(1, 1, 5)):
    return [torch.randn(*shape, columns, device=device) for _ in range(2)]


@pytest.mark.parametrize(
    ("rotate", "columns"), [(_halves, 8), (_half_tables, 4), (_pairs, 8), (_in_part, 4)]
)
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("skipped", [[], ["qkv"]], ids=["merged", "apart"])
def test_q_k_and_v_reach_their_heads_in_one_kernel(rotate, columns, has_norm, skipped, device):
    ours, theirs = pair(attention(rotate, has_norm), device)
    convert(ours, replace_all=True, skip_fusions=skipped)
    inputs = torch.randn(2, 5, WIDTH, device=device, requires_grad=True), *tables(columns, device)
    names = assert_same(ours, theirs, *inputs)
    assert names.count("_prepare_heads") == 1
    assert not {"mul", "_normalize", "native_layer_norm"} & set(names)
    assert ("rope(q), rope(k)" in details(ours, "fused")) == (bool(skipped) and not has_norm)
    for x, y in zip(ours(*inputs), theirs(*inputs), strict=True):
        assert x.is_contiguous() or not y.is_contiguous()
        x.mul_(2).sum().backward(retain_graph=True)


def tokens_first(rotate, has_norm=False):
    def forward(self, x, cos, sin):
        sizes = (*x.shape[:-1], -1, HEAD)
        q, k = self.q(x).view(sizes), self.k(x).view(sizes)
        if has_norm:
            q, k = self.head_norm(q), self.head_norm(k)
        return rotate(q, cos, sin), rotate(k, cos, sin)

    return forward


@pytest.mark.parametrize(
    ("rotate", "columns"), [(_halves, 8), (_half_tables, 4), (_pairs, 8), (_in_part, 4)]
)
@pytest.mark.parametrize("has_norm", [False, True])
def test_rope_with_the_tokens_before_the_heads(rotate, columns, has_norm, device):
    ours, theirs = pair(tokens_first(rotate, has_norm), device)
    # Also as many tokens as q or k has heads, and one.
    for tokens, shape in (5, (2, 5, 1)), (4, (1, 4, 1)), (2, (2, 1)), (1, (2, 1, 1)), (3, (1,)):
        x = torch.randn(2, tokens, WIDTH, device=device, requires_grad=True)
        inputs = x, *tables(columns, device, shape)
        names = assert_same(ours, theirs, *inputs)
        assert names.count("_prepare_heads") == 1
        assert not {"mul", "_normalize", "native_layer_norm"} & set(names)
        for result in ours(*inputs):
            result.view(-1).mul_(2).sum().backward(retain_graph=True)


@pytest.mark.parametrize("rotate", [_halves, _pairs])
@pytest.mark.parametrize("shape", [(5, 1), (3,), (5, 3)], ids=["tokens", "heads", "both"])
def test_the_tables_say_which_axis_has_the_tokens(rotate, shape, device):
    ours, theirs = pair(lambda self, x, cos, sin: rotate(x, cos, sin), device)
    x = torch.randn(2, 3, 5, HEAD, device=device).transpose(1, 2).requires_grad_()
    inputs = x, *tables(HEAD, device, shape)
    assert ("_prepare_heads" in assert_same(ours, theirs, *inputs)) == (shape != (5, 3))
    assert ours(*inputs).stride() == theirs(*inputs).stride()


@pytest.mark.gpu
@pytest.mark.parametrize("is_training", [False, True])
def test_q_k_and_v_are_merged_only_in_training(is_training):
    ours, theirs = pair(attention(_halves), "cuda")
    x = torch.randn(64, 5, WIDTH, device="cuda").bfloat16()
    inputs = x, *(table.bfloat16() for table in tables(8, "cuda"))
    convert(ours.bfloat16())
    with Calls() as calls, torch.set_grad_enabled(is_training):
        results = ours(*inputs)
    assert calls.names.count("linear") == (1 if is_training else 3)
    exact = theirs.bfloat16().double()(*(y.double() for y in inputs))
    for actual, expected in zip(results, exact, strict=True):
        assert (actual - expected).norm() <= 2**-7 * expected.norm()


@pytest.mark.parametrize(
    ("rotate", "columns", "shape", "learned"),
    [
        (_backwards, 8, (1, 1, 5), False),
        (_halves, 8, (1, 1, 5), True),
        (_halves, 1, (1, 1, 5), False),
        (_halves, 8, (2, 1, 1), False),
        (_halves, 8, (5,), False),
    ],
)
def test_other_rotations_and_tables(rotate, columns, shape, learned, device):
    cos, sin = (x.requires_grad_(learned) for x in tables(columns, device, shape))
    x = torch.randn(2, 5, WIDTH, device=device, requires_grad=True)
    assert_same(*pair(attention(rotate), device), x, cos, sin)


def _regrouped(self, x):
    q = self.q(x).view(5, 2, -1, HEAD).transpose(1, 2)
    return (
        q,
        self.k(x).view(5, 2, -1, HEAD).transpose(1, 2),
        self.v(x).view(5, 2, -1, 4).transpose(1, 2),
    )


def test_views_that_do_more_than_cut_heads(device):
    assert_same(*pair(_regrouped, device), rows(device))
