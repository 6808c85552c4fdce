"""q, k and v in one launch, against the layers, norms and RoPE as models write them."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from tests.support.emulator.gpu import EmulatedGpu
from tests.support.projection_cases import error
from tests.support.rowwise_reference import plain_norm, plain_rope
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.ops.fused.heads_gemm import HEADS_GEMM
from torch_cutlass.ops.fused.projected_heads import project_heads
from torch_cutlass.ops.fused.stack import Adapter, Projection
from torch_cutlass.ops.rowwise.formulas import Norm
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.heads_gemm import Projections, pays
from torch_cutlass.planner.problem import Options

SPECS = list(Manifest())
BATCH, TOKENS, K = 3, 50, 72


@dataclass(frozen=True)
class Attention:
    dim: int = 64
    heads: tuple = (3, 1, 1)
    biases: str = ""
    norms: str = ""
    offset: float = 0.0
    turns: bool = True
    half_tables: bool = False
    heads_first: bool = False
    is_one_layer: bool = False
    frozen: tuple = ()

    @property
    def widths(self):
        return [count * self.dim for count in self.heads]

    def tensors(self, dtype, device):
        layers = dict(zip("qkv", self.widths, strict=True))
        layers = {"q": sum(self.widths)} if self.is_one_layer else layers
        made = {"x": torch.randn(BATCH, TOKENS, K)}
        made |= {name: torch.randn(n, K) / K**0.5 for name, n in layers.items()}
        made |= {f"{name}_bias": torch.randn(layers[name]) for name in self.biases}
        made |= {f"{name}_weight": torch.randn(self.dim) for name in self.norms}
        if self.turns:
            angles = 7 * torch.rand(1, 1, TOKENS, self.dim // (1 + self.half_tables))
            made |= {"cos": angles.cos(), "sin": angles.sin()}
        return {name: x.to(device, dtype) for name, x in made.items()}

    def parts(self, t):
        layers = [Projection(t[name], t.get(f"{name}_bias")) for name in "qkv" if name in t]
        norms = [
            Norm(t[f"{x}_weight"], None, 1e-3, offset=self.offset) if x in self.norms else None
            for x in "qk"
        ]
        return layers, norms, (t.get("cos"), t.get("sin"))

    def ours(self, t):
        layers, norms, tables = self.parts(t)
        form = {"heads_first": self.heads_first, "half_tables": self.half_tables}
        form["out_dtypes"] = [t["x"].dtype] * 3
        return project_heads(t["x"], layers, self.widths, self.dim, norms, *tables, **form)

    def theirs(self, t):
        layers, norms, tables = self.parts(t)
        packed = torch.cat([F.linear(t["x"], *layer[:2]) for layer in layers], -1)
        *turning, v = packed.unflatten(-1, (-1, self.dim)).transpose(1, 2).split(self.heads, 1)
        normed = map(plain_norm, turning, norms)
        return *(plain_rope(x, *tables, half_tables=self.half_tables) for x in normed), v

    def values(self, function, tensors, used="qkv", order=1):
        """The results, and the derivatives of that order."""
        leaves = {
            name: x.clone().requires_grad_()
            for name, x in tensors.items()
            if name not in ("cos", "sin", *self.frozen)
        }
        found = dict(zip("QKV", function(tensors | leaves), strict=True))
        outs = [found[name.upper()] for name in used]
        for step in range(order):
            seeds = [torch.arange(x.numel(), device=x.device).view(x.shape) % 5 - 2 for x in outs]
            loss = sum((x * y).sum() for x, y in zip(outs, seeds, strict=True))
            outs = torch.autograd.grad(
                loss, [*leaves.values()], create_graph=step < order - 1, materialize_grads=True
            )
        return found | dict(zip(leaves, outs, strict=True))


LAYERS = [
    Attention(),
    Attention(128, (2, 1, 1), norms="qk"),
    Attention(256, (1, 1, 1), norms="qk", offset=1.0),
    Attention(heads=(5, 2, 2), biases="qkv", half_tables=True, heads_first=True),
    Attention(heads=(2, 2, 2), biases="qv", turns=False),
    Attention(128, (2, 1, 1), biases="q", norms="k", is_one_layer=True),
    Attention(norms="qk", biases="qkv", frozen=("k", "q_weight", "v_bias")),
    Attention(norms="q", frozen=("x", "q", "k", "v")),
]


def assert_accurate(layer, function, tensors, **how):
    exact = layer.values(layer.theirs, {name: x.double() for name, x in tensors.items()}, **how)
    eager, ours = (layer.values(each, tensors, **how) for each in (layer.theirs, function))
    for name, truth in exact.items():
        assert (ours[name].shape, ours[name].dtype) == (truth.shape, tensors["x"].dtype), name
        if truth.any():
            assert error(ours[name], truth) <= 2 * error(eager[name], truth), name
        else:
            assert not ours[name].any(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_values_and_gradients(layer, dtype, device):
    assert_accurate(layer, layer.ours, layer.tensors(dtype, device))


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_plans_on_the_emulator(layer, monkeypatch):
    def emulated(tensors):
        with EmulatedGpu(monkeypatch, SPECS):
            return layer.ours(tensors)

    assert_accurate(layer, emulated, layer.tensors(torch.bfloat16, "cpu"))


def test_an_unused_result_has_no_gradient(device):
    layer = LAYERS[1]
    assert_accurate(layer, layer.ours, layer.tensors(torch.bfloat16, device), used="k")


@pytest.mark.parametrize("layer", LAYERS[:7], ids=str)
def test_second_derivatives(layer):
    tensors = layer.tensors(torch.float64, "cpu")
    ours, exact = (layer.values(each, tensors, order=2) for each in (layer.ours, layer.theirs))
    torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("heads_first", [False, True])
def test_each_result_has_memory_of_its_own(heads_first, device):
    layer = Attention(heads_first=heads_first)
    for x in layer.ours(layer.tensors(torch.bfloat16, device)):
        assert (x if heads_first else x.transpose(1, 2)).is_contiguous()
        assert x.untyped_storage().nbytes() == x.nbytes


@pytest.mark.parametrize(
    "change",
    [
        {"interleaved": True},
        {"head_dim": 32},
        {"half_tables": True},
        {"out_dtypes": [torch.float32] * 3},
        {"norms": [Norm(None, None, 1e-3, centers=True)]},
        {"norms": [None, Norm(None, torch.ones(64).bfloat16(), 1e-3)]},
        {"norms": [Norm(torch.ones(64), None, 1e-3)]},
        {"cos": torch.ones(32).bfloat16(), "sin": torch.ones(32).bfloat16()},
        {"projections": [Projection(torch.ones(K, 320).bfloat16().T)]},
        {"projections": [Projection(torch.ones(320, K).bfloat16(), None, Adapter(None, None))]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_it_declines_what_the_kernel_does_not_compute(change):
    layer = Attention()
    tensors = layer.tensors(torch.bfloat16, "cpu")
    layers, norms, (cos, sin) = layer.parts(tensors)
    given = {"projections": layers, "widths": layer.widths, "head_dim": 64, "norms": norms}
    given |= {"cos": cos, "sin": sin, "out_dtypes": [torch.bfloat16] * 3}
    assert project_heads(tensors["x"], **given) is not None
    assert project_heads(tensors["x"], **given | change) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_dim": 96}, "head_dim is 96"),
        ({"k": torch.ones(60, K).bfloat16()}, r"k has shape \(60, 72\)"),
        ({"v_bias": torch.ones(64)}, "v_bias"),
        ({"q_weight": torch.ones(64).bfloat16()}, "q has no norm"),
        (dict.fromkeys(("cos", "sin"), torch.ones(8).bfloat16()), "must turn all of a head"),
    ],
)
def test_errors(change, message):
    given = dict.fromkeys(("q_bias", "k_bias", "v_bias", "q_weight", "k_weight", "q_eps", "k_eps"))
    given |= {"q_offset": 0, "k_offset": 0, "head_dim": 64, "heads_first": False, "saves": False}
    with pytest.raises(RuntimeError, match=message):
        HEADS_GEMM(**given | Attention().tensors(torch.bfloat16, "cpu") | change)


@pytest.mark.parametrize(
    ("asked", "in_training", "in_inference"),
    [
        ((8192, (2048, 512, 512), 2048, True), True, True),
        # Most of one long wave would be idle.
        ((130, (1024, 128, 128), 8192, True), False, False),
        ((100, (768, 768, 768), 768, True), False, False),
        # With no RoPE it saves only launches, and a small copy.
        ((300, (768, 768, 768), 768, False), True, True),
        ((30000, (768, 768, 768), 768, False), False, True),
    ],
)
def test_when_it_pays(asked, in_training, in_inference):
    (spec,) = Manifest(include=["*heads_gemm_bf16*"])
    found = [pays(spec, GPUS["H100"], Options(), Projections(*asked, x)) for x in (True, False)]
    assert found == [in_training, in_inference]
