"""A head's loss. Its logits are exact in every dtype, so only later roundings need room."""

from collections.abc import Callable

import torch

import torch_cutlass
from tests.support.loss_cases import eager_log_probs, eager_loss

from .bounds import Ball, Expected
from .dense import REAL
from .problems import GRAD, Builder, Problem

LONGEST_K = 256


def cross_entropy(build: Builder) -> Problem:
    draw = build.draw
    keywords = {
        "reduction": draw.pick("reduction", ("sum", "none", "mean"), 0.6),
        "label_smoothing": draw.pick("label_smoothing", (0.0, 0.25), 0.2),
        "z_loss": draw.pick("z_loss", (0.0, 0.125), 0.2),
    }
    ignored = draw.pick("ignored", (0, 2, 9), 0.6)
    return _problem(build, torch_cutlass.linear_cross_entropy, eager_loss, keywords, ignored)


def log_probs(build: Builder) -> Problem:
    return _problem(build, torch_cutlass.linear_log_probs, eager_log_probs, {}, ignored=0)


def _problem(
    build: Builder, ours: Callable, theirs: Callable, keywords: dict, ignored: int
) -> Problem:
    """`ignored` is in tenths of the rows."""
    draw = build.draw
    dtype, (m, n, k) = draw.pick("dtype", REAL), draw.mnk()
    m, n, k = max(m, 1), max(n, 2), min(k, LONGEST_K)
    keywords["softcap"] = draw.pick("softcap", (None, 4.0), 0.25)
    keywords["logit_scale"] = draw.pick("logit_scale", (1.0, 0.5, 64.0), 0.3)
    build.add("x", build.integers("x", (m, k), -1, 1), dtype)
    build.add("linear_weight", build.integers("weight", (n, k), -1, 1) / 8, dtype)
    if draw.flag("bias"):
        build.add("linear_bias", build.integers("bias", (n,), -2, 2) / 8, dtype)
    leaves = [name for name in build.operands if not draw.flag(f"{name}.frozen", 0.2)]
    counts = build.integers("counts", (m,), 0, 9) >= ignored
    counts[0] = True
    target = build.integers("target", (m,), 0, n - 1).where(counts, -100)
    target = build.add("target", target, torch.int64, may_repeat=False).long()
    values = {name: build.operands[name].values for name in build.operands if name != "target"}
    wide = torch.promote_types(dtype, torch.float32)
    shape = (m,) if keywords.get("reduction", "none") == "none" else ()
    grad = build.add(GRAD, build.integers(GRAD, shape, -2, 2) / 64, wide) if leaves else None
    # TF32 rounds the gradient of the logits as fp16 does.
    rounding = torch.float16 if build.allows_tf32 and dtype == torch.float32 else dtype
    unit = max(torch.finfo(rounding).eps, 2**10 * torch.finfo(wide).eps)

    def expected(name: str, x: torch.Tensor, own: torch.dtype, floor: float) -> Expected:
        largest = max(floor, x.abs().max().item() if x.numel() else 0)
        return Expected(name, Ball(x.detach(), torch.full_like(x, 4 * unit * largest)), own)

    def expect() -> list[Expected]:
        tensors = {name: x.clone().requires_grad_() for name, x in values.items()}
        loss = theirs(**tensors, target=target, **keywords)
        found = torch.autograd.grad(loss, [tensors[x] for x in leaves], grad) if leaves else ()
        # A gradient may be what is left of terms of this size.
        term = keywords["logit_scale"] / 64
        pairs = zip(leaves, found, strict=True)
        gradients = (expected(f"the gradient of {name}", x, dtype, term) for name, x in pairs)
        return [expected("the loss", loss, wide, 1), *gradients]

    return Problem(
        build.operands, lambda x, **tensors: ours(x, **tensors, **keywords), expect, leaves
    )
