"""Convolutions that every backend must get exactly right, with their gradients."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from tests.support.cases import run_python
from torch_cutlass.ops import conv

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(x):
    return x.contiguous(memory_format=FORMATS[x.dim()]) if x.dim() in FORMATS else x


def off_16_bytes(x):
    """Channels-last, one element into its buffer."""
    x = channels_last(x)
    return x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)


def window(x):
    """Channels-last, amid NaN or nonsense."""
    whole = x.new_full([size + 16 for size in x.shape], torch.nan if x.is_floating_point() else 99)
    return channels_last(whole)[tuple(slice(8, 8 + size) for size in x.shape)].copy_(x)


LAYOUTS = (torch.Tensor.contiguous, channels_last, off_16_bytes, window)


@dataclass(frozen=True)
class Case:
    op: str
    x: tuple
    weight: tuple
    keywords: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.op}{self.x}{self.weight}{self.keywords}".replace(" ", "")

    def tensors(self, device, dtype, layout):
        is_transposed = self.op == "conv_transpose2d"
        filters = (
            self.weight[1] * self.keywords.get("groups", 1) if is_transposed else self.weight[0]
        )
        shapes = (self.x, self.weight, (filters,))
        return [layout(torch.randint(-2, 3, shape).to(device, dtype)) for shape in shapes]

    def check(self, device, dtype, layout):
        tensors = [x.requires_grad_() for x in self.tensors(device, dtype, layout)]
        wide = [x.detach().cpu().double().contiguous().requires_grad_() for x in tensors]
        out = getattr(conv, self.op)(*tensors, **self.keywords)
        exact = getattr(F, self.op)(*wide, **self.keywords)
        grad = torch.randint(-2, 3, exact.shape).double()
        ours = out, *torch.autograd.grad(out, tensors, layout(grad.to(device, dtype)))
        wanted = exact, *torch.autograd.grad(exact, wide, grad)
        for actual, expected in zip(ours, wanted, strict=True):
            torch.testing.assert_close(actual.cpu(), expected.to(dtype), rtol=0, atol=0)


CASES = (
    Case("conv2d", (2, 16, 7, 6), (24, 16, 3, 3), {"padding": 1}),
    Case("conv2d", (2, 3, 9, 9), (5, 3, 3, 3), {"dilation": 2}),
    Case("conv2d", (2, 8, 8, 9), (16, 8, 3, 2), {"stride": (2, 3), "padding": (1, 0)}),
    Case("conv2d", (1, 8, 6, 6), (8, 8, 1, 1), {"stride": 2}),
    Case("conv2d", (1, 8, 11, 9), (8, 8, 3, 2), {"stride": (2, 4), "dilation": 2, "padding": 3}),
    Case("conv2d", (2, 6, 5, 5), (9, 2, 2, 3), {"groups": 3, "padding": 1}),
    Case("conv2d", (2, 16, 5, 5), (16, 1, 3, 3), {"groups": 16, "stride": 2}),
    Case("conv2d", (3, 5, 6), (4, 3, 3, 3), {"padding": "same", "dilation": (2, 1)}),
    Case("conv2d", (1, 1, 1, 1), (1, 1, 2, 1), {"padding": 2, "stride": 4}),
    Case("conv2d", (0, 8, 4, 4), (8, 8, 3, 3), {"padding": "valid"}),
    Case("conv3d", (2, 8, 4, 5, 4), (8, 8, 2, 3, 2), {"stride": (2, 1, 2), "padding": (1, 1, 0)}),
    Case("conv3d", (1, 4, 3, 3, 4), (6, 2, 3, 1, 3), {"groups": 2, "padding": "same"}),
    Case("conv_transpose2d", (2, 8, 1, 1), (8, 16, 4, 4)),
    Case(
        "conv_transpose2d",
        (2, 4, 4, 3),
        (4, 3, 3, 2),
        {"stride": (2, 3), "padding": 1, "output_padding": (1, 2), "groups": 2},
    ),
    Case("conv_transpose2d", (1, 8, 4, 4), (8, 8, 2, 2), {"dilation": 3, "output_padding": 2}),
)
# Past what TMA's windows take.
FAR = (
    Case("conv2d", (1, 8, 20, 10), (8, 8, 2, 1), {"stride": 9}),
    Case("conv2d", (1, 8, 3, 3), (8, 8, 3, 1), {"padding": (130, 0), "dilation": (130, 1)}),
)


def check_quantized(device, bits, transposed, out_dtype, out_bits, layout, channels=19):
    limit = 1 << (bits - 1)
    shapes = (2, channels, 7, 6), (channels, 11, 3, 2) if transposed else (11, channels, 3, 2)
    x, weight = (torch.randint(-limit, limit, shape, dtype=torch.int8) for shape in shapes)
    # Powers of two and small integers, so that FP32 is exact too.
    scale, bias = 2.0 ** torch.randint(-1, 2, (11,)) / limit, torch.randint(-9, 9, (11,)).float()
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    sums = (F.conv_transpose2d if transposed else F.conv2d)(x.double(), weight.double(), **geometry)
    exact = sums * scale[:, None, None] + bias[:, None, None]
    if out_dtype == torch.int8:
        exact = exact.round().clamp(-(1 << (out_bits - 1)), (1 << (out_bits - 1)) - 1)
    tensors = [layout(each.to(device)) for each in (x, weight, scale, bias)]
    widths = {"bits": bits, "out_bits": out_bits, "out_dtype": out_dtype}
    out = conv.quantized_conv2d(*tensors, transposed=transposed, **geometry, **widths)
    torch.testing.assert_close(out.cpu(), exact.to(out_dtype), rtol=0, atol=0)


QUANTIZED_RESULTS = ((torch.int8, 8), (torch.int8, 4), (torch.float32, 8), (torch.bfloat16, 8))


def check_opinfo_samples(device):
    printed = run_python("opinfo_conv.py", device, "bfloat16", "float16", "float32", "float64")
    names = {name.removeprefix("nn.functional.") for name in printed.split()}
    assert names == {"conv2d", "conv3d", "conv_transpose2d"}


def check_named_padding(device, padding):
    """An even filter gets more padding after than before."""
    x, weight = (torch.randint(-8, 8, s, dtype=torch.int8) for s in ((2, 16, 7, 6), (8, 16, 3, 2)))
    tensors = (each.to(device) for each in (x, weight, torch.tensor(1.0)))
    out = conv.quantized_conv2d(*tensors, padding=padding, out_dtype=torch.float32)
    padded = F.pad(x, (0, 1, 1, 1)) if padding == "same" else x
    assert torch.equal(out.cpu().double(), F.conv2d(padded.double(), weight.double()))
