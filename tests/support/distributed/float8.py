"""FSDP2's all-gather of FP8 layers.

Every rank has the same batch, so the mean of their gradients has the bits of one process's.
"""

import io
import pickle
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import torch_cutlass
from tests.support.cases import Calls, normal
from torch_cutlass import conversion_report, reuse_fp8_weights
from torch_cutlass.compiler.projections import fuse_projections
from torch_cutlass.compiler.settings import Settings
from torch_cutlass.nn.float8_linear import Float8Conv1D

from .meshes import whole

PRECISIONS = "fp8", "fp8_block"
# The CPU then merges q, k and v too.
convert = partial(torch_cutlass.convert, replace_all=True)
assert_same = partial(assert_close, rtol=0, atol=0, equal_nan=True)


class Block(torch.nn.Module):
    """Two ranks' shards of 384 and of 128 rows share a block, and those of 256 do not."""

    def __init__(self):
        super().__init__()
        linear = partial(torch.nn.Linear, bias=False)
        self.q_proj, self.k_proj, self.v_proj = (linear(128, n) for n in (256, 128, 128))
        self.gate_proj, self.up_proj = linear(256, 384), linear(256, 384)
        self.down_proj = linear(384, 128)

    def forward(self, x):
        q = self.q_proj(x).view(2, 8, -1, 64).transpose(1, 2)
        k = self.k_proj(x).view(2, 8, -1, 64).transpose(1, 2)
        v = self.v_proj(x).view(2, 8, -1, 64).transpose(1, 2)
        mixed = (torch.cat([k, v], 1).tanh() * q).transpose(1, 2).flatten(2)
        return self.down_proj(F.silu(self.gate_proj(mixed)) * self.up_proj(mixed))


