"""The convolution ops on the CPU: values, derivatives, PyTorch's transforms, and errors."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from tests.support.conv_cases import (
    CASES,
    FAR,
    QUANTIZED_RESULTS,
    channels_last,
    check_named_padding,
    check_opinfo_samples,
    check_quantized,
)
from torch_cutlass.ops.conv import conv2d, conv3d, conv_transpose2d, quantized_conv2d

INT8 = torch.int8


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("case", CASES + FAR, ids=str)
def test_values_and_gradients_are_exact(case):
    case.check("cpu", torch.bfloat16, channels_last)
    case.check("cpu", torch.float32, torch.Tensor.contiguous)


def test_opinfo_samples():
    check_opinfo_samples("cpu")


@pytest.mark.parametrize(
    ("op", "weight"),
    [
        (partial(conv2d, stride=2, padding=(1, 0), activation="silu"), (2, 2, 2, 2)),
        (partial(conv_transpose2d, stride=2, output_padding=(1, 0), groups=2), (2, 1, 2, 1)),
    ],
)
def test_derivatives_of_two_orders(op, weight):
    inputs = doubles((1, 2, 3, 3), weight, (2,))
    assert torch.autograd.gradcheck(op, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(op, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations(activation):
    x, weight, bias = (x.detach() for x in doubles((2, 3, 4, 4, 4), (5, 3, 2, 2, 2), (5,)))
    theirs = {"gelu_tanh": partial(F.gelu, approximate="tanh")}.get(activation)
    expected = (theirs or getattr(F, activation))(F.conv3d(x, weight, bias))
    torch.testing.assert_close(conv3d(x, weight, bias, activation=activation), expected)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_results_and_gradients_keep_the_memory_format(layout):
    x, weight = (layout(x) for x in doubles((2, 3, 5, 5), (4, 3, 2, 2)))
    out = conv2d(x, weight)
    gradients = torch.autograd.grad(out.sum(), (x, weight))
    assert out.stride() == layout(torch.empty(out.shape)).stride()
    assert [each.stride() for each in gradients] == [x.stride(), weight.stride()]


def test_per_sample_gradients():
    x, weight = (x.detach() for x in doubles((3, 2, 5, 5), (4, 2, 3, 3)))

    def gradients(op):
        loss = torch.func.grad(lambda weight, x: op(x, weight, stride=2).square().sum())
        return torch.func.vmap(loss, (None, 0))(weight, x)

    torch.testing.assert_close(gradients(conv2d), gradients(F.conv2d))


def test_autocast_and_flops():
    x, weight = (torch.randint(3, shape).float() for shape in ((2, 4, 7, 7), (6, 2, 3, 3)))
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        out = conv2d(x, weight.requires_grad_(), padding="same", groups=2)
        out.sum().backward()
    assert torch.equal(out, F.conv2d(x, weight, padding=1, groups=2).bfloat16())
    assert out.dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * 2 * out.numel() * weight[0].numel()


def test_one_compiled_graph_serves_many_sizes():
    def layer(op, x, weight):
        return op(x, weight, stride=2, padding=1)

    torch.compiler.reset()
    compiled = torch.compile(partial(layer, conv2d), backend="aot_eager", fullgraph=True)
    for batch, size, stance in ((2, 7, "default"), (3, 9, "default"), (5, 11, "fail_on_recompile")):
        inputs = [channels_last(x) for x in doubles((batch, 3, size, size), (4, 3, 3, 3))]
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.compiler.set_stance(stance):
            ours, theirs = compiled(*inputs), layer(F.conv2d, *inputs)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (ours, theirs)))


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return conv2d(x, weight, padding="same", activation="relu")

    inputs = tuple(x.detach() for x in doubles((2, 3, 5, 5), (4, 3, 3, 3)))
    exported = torch.export.export(Layer(), inputs).module()
    torch.testing.assert_close(exported(*inputs), F.conv2d(*inputs, padding=1).relu())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_integer_convolution_is_exact(bits, transposed):
    for result in QUANTIZED_RESULTS:
        check_quantized("cpu", bits, transposed, *result, channels_last)


def test_four_bit_operands_saturate_and_one_scale_serves_all():
    x = torch.tensor([100, -100], dtype=INT8).view(2, 1, 1, 1)
    out = quantized_conv2d(x, torch.ones(2, 1, 1, 1, dtype=INT8), torch.tensor(2.0), bits=4)
    assert out.flatten().tolist() == [14, 14, -16, -16]


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_integer_convolution_takes_padding_by_name(padding):
    check_named_padding("cpu", padding)


@pytest.mark.parametrize("op", [conv2d, conv3d, conv_transpose2d])
def test_sizes_may_be_numpy_integers(op):
    x, weight = (torch.randint(-2, 3, (2, 2, 5, 5, 5)[: 4 + (op is conv3d)]).double() for _ in "xw")
    sizes = {"stride": np.int64(2), "padding": np.int32(3), "dilation": np.uint8(2)}
    assert torch.equal(op(x, weight, **sizes), getattr(F, op.__name__)(x, weight, **sizes))


def test_a_scale_has_no_gradient():
    x, scale = torch.ones(1, 1, 2, 2, dtype=INT8), torch.ones(1, requires_grad=True)
    out = quantized_conv2d(x, x, scale, out_dtype=torch.float32)
    with pytest.raises(RuntimeError, match="quantized_conv2d: scale has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (conv2d, {"input": (4, 4)}, "must have 3 or 4 axes"),
        (conv2d, {"weight": (4, 4, 3)}, "must have 4 axes"),
        (conv2d, {"weight": (4, 3, 3, 3)}, "must have 3 channels"),
        (conv2d, {"weight": (4, 4, 6, 3)}, "pad the input"),
        (conv2d, {"weight": (4, 4, 0, 3)}, "no spatial axis may be empty"),
        (conv2d, {"bias": (3,)}, "one value for each channel"),
        (conv2d, {"groups": 3}, "groups=3 must divide"),
        (conv2d, {"groups": 0}, "groups is 0"),
        (conv2d, {"stride": [0, 1]}, "stride is"),
        (conv2d, {"dilation": [1, 1, 1]}, "1 or 2 integers"),
        (conv2d, {"padding": -1}, "integers of 0 or more"),
        (conv2d, {"padding": "full"}, '"same", "valid" or integers'),
        (conv2d, {"padding": "same", "stride": 2}, "takes a stride of 1"),
        (conv2d, {"activation": "tanh"}, "activation is 'tanh'"),
        (conv_transpose2d, {"output_padding": 1}, "less than either the stride"),
        (conv_transpose2d, {"padding": 4}, "use less padding"),
    ],
)
def test_errors_name_the_op_and_the_argument(op, changes, message, device):
    given = {"input": (2, 4, 5, 5), "weight": (4, 4, 3, 3), **changes}
    given |= {k: torch.ones(v, device=device) for k, v in given.items() if isinstance(v, tuple)}
    with pytest.raises(RuntimeError, match=f"cutlass.{op.__name__}: .*{message}"):
        op(**given)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(1, 2, 3, 3)}, "x is torch.float32, but must be torch.int8"),
        ({"scale": torch.ones(3)}, "scale has shape"),
        ({"bias": torch.ones(2).half()}, "bias is torch.float16"),
        ({"bits": 2}, "bits is 2"),
        ({"padding": "same", "transposed": True}, "a transposed convolution takes integers"),
        ({"out_dtype": torch.int16}, "out_dtype is torch.int16"),
        ({"out_bits": 4, "out_dtype": torch.float32}, "out_bits=4 takes torch.int8"),
    ],
)
def test_quantized_errors(changes, message):
    x = torch.ones(2, 2, 3, 3, dtype=INT8)
    with pytest.raises(RuntimeError, match=f"cutlass.quantized_conv2d: .*{message}"):
        quantized_conv2d(**{"x": x, "weight": x, "scale": torch.ones(2), **changes})
