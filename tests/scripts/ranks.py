"""What each rank of test_distributed.py runs. Each compares itself with one process's results."""

import json
import sys
import traceback
from copy import deepcopy
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from itertools import permutations, product
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.support.cases import Calls, assert_exact, integers, normal, wide
from tests.support.every_op import (
    GROUPED,
    QUANTIZED,
    SHARDED,
    VARIANTS,
    VECTORS,
    results_and_loss_gradients,
)
from tests.support.grouped_op_cases import of_floats
from tests.support.loss_cases import eager_loss, head_operands, with_gradients
from tests.support.quantized_cases import Scaled, Weight
from tests.support.reference import as_tuple
from torch_cutlass import (
    conversion_report,
    convert,
    gemm,
    gemm_,
    linear,
    linear_cross_entropy,
    linear_log_probs,
    mixed_gemm,
    nn,
    scaled_gemm,
)
from torch_cutlass.nn.converted import choice
from torch_cutlass.ops.fused import stack


def spread(mesh, x, *placements):
    """Every rank has made the same `x`, so nothing is sent."""
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def doubles(mesh, *shape):
    return normal(*shape, dtype=torch.float64, device=mesh.device_type)


def blocks(mesh):
    layers = nn.Linear(8, 12, activation="gelu"), nn.Linear(12, 8), nn.MLP(8, 12), nn.GatedMLP(8, 6)
    return torch.nn.Sequential(*layers).to(mesh.device_type, torch.float64)


def step(model, x):
    """The result, then the gradients of `x` and of the parameters."""
    x = x.detach().requires_grad_()
    out = model(x)
    return whole([out, *torch.autograd.grad(out.sin().sum(), [x, *model.parameters()])])


def every_op_with_any_one_axis_sharded(mesh):
    for sample in [*SHARDED, *VARIANTS, *VECTORS]:
        inputs = sample.inputs(mesh.device_type)
        expected = sample.theirs(*inputs)
        for index, x in enumerate(inputs):
            for axis in range(x.dim()):
                placed = [spread(mesh, x, Replicate()) for x in inputs]
                placed[index] = spread(mesh, x, Shard(axis))
                assert_close(whole(sample.ours(*placed)), expected, msg=f"{sample} {index} {axis}")


def quantized_ops_with_any_one_axis_sharded(mesh):
    for sample in QUANTIZED:
        inputs = sample.inputs(mesh.device_type)
        (expected,) = sample.theirs(*inputs)
        for index, x in enumerate(inputs):
            for axis in range(x.dim()):
                placed = [spread(mesh, x, Replicate()) for x in inputs]
                placed[index] = spread(mesh, x, Shard(axis))
                (out,) = whole(sample.ours(*placed))
                # Each rank rounds its own part of a sum.
                rounding = torch.finfo(out.dtype).eps * expected.abs().max().item()
                assert_close(wide(out), expected, rtol=0, atol=rounding)


def grouped_ops_with_any_one_axis_sharded(mesh):
    """Groups are multiplied in FP64 only on the CPU."""
    for sample in GROUPED if mesh.device_type == "cpu" else ():
        tensors = {name: x for name, x in sample.tensors().items() if x is not None}
        theirs = of_floats(sample.theirs, {"offs": None} | tensors)
        expected = results_and_loss_gradients(*theirs)
        for name, x in tensors.items():
            for axis in range(x.dim()):
                placed = {name: spread(mesh, x, Replicate()) for name, x in tensors.items()}
                placed[name] = spread(mesh, x, Shard(axis))
                ours, floats = of_floats(sample.ours, {"offs": None} | placed)
                actual = whole(results_and_loss_gradients(ours, floats))
                assert_close(actual, expected, msg=f"{sample} {name} {axis}")


