"""`linear_cross_entropy` and `linear_log_probs`, against PyTorch's ops in float64."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_cutlass
from tests.support.loss_cases import (
    assert_within_twice_eager,
    check_loss,
    eager_log_probs,
    eager_loss,
    head_operands,
    use_short_chunks,
    with_gradients,
)
from torch_cutlass import linear_cross_entropy, linear_log_probs
from torch_cutlass.ops.loss.derivatives import LIKELY_SUM, Loss
from torch_cutlass.ops.loss.linear_softmax import LINEAR_SOFTMAX, chunk_rows
from torch_cutlass.ops.loss.softmax import Settings

BF16, FP16 = torch.bfloat16, torch.float16
DTYPES = [BF16, FP16, torch.float32, torch.float64]
OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "capped": {"softcap": 3.0, "logit_scale": 1.5},
    "negated": {"logit_scale": -0.5, "ignore_index": -100},
    "z": {"z_loss": 0.05, "weight": True},
    "smoothed": {"label_smoothing": 0.2},
    "all": {"label_smoothing": 0.1, "weight": True, "softcap": 4.0, "z_loss": 0.01},
    "all unreduced": {"label_smoothing": 0.1, "weight": True, "z_loss": 0.01, "reduction": "none"},
}
check_log_probs = partial(assert_within_twice_eager, linear_log_probs, eager_log_probs)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_loss_and_its_gradients(device, dtype, options, monkeypatch):
    keywords = dict(OPTIONS[options])
    if "weight" in keywords:
        keywords["weight"] = torch.rand(203, device=device).masked_fill(
            torch.rand(203, device=device) < 0.1, 0
        )
    x, weight, bias, target = head_operands(900, dtype=dtype, device=device)
    for rows, own_bias in ((1024, None), (320, bias), (128, bias)):
        use_short_chunks(monkeypatch, rows)
        check_loss(x.view(9, 100, -1), weight, own_bias, target.view(9, 100), pull=700, **keywords)


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_log_probs_and_their_gradients(device, dtype, entropy, monkeypatch):
    x, weight, bias, target = head_operands(600, dtype=dtype, device=device)
    use_short_chunks(monkeypatch, 320)
    check_log_probs(x, weight, None, target.abs(), entropy=entropy)
    check_log_probs(x, weight, bias, target.abs(), entropy=entropy, softcap=5.0, logit_scale=2.0)


def test_an_entropy_that_is_only_read_and_one_that_is_the_loss(device):
    x, weight, bias, target = head_operands(dtype=BF16, device=device)
    for pick in (lambda p, h: (p, h.detach()), lambda p, h: (h,)):
        ours, theirs = (
            lambda *args, f=f, pick=pick, **more: pick(*f(*args, entropy=True, **more))
            for f in (linear_log_probs, eager_log_probs)
        )
        assert_within_twice_eager(ours, theirs, x, weight, bias, target.abs())
    ignored = linear_log_probs(x, weight, target, entropy=True, ignore_index=-100)
    whole = linear_log_probs(x, weight, target.abs(), entropy=True)
    torch.testing.assert_close(ignored, tuple(y * (target >= 0) for y in whole))


@pytest.mark.parametrize("chunks", [1, 4, 16])
def test_a_fresh_head_errs_little_where_eager_has_only_one_rounding(device, chunks, monkeypatch):
    """Its logits are small, and the mean is over a power of two."""
    x, weight, _, _ = head_operands(1024, 2000, dtype=BF16, device=device, gain=0.1)
    use_short_chunks(monkeypatch, 1024 // chunks)
    target = torch.randint(2000, (1024,), device=device)
    check_loss(x, weight, None, target, pull=1)
    check_loss(x, weight, None, target, pull=1 / 3)


@pytest.mark.parametrize("lead", [30, 100, 1000])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_logit_far_above_or_below_the_targets(device, dtype, lead, monkeypatch):
    x, weight, _, target = head_operands(600, dtype=dtype, device=device)
    use_short_chunks(monkeypatch, 320)
    x[:, 0], weight[:, 0], weight[7, 0] = 0, 0, 4
    x[400::3, 0], target[400::6] = lead / 4, 7
    check_loss(x, weight, None, target, reduction="sum")
    check_log_probs(x, weight, None, target.abs(), entropy=True)
    with torch.no_grad():
        found = linear_log_probs(x, weight, target.abs(), entropy=True)
    exact = eager_log_probs(x.double(), weight.double(), target.abs(), entropy=True)
    torch.testing.assert_close(found, exact, check_dtype=False, rtol=2e-3, atol=2e-2)


def test_a_confident_row_keeps_its_tiny_loss(device):
    _, weight, _, _ = head_operands(dtype=BF16, device=device)
    x, target = weight[:50] * 16, torch.arange(50, device=device)
    logits = x.double() @ weight.double().T
    exact = (logits - logits.diagonal()[:, None]).exp().fill_diagonal_(0).sum(1).log1p()
    assert exact.min() < 1e-12
    found = linear_cross_entropy(x, weight, target, reduction="none")
    torch.testing.assert_close(found.double(), exact, rtol=1e-3, atol=1e-29)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_classes_that_a_bias_rules_out(device, dtype):
    x, weight, bias, target = head_operands(600, dtype=dtype, device=device)
    bias[150:], bias[3] = -torch.inf, 95
    check_loss(x, weight, bias, target.clamp(max=149))
    entropy = linear_log_probs(x, weight, target.abs(), linear_bias=bias, entropy=True)[1]
    assert entropy[target.abs() < 150].isfinite().all()


@pytest.mark.parametrize("tokens", [0, 1, 600])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_no_row_counts(device, dtype, tokens):
    x, weight, bias, target = head_operands(tokens, dtype=dtype, device=device)
    for reduction in ("mean", "sum", "none"):
        arguments = x, weight, bias, target.fill_(-100)
        found, eager = (
            with_gradients(f, *arguments, reduction=reduction)
            for f in (linear_cross_entropy, eager_loss)
        )
        torch.testing.assert_close(found, eager, equal_nan=True, rtol=0, atol=0)


def test_a_nan_reaches_only_its_own_row_and_an_ignored_one_none(device):
    x, weight, _, target = head_operands(dtype=BF16, device=device)
    target[:2] = torch.tensor([-100, 5])
    x[0] = torch.nan
    assert all(
        y.isfinite().all() for y in with_gradients(linear_cross_entropy, x, weight, None, target)
    )
    x[1] = torch.nan
    loss, grad_x, _ = with_gradients(
        linear_cross_entropy, x, weight, None, target, reduction="none"
    )
    assert loss.isnan().nonzero().tolist() == grad_x.isnan().any(1).nonzero().tolist() == [[1]]


def test_any_strides_one_row_one_class_and_other_indices(device):
    x, weight, bias, target = head_operands(dtype=BF16, device=device, features=35)
    check_loss(x.T.contiguous().T, weight.T.contiguous().T, bias, target)
    check_loss(x[::2, 1:], weight[:, 1:], bias, target[::2].abs(), ignore_index=100)
    one = linear_cross_entropy(x[3], weight, target[3].abs().int(), reduction="none")
    assert one.shape == ()
    torch.testing.assert_close(one, eager_loss(x[3:4].float(), weight.float(), target[3:4].abs()))
    results = with_gradients(linear_cross_entropy, x, weight[:1], None, target * 0)
    assert all(y.abs().max() < 1e-20 for y in results)


def test_probabilities_and_further_axes_are_as_in_pytorch():
    x, weight, bias, _ = head_operands(5, 12, 4)
    soft = torch.rand(5, 12, dtype=torch.float64).softmax(1)
    expected = F.cross_entropy(F.linear(x, weight), soft, label_smoothing=0.1)
    torch.testing.assert_close(linear_cross_entropy(x, weight, soft, label_smoothing=0.1), expected)
    module = torch_cutlass.nn.LinearCrossEntropyLoss(4, 6, out_features=(2,), bias=True).double()
    module.load_state_dict({"linear.weight": weight, "linear.bias": bias})
    target = torch.randint(6, (5, 2))
    expected = F.cross_entropy(F.linear(x, weight, bias).view(5, 6, 2), target)
    torch.testing.assert_close(module(x, target), expected)


def test_the_module_passes_its_settings_on():
    x, _, _, target = head_operands(dtype=torch.float32)
    keywords = OPTIONS["all"] | {"weight": torch.rand(203), "reduction": "sum", "logit_scale": 2.0}
    module = torch_cutlass.nn.LinearCrossEntropyLoss(32, 203, bias=True, **keywords)
    expected = eager_loss(
        x, module.linear.weight, target, linear_bias=module.linear.bias, **keywords
    )
    torch.testing.assert_close(module(x, target), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_under_autocast_an_fp32_weight_has_an_unrounded_gradient(device, dtype):
    x, weight, bias, target = head_operands(dtype=torch.float32, device=device)
    with torch.autocast(device, dtype):
        check_loss(x, weight, bias, target, pull=1024)
        check_loss(x, weight, bias, target, reduction="none")
        grad = with_gradients(linear_cross_entropy, x, weight, bias, target, pull=1)[2]
    assert grad.dtype == torch.float32
    assert (grad != grad.to(dtype)).float().mean() > 0.9


def test_a_loss_scale_saves_fp16_gradients_that_would_underflow(device):
    x, weight, _, target = head_operands(4000, dtype=FP16, device=device)
    check_loss(x / 256, weight, None, target, pull=65536)


@pytest.mark.parametrize(
    ("reduction", "trains", "products"),
    [("mean", "xw", 3), ("mean", "x", 2), ("sum", "", 1), ("none", "x", 2), ("none", "xw", 4)],
)
def test_how_many_products_it_takes(reduction, trains, products):
    x, weight, _, target = head_operands()
    x.requires_grad_("x" in trains), weight.requires_grad_("w" in trains)
    with FlopCounterMode(display=False) as counter:
        loss = linear_cross_entropy(x, weight, target, reduction=reduction)
        if trains:
            loss.sum().backward()
    assert counter.get_total_flops() == products * 2 * x.numel() * len(weight)


@pytest.mark.parametrize(("step", "products"), [(0, 3), (1, 5)])
def test_rows_that_are_likely_to_be_summed_may_not_be(step, products):
    x, weight, bias, target = head_operands()
    leaves = [y.requires_grad_() for y in (x, weight, bias)]
    pull, settings = 0.3 + step * torch.rand(70).double(), Settings(-100, classes=203)
    with patch.object(Loss, "sweep", autospec=True, side_effect=Loss.sweep) as sweep:
        (losses,) = Loss(*leaves, target, None, None, None, LIKELY_SUM, settings).results()
        found = torch.autograd.grad(losses, leaves, pull)
    expected = eager_loss(x, weight, target, linear_bias=bias, reduction="none")
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, pull))
    assert sum(1 + sum(call.args[1][:2]) for call in sweep.call_args_list) == products


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward_pass_and_checkpointing(device, reduction):
    x, weight, bias, target = head_operands(device=device)
    leaves = [y.requires_grad_() for y in (x, weight, bias)]
    keywords = {"linear_bias": bias, "reduction": reduction}
    expected = torch.autograd.grad(eager_loss(x, weight, target, **keywords).sum(), leaves)
    for run in (
        linear_cross_entropy,
        partial(checkpoint, linear_cross_entropy, use_reentrant=False),
    ):
        loss = run(x, weight, target, **keywords).sum()
        found = [torch.autograd.grad(loss * k, leaves, retain_graph=True) for k in (2, 3)]
        torch.testing.assert_close(found, [[y * k for y in expected] for k in (2, 3)])


def test_other_derivatives_and_transforms():
    x, weight, bias, target = head_operands(4, 5, 3)
    leaves = [y.requires_grad_() for y in (x, weight, bias)]

    def both(x, weight, bias):
        loss = linear_cross_entropy(x, weight, target, linear_bias=bias, softcap=2.0, z_loss=0.1)
        return loss, *linear_log_probs(x @ weight[:3], weight, target.clamp(min=0), entropy=True)

    assert torch.autograd.gradcheck(both, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(both, leaves, fast_mode=True)
    rows = torch.vmap(linear_log_probs, (0, None, 0))(x, weight, target.clamp(min=0))
    with torch.inference_mode():
        torch.testing.assert_close(linear_log_probs(x, weight, target.clamp(min=0)), rows)
    by_row = (
        torch.func.vmap(torch.func.grad(partial(f, reduction="sum"), 1), (0, None, 0))
        for f in (linear_cross_entropy, eager_loss)
    )
    torch.testing.assert_close(*(f(x[:, None], weight, target[:, None]) for f in by_row))


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_it_compiles_once_for_any_number_of_tokens(device, dtype):
    def both(x, weight, target, linear_bias):
        loss = linear_cross_entropy(x, weight, target, linear_bias=linear_bias, softcap=9.0)
        return loss, *linear_log_probs(x, weight, target.abs(), entropy=True)

    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(both, backend=backend, fullgraph=True, dynamic=True)
    for stance, tokens in (("default", 70), ("fail_on_recompile", 300)):
        tensors = head_operands(tokens, dtype=dtype, device=device)
        with torch.compiler.set_stance(stance):
            found = with_gradients(compiled, *tensors)
        for x, y in zip(found, with_gradients(both, *tensors), strict=True):
            assert (x - y).norm() <= 0.01 * y.norm()


def test_it_exports_and_its_fake_results_are_the_real_ones():
    x, weight, bias, target = head_operands(dtype=BF16)
    module = torch_cutlass.nn.LinearCrossEntropyLoss(32, 203, dtype=BF16)
    program = torch.export.export(module, (x, target))
    assert program.module()(x, target) == module(x, target)
    for needs, moments in (([True] * 3, True), ([False] * 3, False)):
        settings = Settings(-100, moments=moments, classes=203)
        arguments = x, weight, bias, target, None, torch.ones(70), None, needs, False, False
        torch.library.opcheck(LINEAR_SOFTMAX, (*arguments, *settings), test_utils="test_faketensor")


def test_a_row_does_not_depend_on_the_others(device):
    x, weight, _, target = head_operands(600, dtype=BF16, device=device)
    x[::7] *= 64
    with torch_cutlass.options(batch_invariant=True):
        whole = linear_log_probs(x, weight, target.abs())
        assert whole[1:6].equal(linear_log_probs(x[1:6], weight, target[1:6].abs()))


@pytest.mark.parametrize("tokens", [1, 8192, 16384, 1 << 20])
@pytest.mark.parametrize(("classes", "features"), [(50257, 768), (128256, 4096), (262144, 2304)])
def test_a_chunk_and_the_wide_sums_take_bounded_memory(tokens, classes, features):
    rows = chunk_rows(
        torch.empty(tokens, features, dtype=BF16, device="meta"), classes, True, False
    )
    assert 2 * classes * (rows + features * (tokens > 4 * rows)) < 2.25 * 2**30


@pytest.mark.parametrize("wrong", [-1, 203, 2**32 + 1])
def test_a_target_out_of_range_is_refused(wrong):
    x, weight, _, target = head_operands()
    target[9] = wrong
    with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds"):
        linear_cross_entropy(x, weight, target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_weight": torch.ones(9, 5)}, r"must be \(..., H\) and \(V, H\)"),
        ({"linear_weight": torch.ones(0, 4)}, "at least one class"),
        ({"linear_weight": torch.ones(9, 4).half()}, "linear_weight is torch.float16"),
        ({"linear_weight": torch.ones(9, 4, device="meta")}, "move them to one device"),
        ({"linear_bias": torch.ones(8)}, "linear_bias has shape"),
        ({"target": torch.ones(2, dtype=torch.int64)}, "a class for each row"),
        ({"target": torch.ones(3)}, "a probability for each logit"),
        ({"weight": torch.ones(3)}, "a value for each class"),
        ({"weight": torch.ones(9, requires_grad=True)}, "detach it"),
        ({"reduction": "max"}, "reduction is 'max'"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"softcap": 0.0}, "a positive number"),
        ({"logit_scale": torch.nan}, "must be finite"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {
        "input": torch.ones(3, 4),
        "linear_weight": torch.ones(9, 4),
        "target": torch.arange(3),
    }
    with pytest.raises(RuntimeError, match=f"cutlass.linear_cross_entropy: .*{message}"):
        linear_cross_entropy(**arguments | change)
