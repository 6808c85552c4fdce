"""A converted head's logits do all that ordinary ones do, and a loss does not compute them."""

import copy
import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.architectures import build, inputs_for
from torch_cutlass import conversion_report, convert
from torch_cutlass.nn.converted.lazy import head as lazy_head
from torch_cutlass.nn.converted.lazy.recipe import Snapshot
from torch_cutlass.nn.converted.lazy.tensor import LazyLogits

CLASSES = 37
TOKENS = torch.arange(12).view(2, 6) * 3
LABELS = TOKENS.flip(1).where(TOKENS % 4 > 0, -100)
WEIGHTS = torch.linspace(1, 2, CLASSES, dtype=torch.float64)


@pytest.fixture(autouse=True)
def computed():
    """Counts how often logits are computed."""
    with patch.object(Snapshot, "logits", autospec=True, side_effect=Snapshot.logits) as logits:
        yield logits


@pytest.fixture
def pair(device):
    """A model, and its converted copy."""
    plain = nn.Sequential(nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)).to(device, torch.float64)
    return plain, convert(copy.deepcopy(plain), replace_all=True)


def outcome(model, use):
    """What `use(logits, labels)` gives, and the gradients of that."""
    device = model[0].weight.device
    result = use(model(TOKENS.to(device)), LABELS.to(device))
    (result.square().sum() * 3).backward()
    return [result.detach() + 0, *(x.grad for x in model.parameters())]


def assert_alike(pair, use, **tolerance):
    assert_close(outcome(pair[1], use), outcome(pair[0], use), **tolerance)


def loss(logits, labels, **keywords):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten(), **keywords)


FUSED = {
    "plain": loss,
    "summed": lambda z, y: loss(z.float(), y, reduction="sum") / 7,
    "unreduced": lambda z, y: loss(z, y, reduction="none", label_smoothing=0.1),
    "weighted": lambda z, y: loss(z, y.abs(), weight=WEIGHTS.to(z.device), ignore_index=100),
    "module": lambda z, y: nn.CrossEntropyLoss()(z.flatten(0, 1), y.view(-1)),
    "shifted": lambda z, y: loss(z[..., :-1, :].contiguous(), y[:, 1:]),
    "one sequence": lambda z, y: F.cross_entropy(z[1, ::2].to(z.device, torch.float32), y[1, ::2]),
    "scaled": lambda z, y: loss(2 * z.unsqueeze(0).clone() / 3, y),
    "capped": lambda z, y: loss(torch.tanh(z / 1.5) * 1.5, y),
    "twice": lambda z, y: loss(z, y) + loss(z * 2, y),
    "accelerate": lambda z, y: loss(convert_to_fp32({"z": z.half()})["z"], y),
}


@pytest.mark.parametrize("use", FUSED)
def test_a_loss_does_not_compute_them(pair, computed, use):
    limit = {"accelerate": 3e-3, "summed": 1e-5, "one sequence": 1e-5}.get(use, 1e-12)
    assert_alike(pair, FUSED[use], rtol=limit, atol=10 * limit)
    assert computed.call_count == 0


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().cpu().numpy() ** 2).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def masked(z, y):
    early = z[:, :3]
    z[..., 0] = -9
    early /= 2
    return loss(z, y) + early.sum()


def written_after_a_copy(z, y):
    before = z * 2
    z.mul_(0.5)
    return loss(before, y) + loss(z, y)


def written_through_data(z, y):
    z.data[0] += torch.arange(CLASSES, device=z.device)
    return loss(z, y)


def given_other_data(z, y):
    z.data = z.data.flip(0)
    return loss(z, y)


def through_a_leaf(z, y):
    leaf = z.detach().requires_grad_()
    loss(leaf, y).backward()
    return (z * leaf.grad).sum()


def with_a_hook(z, y):
    z.register_hook(lambda grad: grad * 5)
    return loss(z, y)


OTHERS = {
    "log_softmax": lambda z, y: z.log_softmax(-1)[..., 3] + z.argmax(-1),
    "beside a loss": lambda z, y: loss(z, y) + z.logsumexp(-1).square().mean(),
    "classes first": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "fewer classes": lambda z, y: loss(z[..., :35], y),
    "soft targets": lambda z, y: F.cross_entropy(z[0], z[1].softmax(-1)),
    "negated": lambda z, y: loss(z * -1, y),
    "capped twice": lambda z, y: loss(z.tanh().tanh(), y),
    "in a list": lambda z, y: torch.cat([z, z]).sum(-1),
    "reshaped in place": lambda z, y: z.transpose_(0, 2).unsqueeze_(0)[0, 5].detach() * z.sum(),
    "reversed": lambda z, y: loss(Reversal.apply(z), y),
    "custom": lambda z, y: Square.apply(z),
    **{f.__name__: f for f in (masked, written_through_data, given_other_data)},
    **{f.__name__: f for f in (through_a_leaf, with_a_hook)},
    "after a copy": written_after_a_copy,
}


@pytest.mark.parametrize("use", OTHERS)
def test_anything_else_gets_ordinary_values_and_gradients(pair, computed, use):
    assert_alike(pair, OTHERS[use])
    # Each tensor that is no view has values of its own.
    assert 1 <= computed.call_count <= 1 + (use == "capped twice")


