"""Our modules under tensor parallelism, FSDP2 and DDP."""

from copy import deepcopy
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.support.cases import Calls, assert_exact, integers, normal, wide
from tests.support.every_op import (
    results_and_loss_gradients,
)
from torch_cutlass import (
    conversion_report,
    convert,
    linear,
    nn,
)
from torch_cutlass.nn.converted import choice
from torch_cutlass.ops.fused import stack

from .meshes import blocks, doubles, spread, step, whole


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


SCENARIOS = [
    column_and_row_parallel_modules,
    sequence_parallel_modules,
    a_row_parallel_layer_with_an_activation,
    blocks_stay_fused_on_sharded_parameters,
    an_unaligned_layer_under_autocast,
    two_mesh_axes,
    compiled_tensor_parallelism,
    ddp,
    fsdp2,
    fp32_gradients_accumulate_under_ddp_and_fsdp2,
    fsdp2_in_mixed_precision,
    quantized_layers_in_tensor_parallel,
    fp8_training_in_tensor_parallel,
    quantized_layers_under_fsdp2_and_ddp,
    the_report_knows_what_fsdp2_gathers,
]