def shards_of_whole_blocks_need_no_communication(mesh):
    device, everywhere = mesh.device_type, Replicate()
    case = Scaled(6, 256, 256, ("block", "block"))
    scaled, x = case.tensors(device), integers(6, 256, dtype=torch.float16, device=device)
    packed, dense = Weight(256, 6, 64, zeros="whole").make(device, x.dtype)
    for a, b, weight, result in [
        (Shard(0), everywhere, everywhere, Shard(0)),
        (everywhere, Shard(1), Shard(0), Shard(1)),
        (Shard(1), Shard(0), Shard(1), Partial()),
    ]:
        # Gloo has no FP8, so these are cut up by hand.
        scaled_shards = [
            DTensor.from_local(
                each
                if place.is_replicate()
                else each.chunk(mesh.size(), place.dim)[mesh.get_rank()],
                mesh,
                [place],
            )
            for each, place in zip(scaled, (a, b, a, b), strict=True)
        ]
        mixed_shards = [spread(mesh, *p) for p in zip((x, *packed), (a, weight, b, b), strict=True)]
        leaf = mixed_shards[0].requires_grad_()
        with CommDebugMode() as communication:
            outs = scaled_gemm(*scaled_shards, out_dtype=torch.float32), mixed_gemm(*mixed_shards)
        assert communication.get_total_counts() == 0
        assert mesh.size() == 1 or [out.placements for out in outs] == [(result,)] * 2
        assert_exact(outs[0].full_tensor(), case.product(*scaled))
        assert_exact(outs[1].full_tensor(), wide(x) @ wide(dense))
        (grad,) = torch.autograd.grad(outs[1].full_tensor().sum(), leaf)
        assert_exact(grad.full_tensor(), wide(dense).sum(1).expand(6, 256))


def gradients_with_a_sharded_batch_or_sequence(mesh):
    for sample, axis in product(SHARDED, (0, 1)):
        first, *rest = inputs = sample.inputs(mesh.device_type)
        placed = [spread(mesh, first, Shard(axis)), *(spread(mesh, x, Replicate()) for x in rest)]
        actual = whole(results_and_loss_gradients(sample.ours, placed))
        expected = results_and_loss_gradients(sample.theirs, inputs)
        assert_close(actual, expected, msg=f"{sample} {axis}")


def matching_shards_need_no_communication(mesh):
    tensors = doubles(mesh, 4, 5, 6), doubles(mesh, 7, 6), doubles(mesh, 7)
    everywhere = Replicate()
    for *placements, result in [
        (Shard(0), everywhere, everywhere, Shard(0)),
        (Shard(1), everywhere, everywhere, Shard(1)),
        (everywhere, Shard(0), Shard(0), Shard(2)),
        (Shard(2), Shard(1), everywhere, Partial()),
    ]:
        placed = [
            spread(mesh, *pair).requires_grad_() for pair in zip(tensors, placements, strict=True)
        ]
        with CommDebugMode() as communication:
            out = linear(*placed)
        grad = torch.ones_like(out.detach().full_tensor())
        grad = spread(mesh, grad, everywhere if result.is_partial() else result)
        with CommDebugMode() as backward_communication:
            torch.autograd.grad(out, placed, grad)
        assert communication.get_total_counts() == backward_communication.get_total_counts() == 0
        assert out.placements == (result,)


def a_partial_sum_gets_its_addends_once_and_no_activation(mesh):
    for dtype, wider in ((torch.bfloat16, torch.float32), (torch.int8, torch.int32)):
        a, b = (integers(8, 8, dtype=dtype, device=mesh.device_type) for _ in range(2))
        bias, c = (integers(*shape, dtype=wider, device=a.device) for shape in ((8,), (8, 8)))
        placed = spread(mesh, a, Shard(1)), spread(mesh, b, Shard(0))
        addends = [spread(mesh, x, Replicate()) for x in (bias, c)]
        run = partial(gemm, *placed, *addends, alpha=2, beta=3, out_dtype=wider)
        expected = 2 * wide(a) @ wide(b) + wide(bias) + 3 * wide(c)
        assert_exact(run().full_tensor(), expected)
        if dtype.is_floating_point:  # The placements are those of a call that DTensor has cached.
            assert_exact(run(activation="relu").full_tensor(), expected.relu())
            assert [gemm(*placed, out_dtype=x).dtype for x in (None, wider)] == [dtype, wider]


def writes_in_place_keep_their_placement(mesh):
    out, a, b = (doubles(mesh, 6, 6) for _ in range(3))
    for placement in (Replicate(), Shard(0), Shard(1), Partial()):
        share = out / mesh.size()
        if placement.is_partial():
            target = DTensor.from_local(share, mesh, [placement])
        else:
            target = spread(mesh, out.clone(), placement)
        gemm_(target, spread(mesh, a, Shard(1)), spread(mesh, b, Shard(0)), beta=2)
        assert target.placements == (placement,)
        assert_close(target.full_tensor(), 2 * out + a @ b)


