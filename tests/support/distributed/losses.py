"""Losses, and whole models that end in one."""

from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from itertools import permutations, product

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.support.cases import Calls
from tests.support.loss_cases import eager_loss, head_operands, with_gradients
from tests.support.reference import as_tuple
from torch_cutlass import (
    conversion_report,
    convert,
    linear_cross_entropy,
    linear_log_probs,
    nn,
)

from .meshes import spread, whole


def a_loss_with_a_head_that_is_split_over_the_vocabulary(mesh):
    for dtype, classes in ((torch.float64, 203), (torch.bfloat16, 203), (torch.float64, 1)):
        *tensors, target = head_operands(300, classes, dtype=dtype, device=mesh.device_type)
        tensors[0][5] *= 100
        placements = Shard(0), Shard(0), Replicate()
        split = [spread(mesh, *pair) for pair in zip(tensors, placements, strict=True)]
        class_weight = torch.rand(classes, device=mesh.device_type)
        for function, own_target, keywords in (
            (linear_cross_entropy, target, {"z_loss": 0.01, "softcap": 20.0}),
            (linear_cross_entropy, target, {"label_smoothing": 0.1, "weight": class_weight}),
            (linear_log_probs, target.clamp(min=0), {}),
            (linear_log_probs, spread(mesh, target.clamp(min=0), Shard(0)), {"entropy": True}),
        ):

            def gathered(*args, function=function, **keywords):
                return tuple(whole(as_tuple(function(*args, **keywords))))

            found = whole(with_gradients(gathered, *split, own_target, **keywords))
            expected = with_gradients(function, *tensors, *whole([own_target]), **keywords)
            for x, y in zip(found, expected, strict=True):
                assert (x - y).norm() <= {torch.bfloat16: 0.01}.get(dtype, 1e-12) * y.norm() + 1e-20
    x, weight, _, target = head_operands(device=mesh.device_type)
    operands = spread(mesh, x, Replicate()), spread(mesh, weight, Shard(0)).requires_grad_()
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True)
    (grad,) = torch.autograd.grad(compiled(*operands, target), operands[1])
    assert grad.placements == (Shard(0),)
    assert_close(grad.full_tensor(), with_gradients(eager_loss, x, weight, None, target, 1)[2])


def a_loss_under_fsdp2(mesh):
    x, _, _, target = head_operands(dtype=torch.float32, device=mesh.device_type)
    for reduction in ("mean", "none"):
        alone = nn.LinearCrossEntropyLoss(32, 203, bias=True, reduction=reduction, device=x.device)
        sharded = fully_shard(deepcopy(alone), mesh=mesh, reshard_after_forward=True)
        for module in (alone, sharded):
            module(x, target).square().sum().backward()
        assert_close(*(whole(p.grad for p in each.parameters()) for each in (sharded, alone)))


def lazy_logits_under_fsdp2_and_ddp(mesh):
    device = mesh.device_type
    plain = torch.nn.Sequential(torch.nn.Embedding(24, 8), torch.nn.Linear(8, 24)).to(device)
    tokens = torch.arange(12, device=device)
    for wrap, reduction in product(
        (partial(fully_shard, mesh=mesh, reshard_after_forward=True), DistributedDataParallel),
        ("mean", "none"),
    ):
        outcomes = []
        for model in (wrap(convert(deepcopy(plain), replace_all=True)), deepcopy(plain)):
            logits = model(tokens)
            loss = torch.nn.functional.cross_entropy(logits, tokens + 1, reduction=reduction)
            loss.square().sum().backward()
            assert outcomes or not logits.is_computed
            torch.optim.SGD(model.parameters(), lr=1).step()
            outcomes.append([logits + 0, *whole(model.parameters())])
        assert_close(*outcomes)


def a_transformer_stays_fused_under_fsdp2_and_ddp(mesh):
    """Each rank has its own rows of the batch. `convert` comes before the wrapping, or after."""
    from tests.support.hf_models import VOCABULARY, build

    plain = build("llama", width=32).to(mesh.device_type).train()
    tokens = torch.randint(VOCABULARY, (4, 6), device=mesh.device_type)
    own = tokens.chunk(mesh.size())[mesh.get_rank()]
    models = [deepcopy(plain) for _ in range(4)]
    fuse = partial(convert, replace_all=True)
    formulas = [x.detail for x in conversion_report(fuse(deepcopy(plain))).entries]
    plain(tokens, labels=tokens).loss.backward()

    def shard(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    orders = [x for wrap in (shard, DistributedDataParallel) for x in permutations((wrap, fuse))]
    for model, (first, second) in zip(models, orders, strict=True):
        wrapped = second(first(model))
        entries = conversion_report(model).entries
        assert {x.outcome for x in entries} == {"replaced", "fused"}, entries
        assert [x.detail for x in entries] == formulas
        out = wrapped(own, labels=own)
        out.loss.backward()
        assert not out.logits.is_computed
        actual = whole(p.grad for p in model.parameters())
        assert_close(actual, [p.grad for p in plain.parameters()])
        with Calls() as calls:
            loss = wrapped(own, labels=own).loss
        loss.backward()
        assert [calls.names.count(name) for name in ("_normalize", "_prepare_heads")] == [5, 2]


SCENARIOS = [
    a_loss_with_a_head_that_is_split_over_the_vocabulary,
    a_loss_under_fsdp2,
    lazy_logits_under_fsdp2_and_ddp,
    # `make test-newest` runs without transformers.
    *([a_transformer_stays_fused_under_fsdp2_and_ddp] if find_spec("transformers") else []),
]