def test_their_own_gradient_can_be_asked_for_after_the_loss(pair):
    def gradients(model):
        logits = model(TOKENS.to(model[0].weight.device))
        first, second = (loss(logits * k, LABELS.to(logits.device)) for k in (1, 2))
        (of_first,) = torch.autograd.grad(first, logits, retain_graph=True)
        logits.retain_grad()
        second.backward()
        return of_first, logits.grad, model[1].weight.grad

    assert_close(*map(gradients, pair))


def test_second_derivatives_and_checkpointing(pair):
    def penalty(model):
        def run(tokens):
            return loss(model(tokens), LABELS.to(tokens.device))

        value = checkpoint(run, TOKENS.to(model[0].weight.device), use_reentrant=False)
        (first,) = torch.autograd.grad(value, model[1].weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [*model.parameters()])

    assert_close(*map(penalty, pair))


def test_they_are_those_of_their_forward_pass(pair):
    plain, model = pair
    tokens = TOKENS.to(plain[0].weight.device)
    hidden = model[0](tokens)
    logits = model[1](hidden)
    loss(logits, LABELS.to(tokens.device)).backward()
    torch.optim.SGD(model.parameters(), lr=9).step()
    hidden.data.zero_()
    model[1].weight.untyped_storage().resize_(0)
    with torch.inference_mode(), torch.autocast(tokens.device.type):
        assert logits.max() > 0
    assert_close(logits, plain(tokens))


def test_whatever_needs_their_memory_gets_it(pair, computed):
    expected, logits = (model.cpu()(TOKENS) for model in pair)
    assert (type(logits), logits.shape, logits.stride()) == (
        LazyLogits,
        expected.shape,
        (222, 37, 1),
    )
    assert logits.grad_fn is not None
    assert computed.call_count == 0
    with pytest.raises(RuntimeError, match="requires grad"):
        logits.numpy()
    detached = logits.detach()
    for found in (
        pickle.loads(pickle.dumps(logits)),
        copy.deepcopy(detached),
        nn.Parameter(detached),
    ):
        assert_close(found + 0, expected)
    for found in (
        detached.numpy(),
        np.asarray(detached),
        np.from_dlpack(detached),
        logits.tolist(),
    ):
        assert_close(torch.tensor(found, dtype=torch.float64), expected)
    assert logits[1].data_ptr() - logits.data_ptr() == 8 * logits.stride(0)
    assert repr(detached) == repr(expected.detach())
    assert computed.call_count == 1


def test_bad_calls_get_pytorchs_errors(pair):
    logits = pair[1].cpu()(TOKENS).flatten(0, 1)
    with pytest.raises(IndexError, match="Target 37 is out of bounds"):
        F.cross_entropy(logits, torch.full((12,), CLASSES))
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(logits, LABELS[0])


def test_compiled_code_takes_them_and_makes_ordinary_ones(pair):
    torch.compiler.reset()
    compiled = torch.compile(FUSED["shifted"], backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_alike(pair, compiled)
    compiled = torch.compile(pair[1], backend="eager", fullgraph=True)
    assert type(compiled(TOKENS.to(pair[0][0].weight.device))) is torch.Tensor


def test_when_they_are_ordinary(pair):
    plain, model = (each.cpu() for each in pair)

    def is_lazy(model):
        return isinstance(model(TOKENS), LazyLogits)

    assert is_lazy(model)
    assert is_lazy(pickle.loads(pickle.dumps(model)))
    assert "cross-entropy in the head's product" in str(conversion_report(model))
    with model[1].register_forward_hook(lambda *_: None):
        assert not is_lazy(model)
        assert "the loss is not fused: it has a hook" in str(conversion_report(model))
    for context in (
        torch.no_grad(),
        BaseTorchFunctionMode(),
        torch.autograd.forward_ad.dual_level(),
    ):
        with context:
            assert not is_lazy(model)
    assert not is_lazy(copy.deepcopy(model).eval())
    assert not is_lazy(convert(model, replace_all=True, skip_fusions=["loss"]))
    head = convert(plain)[1]
    sizes = [(8192, 2048, 128256), (100, 2048, 2**20), (8192, 2048, 100)]
    blanks = [[torch.empty(x, k, device="meta") for x in (m, n)] for m, k, n in sizes]
    assert [lazy_head.is_worthwhile(head, *each) for each in blanks] == [True, False, False]


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite", "gpt2", "bert", "modernbert"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_models_own_loss_is_fused(device, computed, name, autocast):
    plain = build(name).to(device).train()
    for module in plain.modules():
        module.training = (
            not isinstance(module, nn.Dropout) and "Attention" not in type(module).__name__
        )
    tokens = inputs_for(plain)["input_ids"].to(device)
    keywords = {"num_items_in_batch": 5} if name == "llama" else {}

    def results(model, autocast=autocast):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            out = convert_to_fp32(
                model(tokens, labels=tokens.where(tokens % 3 > 0, -100), **keywords)
            )
        gradients = torch.autograd.grad(out.loss, [*model.parameters()])
        assert computed.call_count == 0
        return out.loss, torch.cat([x.flatten() for x in gradients]), out.logits

    exact, eager = results(copy.deepcopy(plain).double(), False), results(plain)
    found = results(convert(plain, replace_all=True))
    assert isinstance(found[2], LazyLogits)
    for x, y, z in zip(found, eager, exact, strict=True):
        assert x.dtype == y.dtype
        assert (x - z).norm() <= 2 * (y - z).norm() + (1e-4 if autocast else 1e-5) * z.norm()
