"""What cannot be fused is refused by name, on any device."""

import pytest
import torch
import torch.nn.functional as F

from torch_cutlass import epilogue


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def assigned(z, x):
    z[z > 0] = 0
    return z


def endless(z, x):
    while True:
        z = z + 1


def changed_under_a_view(z, x):
    y = x * 2
    row = y[0]
    y.add_(1)
    return z + row


def changed_after_use(z, x):
    scale = torch.ones(4, device=z.device)
    y = z * scale
    scale.mul_(2)
    return y


def deep(z, x):
    for _ in range(150):
        z = F.mish(z)
    return z


REFUSED = {
    "softmax cannot": lambda z, x: z.softmax(-1),
    "layer_norm cannot": lambda z, x: F.layer_norm(z, (2,)),
    "cumsum cannot": lambda z, x: torch.cumsum(z + x, 0),
    "matmul__ cannot": lambda z, x: z @ x,
    "lgamma cannot": lambda z, x: torch.lgamma(z),
    "rms_norm cannot be fused: it is not elementwise": lambda z, x: F.rms_norm(z, (4,)),
    "reshape cannot": lambda z, x: z.view_as(x.reshape(2, 8)),
    "a tensor or a number, not None": lambda z, x: z + None,
    "cumsum_ cannot": lambda z, x: z + x.cumsum_(0),
    "a matrix of torch.int64": lambda z, x: z + (x * 2).mul_(x.long()),
    "rand_like cannot": lambda z, x: z + torch.rand_like(x),
    "copy_ cannot be fused: it stores": lambda z, x: (x.copy_(z.amax(0)), z / x),
    "in place after it read": changed_after_use,
    "logsumexp cannot": lambda z, x: z.logsumexp(-1),
    "getitem__ cannot": lambda z, x: z[:, ::2],
    "permute cannot": lambda z, x: z.T,
    "cat cannot": lambda z, x: torch.cat([z, x]),
    "dropout cannot": lambda z, x: F.dropout(z, 0.5),
    "randn_like cannot be fused: it is random": lambda z, x: z + torch.randn_like(z),
    "control flow": lambda z, x: z if z.sum() > 0 else -z,
    "item cannot": lambda z, x: z * x[0, 0].item(),
    "__float__": lambda z, x: z * float(x),
    "setitem": assigned,
    "second pass": lambda z, x: z / z.sum(-1, keepdim=True),
    "indices": lambda z, x: z.max(1),
    "changes an argument": lambda z, x: x.float().mul_(z),
    "has a view": changed_under_a_view,
    "computes in torch.float64": lambda z, x: z.double(),
    "computes in torch.int64": lambda z, x: (z > 0).long() + 1,
    "makes torch.int32": lambda z, x: z.int(),
    "FP8 is only": lambda z, x: z.to(torch.float8_e5m2).float(),
    "autograd.Function": lambda z, x: Doubled.apply(z),
    "moves a tensor": lambda z, x: z.cpu(),
    "dim=2": lambda z, x: z.sum(2),
    "must return tensors": lambda z, x: {z},
    "depends on the product": lambda z, x: x,
    "5 results": lambda z, x: [z + i for i in range(5)],
    "9 tensors": lambda z, x: sum((x[i % 4] for i in range(9)), z),
    "more than 400 ops": endless,
    "nodes, and the limit": deep,
    r"tensor1 has shape \(3,\)": lambda z, x: z + x[0, :3],
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause(message, device):
    a = torch.ones(4, 4, device=device)
    with pytest.raises(RuntimeError, match=message):
        epilogue(REFUSED[message])(a, a, a)
    assert device == "meta" or a.eq(1).all()


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (torch.ones(2, 3), torch.ones(4, 2), "with one K"),
        (torch.ones(2, 3), torch.ones(3), "b is a vector"),
        (torch.ones(2, 3), torch.ones(3, 2).half(), "cast them to one dtype"),
        (torch.ones(2, 3).char(), torch.ones(3, 2).char(), "a is torch.int8"),
        (torch.ones(2, 3), torch.ones(3, 0), "a maximum needs an element"),
    ],
)
def test_bad_operands(a, b, message):
    with pytest.raises(RuntimeError, match=message):
        epilogue(lambda z: z.amax(1))(a, b)


def test_a_batch_is_reduced_whole_or_not_at_all():
    with pytest.raises(RuntimeError, match="the last axis, or all the others"):
        epilogue(lambda z: z.sum(1))(torch.ones(2, 3, 4), torch.ones(4, 5))