def _tensor_parallel(model, mesh, layout):
    columns = partial(ColwiseParallel, input_layouts=layout)
    rows = partial(RowwiseParallel, output_layouts=layout)
    plan = {"0": columns(), "1": rows(), "*.up_proj": columns(), "*.down_proj": rows()}
    return parallelize_module(deepcopy(model), mesh, plan | {"3.gate_proj": columns()})


def column_and_row_parallel_modules(mesh):
    model, x = blocks(mesh), doubles(mesh, 3, 4, 8)
    parallel = _tensor_parallel(model, mesh, Replicate())
    assert_close(step(parallel, x), step(model, x))
    with torch.inference_mode(), CommDebugMode() as communication:
        out = parallel(x)
    assert_close(out, model(x))
    assert communication.get_total_counts() <= 3  # One sum for each pair of layers.


def sequence_parallel_modules(mesh):
    model, x = blocks(mesh), doubles(mesh, 3, 4, 8)
    out, grad_x, *gradients = step(model, x)

    def own(x):
        return x.chunk(mesh.size(), 1)[mesh.get_rank()]

    parallel = _tensor_parallel(model, mesh, Shard(1))
    assert_close(step(parallel, own(x)), [own(out), own(grad_x), *gradients])


def a_row_parallel_layer_with_an_activation(mesh):
    layer, x = blocks(mesh)[0], doubles(mesh, 3, 4, 8)
    style = RowwiseParallel(input_layouts=Replicate())
    assert_close(step(parallelize_module(deepcopy(layer), mesh, style), x), step(layer, x))


def blocks_stay_fused_on_sharded_parameters(mesh):
    for block, fused in zip(blocks(mesh)[2:], ("_activation_bias_grad", "_gate_grad"), strict=True):
        x, sharded = doubles(mesh, 3, 4, 8), deepcopy(block)
        for name, parameter in block.named_parameters():
            layer, kind = name.split(".")
            down = {"weight": Shard(1), "bias": Replicate()}[kind]
            placed = spread(mesh, parameter.detach(), down if layer == "down_proj" else Shard(0))
            setattr(sharded.get_submodule(layer), kind, torch.nn.Parameter(placed))
        with Calls() as calls:
            actual = step(sharded, spread(mesh, x, Replicate()))
        assert_close(actual, step(block, x))
        assert fused in calls.names
        with torch.inference_mode():
            assert_close(sharded(spread(mesh, x, Replicate())).full_tensor(), block(x))


def an_unaligned_layer_under_autocast(mesh):
    layer = nn.Linear(8, 21, device=mesh.device_type)
    layer.load_state_dict({name: integers(*x.shape) for name, x in layer.state_dict().items()})
    x, grad = (integers(3, 4, n, dtype=torch.float32, device=mesh.device_type) for n in (8, 21))
    style = ColwiseParallel(output_layouts=Replicate())
    parallel = parallelize_module(deepcopy(layer), mesh, style)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        out = parallel(x.requires_grad_())
    out.backward(grad.bfloat16())
    assert out.dtype == torch.bfloat16
    assert_exact(out, wide(x) @ wide(layer.weight).T + wide(layer.bias))
    assert_exact(x.grad, wide(grad) @ wide(layer.weight))
    weight_grad = wide(grad).flatten(0, 1).T @ wide(x).flatten(0, 1)
    assert_exact(parallel.weight.grad.full_tensor(), weight_grad)


def two_mesh_axes(mesh):
    for shape in ((mesh.size(), 1), (1, mesh.size())):
        grid = init_device_mesh(mesh.device_type, shape)
        inputs = doubles(mesh, 4, 5, 6), doubles(mesh, 7, 6), doubles(mesh, 7)
        placements = (Shard(1), Shard(2)), (Replicate(), Shard(1)), (Replicate(), Replicate())
        placed = [spread(grid, x, *both) for x, both in zip(inputs, placements, strict=True)]
        actual = results_and_loss_gradients(lambda *xs: [linear(*xs)], placed)
        expected = results_and_loss_gradients(lambda x, w, bias: [x @ w.T + bias], inputs)
        assert_close(whole(actual), expected)


