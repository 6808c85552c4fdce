"""`Float8InferenceLinear`, and the FP8 checkpoints that both FP8 layers load."""

from copy import deepcopy

import pytest
import torch

from tests.support.cases import normal, wide
from torch_cutlass.nn import Float8InferenceLinear, Float8Linear

FP8 = torch.float8_e4m3fn
N, K = 200, 272
SCALES = [
    ("weight_scale", ()),
    ("weight_scale", (1,)),
    ("weight_scale", (N,)),
    ("weight_scale", (N, 1)),
    ("weight_scale", (2, 3)),
    ("weight_scale_inv", ()),
    ("weight_scale_inv", (2, 3)),
]


def checkpoint(name="weight_scale", shape=(N, 1), dtype=torch.float32):
    """A layer's tensors, and the weight that they mean."""
    scale = (2.0 ** torch.randn(shape) / 1000).to(dtype)
    state = {"weight": normal(N, K, scale=60).to(FP8), name: scale, "bias": normal(N)}
    if shape == (2, 3):
        return state, wide(state["weight"]) * torch.kron(wide(scale), torch.ones(128, 128))[:N, :K]
    return state, wide(state["weight"]) * wide(scale).reshape(-1, 1)


def loaded(state, device="cpu", **keywords):
    layer = Float8InferenceLinear(K, N, device=device, dtype=torch.bfloat16)
    layer.load_state_dict(state, **keywords)
    return layer


def assert_near(actual, expected, tolerance):
    assert (wide(actual) - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("name", "shape"), SCALES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_checkpoint_gives_its_product_and_gradients(name, shape, dtype, device):
    state, weight = checkpoint(name, shape, dtype)
    layer = loaded(state, device)
    assert layer.recipe == ("block" if shape == (2, 3) else "row")
    # Signs quantize exactly.
    x, grad = normal(2, 5, K, device=device).sign().requires_grad_(), normal(2, 5, N, device=device)
    out = layer(x)
    assert_near(out, wide(x) @ weight.T + wide(state["bias"]), 2**-8)
    out.backward(grad)
    assert_near(x.grad, wide(grad) @ weight, 0.035)
    assert_near(layer.bias.grad, wide(grad).sum((0, 1)), 2**-8)


@pytest.mark.parametrize("name", ["input_scale", "activation_scale"])
def test_a_static_input_scale_is_used_and_saturates(name, device):
    state, weight = checkpoint()
    layer = loaded(state | {name: torch.tensor(2**-8).bfloat16()}, device)
    x = normal(9, K, device=device)
    seen = wide((wide(x) * 256).clamp(-448, 448).to(FP8)) / 256
    assert_near(layer(x), seen @ weight.T + wide(state["bias"]), 2**-8)
    assert torch.equal(loaded(layer.state_dict(), device)(x), layer(x))


@pytest.mark.parametrize(("name", "shape"), [SCALES[2], SCALES[-1]], ids=str)
def test_casts_and_copies_keep_the_weight_and_scales(name, shape, device):
    state = checkpoint(name, shape)[0] | {"input_scale": torch.tensor(0.0123)}
    layer, x = loaded(state).to(device, torch.float16), normal(9, K, device=device)
    assert layer.bias.dtype == torch.float16
    layer.type(torch.float32).bfloat16()
    on_meta = loaded(state, "meta", assign=True).to(device)
    assert {x.dtype for x in layer.weight.parts if x is not None} == {FP8, torch.float32}
    with torch.no_grad():
        expected = loaded(state, device)(x)
        for copy in (layer, on_meta, deepcopy(layer)):
            assert torch.equal(copy(x), expected)


def test_it_compiles_and_saves(tmp_path, device):
    layer, x = loaded(checkpoint()[0], device), normal(9, K, device=device)
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
    torch.save(layer, tmp_path / "layer")
    assert torch.equal(torch.load(tmp_path / "layer", weights_only=False)(x), layer(x))


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_a_trained_layer_gives_the_same_bits_for_inference(recipe, device):
    trained = Float8Linear(K, N, device=device, dtype=torch.bfloat16, recipe=recipe)
    new = Float8InferenceLinear(K, N, device=device, dtype=torch.bfloat16, recipe=recipe)
    new.load_state_dict(trained.state_dict())
    x = normal(9, K, device=device)
    for layer in (trained.for_inference(), new):
        assert (layer.weight.dtype, layer.weight.parts.codes.dtype) == (torch.bfloat16, FP8)
        assert torch.equal(layer(x), trained(x))


@pytest.mark.parametrize(("name", "shape"), [SCALES[0], SCALES[2], SCALES[-1]], ids=str)
def test_the_training_layer_widens_a_checkpoint(name, shape):
    state, weight = checkpoint(name, shape)
    layer = Float8Linear(K, N)
    layer.load_state_dict(state | {"input_scale": torch.ones(())})
    torch.testing.assert_close(layer.weight.detach(), weight.float())


@pytest.mark.parametrize("kind", [Float8Linear, Float8InferenceLinear])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": None}, "weight_scale"),
        ({"weight_scale": torch.ones(4, 5)}, r"shape \(4, 5\), but .* \(2, 3\) for blocks of 128"),
        ({"weight_scale": torch.ones(N).byte()}, "torch.uint8, but must be floating-point"),
        ({"weight": torch.ones(N, K).to(torch.float8_e4m3fnuz)}, "weight is torch.float8_e4m3fnuz"),
        ({"input_scale": torch.ones(K)}, "input_scale has shape .* must hold one value"),
    ],
)
def test_other_checkpoints_are_refused(kind, changes, message):
    state = {key: x for key, x in (checkpoint()[0] | changes).items() if x is not None}
    with pytest.raises(RuntimeError, match=message):
        kind(K, N).load_state_dict(state)


@pytest.mark.parametrize("strict", [True, False])
def test_a_weight_without_an_input_scale_drops_the_previous_one(strict):
    state, x = checkpoint()[0], normal(9, K)
    layer = loaded(state | {"input_scale": torch.tensor(1e-4)})
    layer.load_state_dict({"bias": state["bias"]}, strict=False)
    assert layer.input_scale is not None
    layer.load_state_dict(state, strict=strict)
    assert torch.equal(layer(x), loaded(state)(x))
