"""`Int4Linear` as a module. tests/checkpoints/test_checkpoints.py fills it from GPTQ and AWQ."""

import pickle
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from transformers.pytorch_utils import Conv1D

from tests.support.cases import assert_as_accurate, normal, wide
from tests.support.upstream_packers import SUPPORTED, saved
from torch_cutlass import unpack_weight
from torch_cutlass.nn import Int4Linear

SAMPLE = "autogptq_act_order"


def packed_and_plain(device="cpu"):
    layers = Int4Linear.from_gptq(**saved(SAMPLE)), SUPPORTED[SAMPLE].linear()
    return [layer.to(device, torch.bfloat16) for layer in layers]


def blank(device=None):
    return Int4Linear(128, 32, True, device, torch.bfloat16, group_size=64, act_order=True)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zero_points", [True, False])
@pytest.mark.parametrize(("k", "group_size"), [(96, 32), (256, 128), (75, -1)])
def test_from_linear_rounds_to_the_nearest_level(bits, zero_points, k, group_size, device):
    linear = torch.nn.Linear(k, 21, device=device, dtype=torch.bfloat16).requires_grad_(False)
    linear.weight[0], linear.weight[1] = 0, linear.weight[1].abs()
    layer = Int4Linear.from_linear(
        linear, group_size=group_size, zero_points=zero_points, bits=bits
    )
    steps = wide(layer.scales).repeat_interleave(layer.group_size, 0)
    default = {4: 8, 8: 0}[bits]
    zeros = wide(layer.zeros).repeat_interleave(layer.group_size, 0) if zero_points else default
    held = (wide(unpack_weight(layer.weight.parts.codes, k)) - zeros) * steps
    assert ((held - wide(linear.weight).T).abs() <= steps * 0.5001).all()
    assert (steps[:, 1:] <= 1.01 * k**-0.5 / (2 ** (bits - 1) - 1)).all()
    weight = held.T.to(device, torch.bfloat16)
    inputs = [normal(2, 9, k, device=device)]
    assert_as_accurate(layer, lambda x: F.linear(x, weight.to(x), linear.bias.to(x)), inputs)


def test_from_linear_takes_a_conv1d():
    conv, linear = Conv1D(8, 64), torch.nn.Linear(64, 8)
    linear.load_state_dict({"weight": conv.weight.T, "bias": conv.bias})
    states = [Int4Linear.from_linear(x, group_size=32).state_dict() for x in (conv, linear)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [5, 300])
def test_lora_gets_the_gradients_of_a_dense_layer(rows, device):
    def with_lora(base):
        return lambda x, down, up: base(hidden := x + x @ down @ down.T) + hidden @ down @ up

    layer, linear = packed_and_plain(device)
    inputs = [normal(*x, device=device, scale=0.3) for x in ((rows, 128), (128, 8), (8, 32))]
    dense = with_lora(lambda x: F.linear(x, linear.weight.to(x), linear.bias.to(x)))
    assert_as_accurate(with_lora(layer), dense, inputs)
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


COPIES = {
    "deepcopy": deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "casts": lambda layer: layer.half().type(torch.float32).to(torch.bfloat16),
    "compile": lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_gives_the_same_bits(copy, device):
    layer, x = packed_and_plain(device)[0], normal(7, 128, device=device)
    expected = layer(x)
    assert torch.equal(COPIES[copy](layer)(x), expected)
    assert (layer.codes.dtype, layer.input_order.dtype) == (torch.uint8, torch.int32)


def test_a_state_dict_fills_a_new_layer(device):
    layer, x = packed_and_plain(device)[0], normal(7, 128, device=device)
    assert not blank(device)(x).any()
    emptied = blank("meta").to_empty(device=device)
    for new, assign in ((blank(device), False), (blank("meta"), True), (emptied, False)):
        new.load_state_dict(layer.state_dict(), assign=assign)
        assert torch.equal(new(x), layer(x))
    emptied.reset_parameters()
    torch.testing.assert_close(emptied.state_dict(), blank(device).state_dict())


def test_a_newer_format_is_refused():
    layer, new = packed_and_plain()[0], blank()
    assert layer.state_dict()["format_version"] == 1
    layer.format_version = 2
    with pytest.raises(RuntimeError, match=r"format_version is 2, but .* a newer torch_cutlass"):
        new.load_state_dict(layer.state_dict(), strict=False)
    assert not new.codes.any()
    with pytest.raises(RuntimeError, match="format_version is 2"):
        pickle.loads(pickle.dumps(layer))


def test_fp32_inputs_are_rounded_to_16_bits(device):
    layer, x = packed_and_plain(device)[0], torch.randn(3, 128, device=device)
    expected = layer(x.bfloat16())
    torch.testing.assert_close(layer.float()(x), expected.float(), rtol=0, atol=0)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(layer(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Int4Linear(96, 8), "group_size is 128, but must be .* divides in_features, 96"),
        (lambda: Int4Linear(128, 8, bits=3), "bits is 3, but must be 4 or 8"),
        (lambda: Int4Linear(75, 8, group_size=-1)(normal(2, 74)), r"shape \(\.\.\., 75\)"),
        (lambda: Int4Linear.from_linear(blank()), "that is not quantized"),
        (lambda: blank().load_state_dict(torch.nn.Linear(128, 32).state_dict()), "from_linear"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


def test_an_odd_number_of_outputs_saves_as_safetensors():
    layer = Int4Linear.from_linear(torch.nn.Linear(256, 33, dtype=torch.bfloat16))
    new, x = Int4Linear(256, 33, dtype=torch.bfloat16), normal(3, 256)
    new.load_state_dict(load(save(layer.state_dict())))
    assert torch.equal(new(x), layer(x))


def test_a_layer_on_the_meta_device_gives_one_to_load_into():
    linear, x = torch.nn.Linear(256, 32, dtype=torch.bfloat16).eval(), normal(3, 256)
    layer = Int4Linear.from_linear(linear, group_size=64)
    empty = Int4Linear.from_linear(linear.to("meta"), group_size=64)
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(empty(x), layer(x))
    assert not layer.training