def compiled_tensor_parallelism(mesh):
    model, x = blocks(mesh), doubles(mesh, 3, 4, 8)
    parallel = _tensor_parallel(model, mesh, Replicate())
    compiled = torch.compile(parallel, backend="aot_eager", fullgraph=True)
    assert_close(step(compiled, x), step(model, x))


def _trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x in batches:
        model(x).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(model.parameters())


def _assert_trains_as_one_process(mesh, parallelize):
    model, batches = blocks(mesh), doubles(mesh, 3, 4, 5, 8)
    own = batches.chunk(mesh.size(), 1)[mesh.get_rank()]
    assert_close(_trained(parallelize(deepcopy(model)), own), _trained(model, batches))


def ddp(mesh):
    _assert_trains_as_one_process(mesh, DistributedDataParallel)


def _fully_sharded(model, mesh, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp2(mesh):
    _assert_trains_as_one_process(mesh, partial(_fully_sharded, mesh=mesh))


def fp32_gradients_accumulate_under_ddp_and_fsdp2(mesh):
    """Every rank has the same data, so the mean of their gradients is one process's."""
    device = mesh.device_type
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)
    model = torch.nn.Sequential(torch.nn.Sequential(*layers), torch.nn.Linear(16, 8)).to(device)
    batches = normal(3, 5, 16, dtype=torch.float32, device=device)
    convert(model, replace_all=True)

    def loss(each, x):
        with torch.autocast(device, torch.bfloat16):
            return each(x).float().sin().sum()

    of_each = [torch.autograd.grad(loss(model, x), [*model.parameters()]) for x in batches]
    expected = [sum(grads) for grads in zip(*of_each, strict=True)]
    wrapped = [
        DistributedDataParallel(deepcopy(model), **{option: True})
        for option in ("gradient_as_bucket_view", "find_unused_parameters")
    ]
    for each in (*wrapped, _fully_sharded(deepcopy(model), mesh)):
        with patch.object(stack, "accumulate", wraps=stack.accumulate) as accumulate:
            for index, x in enumerate(batches):
                if each in wrapped:
                    each.require_backward_grad_sync = index > 0
                else:
                    each.set_requires_gradient_sync(index == 2)
                loss(each, x).backward()
        assert accumulate.call_count == 6
        grads = [p.grad for p in each.parameters()]
        assert_close([x.full_tensor() if isinstance(x, DTensor) else x for x in grads], expected)


def fsdp2_in_mixed_precision(mesh):
    model, x = blocks(mesh).float(), doubles(mesh, 5, 8).bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    sharded = _fully_sharded(deepcopy(model), mesh, mp_policy=policy)
    for each in (sharded, model.bfloat16()):
        each(x).sin().sum().backward()
    actual, expected = (whole(p.grad for p in each.parameters()) for each in (sharded, model))
    assert_close(actual, [grad.float() for grad in expected], rtol=0, atol=0)


def _quantized_blocks(mesh, width=512):
    for kind, bias in product(("fp8_inference", "fp8_block_inference", "int4"), (True, False)):
        layers = torch.nn.Linear(128, width, bias), torch.nn.Linear(width, 128, bias)
        model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
        model.to(mesh.device_type, torch.bfloat16)
        if kind == "int4":
            model[0], model[2] = map(nn.Int4Linear.from_linear, layers)
        yield convert(model, None if kind == "int4" else kind)


def quantized_layers_in_tensor_parallel(mesh):
    """Of 384 hidden features, two ranks cannot each have whole blocks of 128."""
    x = normal(2, 3, 128, device=mesh.device_type)
    for model in (*_quantized_blocks(mesh), *_quantized_blocks(mesh, 384)):
        expected, weight = step(model, x), model[2].weight.dequantize()
        state = deepcopy(model.state_dict())
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        model.load_state_dict({k: x for k, x in state.items() if "bias" not in k}, strict=False)
        # With row scales, each rank finds the scales of its own part of the hidden rows.
        limit = 0.06 if getattr(model[0], "recipe", None) == "row" else 0.02
        with Calls() as calls:
            actual = step(model, x)
        assert not {"mm", "addmm"} & set(calls.names)
        for ours, whole_layers in zip(map(wide, actual), map(wide, expected), strict=True):
            assert (ours - whole_layers).norm() <= limit * whole_layers.norm()
        assert torch.equal(model[2].weight.full_tensor(), weight)
        if weight.shape[1] == 512:
            stored = [layer.state_dict()["weight"] for layer in model[::2]]
            assert [x.placements for x in stored] == [(Shard(0),), (Shard(1),)]


