"""A head's operands, and its loss as PyTorch computes it."""

from functools import partial

import torch
import torch.nn.functional as F

from torch_cutlass import linear_cross_entropy
from torch_cutlass.ops.loss import linear_softmax
from torch_cutlass.ops.loss.heads import can_fuse


def head_operands(
    tokens=70, classes=203, features=32, *, dtype=torch.float64, device="cpu", gain=2
):
    """x, the weight, the bias and the targets, of which a third are ignored."""
    x, weight = torch.randn(tokens, features), torch.randn(classes, features) * gain / features**0.5
    target = torch.randint(classes, (tokens,)).where(torch.rand(tokens) > 1 / 3, -100)
    floats = (each.to(device, dtype) for each in (x, weight, torch.randn(classes)))
    return *floats, target.to(device)


def use_short_chunks(monkeypatch, rows):
    monkeypatch.setattr(linear_softmax, "chunk_rows", lambda *_: rows)


def eager_logits(x, weight, bias, softcap=None, logit_scale=1.0):
    logits = F.linear(x, weight, bias)
    logits = logits if logit_scale == 1 else logits * logit_scale
    logits = logits if softcap is None else (logits / softcap).tanh() * softcap
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def eager_loss(x, linear_weight, target, *, linear_bias=None, weight=None, z_loss=0.0, **keywords):
    shaping = {name: keywords.pop(name) for name in ("softcap", "logit_scale") if name in keywords}
    logits = eager_logits(x, linear_weight, linear_bias, **shaping).flatten(0, -2)
    weight, flat = weight if weight is None else weight.to(logits.dtype), target.flatten()
    loss = F.cross_entropy(logits, flat, weight, **keywords)
    if z_loss:
        squares = logits.logsumexp(1, keepdim=True).square().expand_as(logits)
        keywords.pop("label_smoothing", None)
        loss = loss - z_loss * F.nll_loss(squares, flat, weight, **keywords)
    return loss.view(target.shape) if loss.dim() else loss


def eager_log_probs(x, linear_weight, target, *, linear_bias=None, entropy=False, **shaping):
    log_probs = eager_logits(x, linear_weight, linear_bias, **shaping).log_softmax(-1)
    picked = log_probs.gather(-1, target[..., None])[..., 0]
    return (picked, -(log_probs.exp() * log_probs).sum(-1)) if entropy else picked


def with_gradients(function, x, linear_weight, bias, target, pull=0.7, **keywords):
    """The results, and the gradients of a sum that weighs each of their elements differently."""
    leaves = [
        each.detach().requires_grad_() for each in (x, linear_weight, bias) if each is not None
    ]
    bias = None if bias is None else leaves[2]
    results = function(*leaves[:2], target, linear_bias=bias, **keywords)
    results = list(results) if isinstance(results, tuple) else [results]
    ramps = (torch.arange(i, i + y.numel(), device=y.device).cos() for i, y in enumerate(results))
    total = sum((y.flatten() * ramp).sum() for y, ramp in zip(results, ramps, strict=True))
    return [*(y.detach() for y in results), *torch.autograd.grad(total * pull, leaves)]


def assert_within_twice_eager(ours, theirs, *tensors, compared=slice(None), **keywords):
    """Against float64. A lone number may be right by luck, so FP32's own error is allowed too."""
    wide = [x if x is None or not x.is_floating_point() else x.double() for x in tensors]
    exact = with_gradients(theirs, *wide, **keywords)
    found, eager = (with_gradients(f, *tensors, **keywords) for f in (ours, theirs))
    for index, (x, y, z) in list(enumerate(zip(found, eager, exact, strict=True)))[compared]:
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        floor = z.norm() * {torch.float64: 1e-13}.get(tensors[0].dtype, 2e-6)
        error, allowed = (x - z).norm(), 2 * (y - z).norm() + floor
        assert error <= allowed, f"result {index} errs by {error}, and may by {allowed}"


def check_loss(x, linear_weight, bias, target, **keywords):
    """Where we round the logits as eager does, chance decides whose total errs less.

    There the rows' losses are held to twice eager's error, and the total to their sum.
    """
    check = partial(assert_within_twice_eager, linear_cross_entropy, eager_loss)
    tensors, reduction = (x, linear_weight, bias, target), keywords.get("reduction", "mean")
    is_cast = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
    is_fused = can_fuse(x.new_empty(0, dtype=dtype)) and not keywords.get("label_smoothing")
    if reduction == "none" or dtype.itemsize > 2 or is_fused:
        return check(*tensors, **keywords)
    check(*tensors, compared=slice(1, None), **keywords)
    by_row = keywords | {"reduction": "none"}
    check(*tensors, compared=slice(1), **by_row)
    total, rows = (
        with_gradients(linear_cross_entropy, *tensors, **k)[0] for k in (keywords, by_row)
    )
    counted, class_weight = (
        target[target != keywords.get("ignore_index", -100)],
        keywords.get("weight"),
    )
    divisor = len(counted) if class_weight is None else class_weight[counted].double().sum()
    expected = rows.double().sum() / (divisor if reduction == "mean" else 1)
    return torch.testing.assert_close(total, expected.float(), rtol=2e-6, atol=0)