class Wrapped(torch.nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def _model(mesh, *blocks, dtype=torch.bfloat16):
    """No two rows, columns or blocks of a weight have the same maximum."""
    model = torch.nn.Sequential(*(blocks or [Block()])).to(mesh.device_type)
    for weight in model.parameters():
        weight.detach().mul_(torch.randn_like(weight).exp())
    return model.to(dtype)


def _sharded(model, mesh, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def _pair(mesh, precision, *blocks, **options):
    """A converted model and its sharded twin."""
    model = convert(_model(mesh, *blocks), precision)
    return model, _sharded(deepcopy(model), mesh, **options)


def _input(mesh, features=128):
    return normal(2, 8, features, device=mesh.device_type)


def _whole_gradient(parameter):
    """On a GPU, gloo lacks the collective that `full_tensor` calls."""
    if (grad := parameter.grad).is_cpu or not hasattr(grad, "placements"):
        return whole([grad])[0]
    shards = [torch.empty_like(grad.to_local()) for _ in range(grad.device_mesh.size())]
    torch.distributed.all_gather(shards, grad.to_local())
    return torch.cat(shards)


def _step(model, x):
    model.zero_grad()
    out = model(x := x.detach().requires_grad_())
    out.float().sin().sum().backward()
    return [out, x.grad, *map(_whole_gradient, model.parameters())]


@contextmanager
def _gathers():
    """The dtype of each of FSDP2's all-gathers, and its bytes over all ranks."""
    seen, gather = [], DefaultAllGather.__call__

    def recorded(self, output_tensor, *args, **kwargs):
        seen.append((output_tensor.dtype, output_tensor.nbytes))
        return gather(self, output_tensor, *args, **kwargs)

    with patch.object(DefaultAllGather, "__call__", recorded):
        yield seen


@contextmanager
def _saved_sizes():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        yield sizes


def _assert_sent(gathers, model, *widths):
    """Each has that many bytes for each parameter. Scales add 4 to a row at most."""
    count = sum(p.numel() for p in model.parameters())
    assert [dtype.itemsize for dtype, _ in gathers] == list(widths), gathers
    for (_, size), width in zip(gathers, widths, strict=True):
        assert count * width <= size <= count * (width if width > 1 else 1 + 4 / 128), gathers


def _widths(precision):
    return (1, 2) if precision == "fp8" else (1, 1)


def _details(model):
    return [x.detail for x in conversion_report(model).entries if x.outcome == "fp8"]


def fp8_is_gathered_with_the_bits_of_one_process(mesh):
    for precision, converts_first in product(PRECISIONS, (True, False)):
        model, x = _model(mesh), _input(mesh)
        twin = convert(deepcopy(model), precision) if converts_first else deepcopy(model)
        _sharded(twin, mesh)
        convert(model, precision)
        if not converts_first:
            convert(twin, precision)
        optimizers = [torch.optim.SGD(each.parameters(), lr=2**-6) for each in (model, twin)]
        for _ in range(2):
            assert ["FSDP2 gathers it in FP8" in x for x in _details(twin)] == [True] * 6
            expected = _step(model, x)
            with _gathers() as gathers, Calls() as calls:
                assert_same(_step(twin, x), expected)
            _assert_sent(gathers, model, *_widths(precision))
            assert calls.names.count("scaled_gemm") == 3 * 3  # q, k and v merge, as gate and up do.
            for optimizer in optimizers:
                optimizer.step()
        for context in (torch.no_grad, torch.inference_mode):
            with context(), _gathers() as gathers:
                assert_same(twin(x), model(x))
            _assert_sent(gathers, model, 1)


def fp8_is_made_from_the_dtype_of_the_policy(mesh):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for precision in PRECISIONS:
        model, x = convert(_model(mesh, dtype=torch.float32), precision), _input(mesh)
        mixed = _sharded(deepcopy(model), mesh, mp_policy=policy)
        plain = _sharded(deepcopy(model), mesh)
        with torch.autocast(mesh.device_type, torch.bfloat16):
            assert_same(_step(plain, x), _step(model, x))
        with _gathers() as gathers:
            assert_same(_step(mixed, x), _step(model.bfloat16(), x), check_dtype=False)
        _assert_sent(gathers, model, *_widths(precision))


def no_rank_keeps_a_whole_weight_for_backward(mesh):
    for precision in PRECISIONS:
        (_, twin), seen = _pair(mesh, precision), []
        twin[0].register_forward_pre_hook(
            lambda block, _, seen=seen: seen.append(block.q_proj.weight)
        )
        with _saved_sizes() as sizes:
            twin(_input(mesh).requires_grad_()).sum().backward()
        assert 0 < max(sizes) < 128 * 128
        with pytest.raises(RuntimeError, match="FSDP2 has freed this gathered weight"):
            seen[0].sum()


class Conv1D(Float8Conv1D):
    bias = None

    def __init__(self, inputs, outputs, recipe="block"):
        super().__init__()
        self.recipe = recipe
        self.weight = torch.nn.Parameter(torch.randn(inputs, outputs) / 16)


def blocks_that_span_shards_ragged_edges_and_infinities(mesh):
    layers = (torch.nn.Linear(144, n, False) for n in (128, 640))
    for layer, spot in product((*layers, Conv1D(144, 256)), (None, torch.inf, -torch.nan)):
        model, x = convert(_model(mesh, deepcopy(layer)), "fp8_block"), _input(mesh, 144)
        weight = model[0].weight.detach()
        weight[:, 128:].mul_(spot is None)
        if spot is not None:
            weight[len(weight) // 2, 3] = spot
        with _gathers() as gathers:
            actual = _step(_sharded(deepcopy(model), mesh), x)
        assert_same(actual, _step(model, x))
        assert actual[0].isnan().any() == (spot is not None)
        _assert_sent(gathers, model, 1, 1)


def checkpointing_of_gathered_weights(mesh):
    saving = partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
    )
    ways = {"use_reentrant": True}, {"use_reentrant": False}
    for precision, way in product(PRECISIONS, (*ways, ways[1] | {"context_fn": saving})):
        model, twin = _pair(mesh, precision, Wrapped(Block(), partial(checkpoint, **way)))
        with _gathers() as gathers:
            assert_same(_step(twin, x := _input(mesh)), _step(model, x))
        _assert_sent(gathers, model, *_widths(precision))
    for precision, way in product(PRECISIONS, ways):
        model = convert(_model(mesh, Wrapped(Block(), partial(checkpoint, **way))), precision)
        twin = deepcopy(model)
        fully_shard(twin[0].inner, mesh=mesh)
        assert_same(_step(fully_shard(twin, mesh=mesh), x), _step(model, x))
        assert "FSDP2 gathers it in FP8" in _details(twin)[0]


def _routed(experts, x):
    ids = torch.arange(32, device=x.device).view(16, 2) * 7 % 4
    return experts(x.flatten(0, 1), ids, x.flatten(0, 1)[:, :2].sigmoid())


def experts_are_gathered_in_fp8(mesh):
    for precision, is_compiled in (("fp8", False), ("fp8_block", False), ("fp8", True)):
        model, twin = _pair(
            mesh, precision, Wrapped(torch_cutlass.nn.Experts(4, 128, 256), _routed)
        )
        for block in (*model, *twin) if is_compiled else ():
            block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
        with _gathers() as gathers, _saved_sizes() as sizes:
            actual = _step(twin, x := _input(mesh))
        assert_same(actual, _step(model, x))
        _assert_sent(gathers, model, *_widths(precision))
        assert max(sizes) < model[0].inner.down_proj.numel()
        assert "FSDP2 gathers it in FP8" in _details(twin)[0]


def _reads_weight(block, x):
    return block(x) + F.linear(x, block.k_proj.weight) + x @ block.v_proj.weight.T[:, :128]


def a_parent_reads_the_exact_weight(mesh):
    for precision in PRECISIONS:
        model, twin = _pair(mesh, precision, Wrapped(Block(), _reads_weight))
        for _ in range(2):
            assert_same(_step(twin, x := _input(mesh)), _step(model, x))
        reads = ["something reads it in high precision" in x for x in _details(twin)]
        assert reads[1:] == [True, True, False, False, False]


def merged_layers_may_be_gathered_in_different_ways(mesh):
    """A block of the merged weights has rows of q, which comes in high precision, and of k."""
    block = Block()
    block.q_proj, block.v_proj = (torch.nn.Linear(128, n, False) for n in (192, 64))
    block.gate_proj, block.up_proj = (torch.nn.Linear(192, 384, False) for _ in range(2))
    model, twin = _pair(mesh, "fp8_block", block)
    for _ in range(2):
        assert_same(_step(twin, x := _input(mesh)), _step(model, x))
    assert ["it in FP8" in detail for detail in _details(twin)] == [False] * 3 + [True] * 3


def after_unshard_one_rank_may_read_save_and_write(mesh):
    model, twin = _pair(mesh, "fp8_block")
    _step(twin, x := _input(mesh))
    twin[0].unshard()
    weight, expected = twin[0].up_proj.weight, model[0].up_proj.weight
    if mesh.get_rank() == 0:
        for copy in (pickle.loads(pickle.dumps(weight)), weight.detach().clone(), deepcopy(weight)):
            assert type(copy) in (torch.Tensor, torch.nn.Parameter)
            assert_same(copy, expected)
        assert weight[1].data_ptr() - weight.data_ptr() == weight[0].nbytes
        assert weight[3].tolist() == expected[3].tolist()
    for each in (weight, expected):
        each.data[5] += 1
        each.data = each.data.flip(0)
    assert_same(twin(x), model(x))


def _fusing_backend(module, inputs):
    """The backend's fusions of layers, without Inductor's time."""
    fuse_projections(module.graph, Settings(), outcomes := [])
    assert len(outcomes) == 3
    module.recompile()
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


def compiled_blocks_take_gathered_fp8(mesh):
    """Two blocks share a graph, in which q, k and v are merged by the backend."""
    fusing = "cutlass" if mesh.device_type == "cuda" else _fusing_backend
    cases = [(precision, Block.__call__, fusing) for precision in PRECISIONS]
    for precision, call, backend in (*cases, ("fp8_block", _reads_weight, "aot_eager")):
        torch.compiler.reset()
        model = _model(mesh, Wrapped(Block(), call), Wrapped(Block(), call))
        twin, x = deepcopy(convert(model, precision, skip_fusions=["qkv"])), _input(mesh)
        for block in (*model, *twin):
            block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
        _sharded(twin, mesh)
        for _ in range(2):
            with _gathers() as gathers:
                assert_same(_step(twin, x), _step(model, x))
        if call is not _reads_weight:
            _assert_sent(gathers, model[0], *sorted(_widths(precision) * 2))


def sharded_state_stays_plain_from_the_meta_device_on(mesh):
    model, x = convert(_model(mesh), "fp8_block"), _input(mesh)
    twin = _sharded(deepcopy(model).to("meta"), mesh).to_empty(device=mesh.device_type)
    for assign in (False, True):
        for weight in model.parameters():
            weight.detach().neg_()
        state = _sharded(deepcopy(model), mesh).state_dict()
        twin.load_state_dict(state, assign=assign)
        with _gathers() as gathers:
            assert_same(_step(twin, x), _step(model, x))
        _assert_sent(gathers, model, 1, 1)
    for each in (*twin.parameters(), *twin.state_dict().values()):
        with torch.no_grad():
            assert b"cutlass" not in pickle.dumps(each.to_local())
    torch.save(twin.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert_same(dict(zip(loaded, whole(loaded.values()), strict=True)), dict(model.state_dict()))
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (twin, model)]
    assert_close(*whole(norms))


def settings_may_change_between_steps(mesh):
    (model, twin), x = _pair(mesh, "fp8"), _input(mesh)
    steps = ("fp8", True, 1, 2), ("fp8", False, 2), ("fp8_block", False, 1), ("fp8", True, 1, 2)
    for precision, reshards, *widths in steps:
        convert(twin, precision)[0].set_reshard_after_forward(reshards)
        with _gathers() as gathers:
            assert_same(_step(twin, x), _step(convert(model, precision), x))
        _assert_sent(gathers, model, *widths)


def the_report_says_why_a_gather_is_wide(mesh):
    def tied():
        layers = torch.nn.Linear(128, 128, False), torch.nn.Linear(128, 128, False)
        layers[1].weight = layers[0].weight
        return torch.nn.Sequential(*layers)

    linear, x = partial(torch.nn.Linear, 128, bias=False), _input(mesh)
    cases = [
        ("it is tied", "fp8_block", tied(), {}),
        ("no multiple of 128", "fp8_block", linear(192), {}),
        ("not equal parts", "fp8", linear(65), {}),
        ("not equal parts", "fp8", linear(128), {"shard_placement_fn": lambda _: Shard(1)}),
        ("serves backward too", "fp8", linear(128), {"reshard_after_forward": False}),
        ("a Conv1D's rows", "fp8", Conv1D(128, 128, "row"), {}),
    ]
    for cause, precision, block, options in cases:
        model = convert(_model(mesh, block), precision)
        twin = _sharded(deepcopy(model), mesh, **options)
        with _gathers() as gathers:
            assert_same(_step(twin, x), _step(model, x))
        assert {dtype for dtype, _ in gathers} == {torch.bfloat16}
        assert {cause in detail for detail in _details(twin)} == {True}, _details(twin)
    root = fully_shard(convert(_model(mesh), "fp8"), mesh=mesh)
    assert "serves backward too" in _details(root)[0]
    late = _sharded(deepcopy(model := _model(mesh)), mesh)
    _step(late, x)
    assert_same(_step(convert(late, "fp8"), x), _step(convert(model, "fp8"), x))
    assert "when the model first ran" in _details(late)[0]


def fp8_layers_in_two_mesh_axes(mesh):
    """Sharded within a replica, and then with a tensor-parallel axis of one rank."""
    names, x = ("outer", "inner"), _input(mesh)
    ranks = partial(DeviceMesh, mesh.device_type, mesh_dim_names=names)
    layers = torch.nn.Linear(128, 256, False), torch.nn.Linear(256, 128, False)
    model = convert(_model(mesh, torch.nn.Sequential(*layers)), "fp8_block")
    with _gathers() as gathers:
        assert_same(_step(_sharded(deepcopy(model), ranks(mesh.mesh[None])), x), _step(model, x))
    _assert_sent(gathers, model, 1, 1)
    grid, twin = ranks(mesh.mesh[:, None]), deepcopy(model)
    parallelize_module(twin, grid["inner"], {"0.0": ColwiseParallel(), "0.1": RowwiseParallel()})
    with _gathers() as gathers:
        assert_same(_step(_sharded(twin, grid["outer"]), x), _step(model, x))
    _assert_sent(gathers, model, 1, 1)


def reuse_sees_each_all_gather(mesh):
    """Without resharding after forward, the row recipe's weights come in high precision."""
    for precision in PRECISIONS:
        model, twin = _pair(mesh, precision, reshard_after_forward=False)
        x = _input(mesh)
        # A storage that is gathered into again often has its old address.
        with reuse_fp8_weights(), patch.object(torch.nn.Parameter, "data_ptr", lambda _: 0):
            for _ in range(2):
                assert_same(_step(twin, x), _step(model, x))
                for weight in (*model.parameters(), *twin.parameters()):
                    weight.detach().mul_(-2)


# These also run on two ranks that share a GPU.
ON_A_GPU = [
    fp8_is_gathered_with_the_bits_of_one_process,
    fp8_is_made_from_the_dtype_of_the_policy,
    blocks_that_span_shards_ragged_edges_and_infinities,
    checkpointing_of_gathered_weights,
    experts_are_gathered_in_fp8,
    a_parent_reads_the_exact_weight,
    compiled_blocks_take_gathered_fp8,
]
SCENARIOS = [
    *ON_A_GPU,
    no_rank_keeps_a_whole_weight_for_backward,
    merged_layers_may_be_gathered_in_different_ways,
    after_unshard_one_rank_may_read_save_and_write,
    sharded_state_stays_plain_from_the_meta_device_on,
    settings_may_change_between_steps,
    the_report_says_why_a_gather_is_wide,
    fp8_layers_in_two_mesh_axes,
    reuse_sees_each_all_gather,
]
