"""Users' epilogues for the tests that need kernels.

`python -m tests.support.epilogue_cases` builds them into TORCH_CUTLASS_CACHE, without a GPU.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from torch_cutlass import epilogue

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


class Case(NamedTuple):
    fn: object
    # Each tensor's axes, as letters, and its dtype.
    tensors: tuple = ()
    dtype: torch.dtype = BF16

    @property
    def fused(self):
        return epilogue(self.fn)


def _logits(z, target, mask):
    z = (4 * torch.tanh(z / 4)).masked_fill(mask, -4)
    is_target = torch.arange(z.shape[-1], device=z.device) == target[:, None]
    return z.exp().sum(-1), (z * is_target).sum(-1), z > 0


BUILT = {
    "residual": Case(lambda z, r: (F.gelu(z) + r).to(r.dtype), [("mn", BF16)]),
    "two outputs": Case(lambda z, x: ((z + x).bfloat16(), F.silu(z + x).bfloat16()), [("n", BF16)]),
    "statistics": Case(lambda z: (z.bfloat16(), z.square().mean(-1), z.abs().amax(0))),
    "scales": Case(lambda z, x, y: F.softplus(z * x[:, None]) * y, [("m", F32), ("", F32)], F16),
    "logits": Case(_logits, [("m", torch.int64), ("mn", torch.bool)]),
}


def operands(name, m, n, k, device):
    """Small multiples of a quarter, so that the product is exact and ties are the same."""

    def draw(shape, dtype):
        x = torch.randint(-4, 5, shape, device=device)
        return (x / 4).to(dtype) if dtype.is_floating_point else x.clamp_min(0).to(dtype)

    case, sizes = BUILT[name], {"m": m, "n": n}
    tensors = (draw([sizes[axis] for axis in axes], dtype) for axes, dtype in case.tensors)
    return draw((m, k), case.dtype), draw((n, k), case.dtype).T, *tensors


def check(name, *tensors):
    """Each value is within its type's rounding of FP64's, and each gradient within 16 bits'."""

    def trained(function, tensors):
        tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        results = function(*tensors)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        floats = [x for x in results if x.requires_grad]
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randint(1, 4, x.shape, generator=generator).to(x) for x in floats]
        return results, torch.autograd.grad(floats, [x for x in tensors if x.requires_grad], seeds)

    case = BUILT[name]
    results, grads = trained(case.fused, tensors)
    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in tensors]
    exact, exact_grads = trained(lambda a, b, *rest: case.fn(a @ b, *rest), wide)
    for got, wanted in zip(results, exact, strict=True):
        rtol = 2**-7 if got.dtype == BF16 else 2**-16
        torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=rtol, atol=2**-16)
    for got, wanted in zip(grads, exact_grads, strict=True):
        error = (got.cpu().double() - wanted).abs().max()
        assert error <= torch.finfo(case.dtype).eps * wanted.abs().max()


if __name__ == "__main__":
    for name, case in BUILT.items():
        print(name, case.fused.build(*operands(name, 256, 256, 64, "meta")), flush=True)