def fp8_training_in_tensor_parallel(mesh):
    x = normal(2, 64, 128, device=mesh.device_type)
    for precision in ("fp8", "fp8_block"):
        layers = torch.nn.Linear(128, 512), torch.nn.ReLU(), torch.nn.Linear(512, 128)
        model = convert(torch.nn.Sequential(*layers).to(x), precision)
        expected = step(model, x)
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        for ours, whole_layers in zip(map(wide, step(model, x)), map(wide, expected), strict=True):
            assert (ours - whole_layers).norm() <= 0.06 * whole_layers.norm()


def quantized_layers_under_fsdp2_and_ddp(mesh):
    x = normal(2, 3, 128, device=mesh.device_type)
    policy = MixedPrecisionPolicy(torch.bfloat16)
    for model in _quantized_blocks(mesh):
        model.append(torch.nn.LayerNorm(128, device=x.device, dtype=x.dtype))
        expected = model(x)
        sharded = fully_shard(deepcopy(model).float(), mesh=mesh, mp_policy=policy)
        for each in (sharded, DistributedDataParallel(model)):
            out = each(x)
            assert torch.equal(out, expected)
            out.sum().backward()


def the_report_knows_what_fsdp2_gathers(mesh):
    layers = torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64)
    model = convert(torch.nn.Sequential(*layers).to(mesh.device_type))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    def only_bf16(dtype, *_, **__):
        return None if dtype == torch.bfloat16 else "slower"

    with patch.object(choice, "_remembered", only_bf16):
        assert conversion_report(model).names("fused") == ["forward"]
        with Calls() as calls:
            out = model(torch.randn(3, 64, device=mesh.device_type))
    out.sum().backward()
    assert "addmm" not in calls.names
    entries = conversion_report(convert(model, "fp8_inference")).entries
    assert ["sharded" in x.detail for x in entries if x.outcome in ("kept", "fp8")] == [True] * 2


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
    # `make test-newest` runs without transformers.
    *([a_transformer_stays_fused_under_fsdp2_and_ddp] if find_spec("transformers") else []),
    lazy_logits_under_fsdp2_and_ddp,
    a_loss_with_a_head_that_is_split_over_the_vocabulary,
    a_loss_under_fsdp2,
    every_op_with_any_one_axis_sharded,
    quantized_ops_with_any_one_axis_sharded,
    grouped_ops_with_any_one_axis_sharded,
    shards_of_whole_blocks_need_no_communication,
    gradients_with_a_sharded_batch_or_sequence,
    matching_shards_need_no_communication,
    a_partial_sum_gets_its_addends_once_and_no_activation,
    writes_in_place_keep_their_placement,
    column_and_row_parallel_modules,
    sequence_parallel_modules,
    a_row_parallel_layer_with_an_activation,
    blocks_stay_fused_on_sharded_parameters,
    an_unaligned_layer_under_autocast,
    two_mesh_axes,
    compiled_tensor_parallelism,
    ddp,
    fsdp2,
    fsdp2_in_mixed_precision,
    fp32_gradients_accumulate_under_ddp_and_fsdp2,
    quantized_layers_in_tensor_parallel,
    fp8_training_in_tensor_parallel,
    quantized_layers_under_fsdp2_and_ddp,
    the_report_knows_what_fsdp2_gathers,
]


def main(device, store, rank, size):
    """Prints the traceback of each scenario, which is null if it passed."""
    torch.set_num_threads(1)
    dist.init_process_group(
        {"cpu": "gloo", "cuda": "nccl"}[device],
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=120),
    )
    mesh, outcomes = init_device_mesh(device, (size,)), {}
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        try:
            outcomes[scenario.__name__] = scenario(mesh)
        except Exception:
            outcomes[scenario.__name__] = traceback.format_exc()
    dist.destroy_process_group()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
