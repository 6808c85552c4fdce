"""Operands for a kernel's type and layout."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..ops.dispatch.microscaling import FP4
from ..runtime.calls import Operand
from ..runtime.dtypes import torch_dtype as torch_dtype

# The standard deviation of the logarithm of a group's share of the rows.
ROUTING_SPREAD = 0.5
# The codes of the MX scales from 2^-12 up to 1.
MX_SCALE_CODES = (115, 128)


def random_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros would draw less power than a model's data, and so run at higher clocks."""
    return randomise(torch.empty(shape, dtype=dtype, device=device))


def randomise(tensor: Tensor) -> Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.random_(torch.iinfo(tensor.dtype).min, None)
    if tensor.itemsize > 1:
        return tensor.normal_()
    # PyTorch draws no FP8 or FP4.
    if tensor.dtype in (FP4, torch.float8_e8m0fnu):
        tensor.view(torch.uint8).random_(*((0, 256) if tensor.dtype == FP4 else MX_SCALE_CODES))
        return tensor
    return tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16))


def random_matrix(
    rows: int, columns: int, order: str, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`order` is a letter of a layout: r(ow)- or c(olumn)-major."""
    if order == "r":
        return random_tensor((rows, columns), dtype, device)
    return random_tensor((columns, rows), dtype, device).T


def pruned(a: Tensor, group: int, generator: torch.Generator | None = None) -> Tensor:
    """`a` with zeros in a random half of each group along its rows."""
    m, k = a.shape
    scores = torch.rand(m, -(-k // group), group, generator=generator, device=a.device)
    is_kept = scores.argsort(-1) < group // 2
    return torch.where(is_kept.flatten(1)[:, :k], a, 0)


def random_like(x: Operand, device: torch.device) -> Tensor:
    """With its strides and its alignment."""
    offset = x.misalignment // x.dtype.itemsize
    last = sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, x.strides, strict=True))
    storage = random_tensor((offset + last + 1,), x.dtype, device)
    return storage.as_strided(x.shape, x.strides, offset)


def random_offs(groups: int, extent: int, device: torch.device) -> Tensor:
    """As a trained router's: every row has a group, and the busiest get a few times their share."""
    generator = torch.Generator().manual_seed(0)
    shares = (ROUTING_SPREAD * torch.randn(groups, generator=generator)).exp()
    picks = torch.multinomial(shares, extent, replacement=True, generator=generator)
    return picks.bincount(minlength=groups).cumsum(0, dtype=torch.int32).to(device)


def random_index(length: int, rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Takes each row about as often as any other."""
    return (torch.randperm(length) % max(rows, 1)).to(device, dtype)


@contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def laid_out(values: Tensor, order: str = "r", alignment: int = 1, gap: int = 0) -> Tensor:
    """A copy with at least `gap` after each row. Gaps hold poison, which shows if it is read."""
    if order == "c":
        return laid_out(values.mT, "r", alignment, gap).mT
    columns = values.shape[-1] if values.dim() else 0
    if not (gap := gap + -(columns + gap) % alignment):
        return values.new_empty(values.shape).copy_(values)
    return poison(values.new_empty(*values.shape[:-1], columns + gap))[..., :columns].copy_(values)


def copied(x: Tensor, device: torch.device) -> Tensor:
    """Unlike `clone`, this keeps a view's strides and alignment, and what its gaps hold."""
    whole = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(device, copy=True)
    return whole.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def poison(tensor: Tensor) -> Tensor:
    has_nan = tensor.is_floating_point() or tensor.is_complex()
    return tensor.fill_(torch.nan if has_nan else torch.iinfo(tensor.dtype).max)
