"""Whether a converted module runs our kernels on this call, or PyTorch's."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, float32, is_grad_enabled, strided
from torch.compiler import is_compiling, is_dynamo_compiling

from ... import compat
from ...compat import any_autocast_enabled
from ...ops.float8.gathered_weight import GatheredWeight
from ...runtime.options import allows_tf32, is_batch_invariant
from ...runtime.policy import (
    has_thin_side,
    runs_heads_gemm,
    why_keep_pytorch,
    why_keep_pytorch_grouped,
    why_no_float8_experts,
)
from ...runtime.settings import SETTINGS

_PLAIN = (Tensor, torch.nn.Parameter)
ROW_DTYPES = (torch.bfloat16, torch.float16, float32)
# Any other subclass, such as a quantized weight, knows PyTorch's linear layer but not ours.
_KNOWN_SUBCLASSES = (compat.TRACERS_TENSORS, "torch.distributed.tensor", GatheredWeight.__module__)


def is_dense(tensor: Tensor) -> bool:
    is_known = type(tensor) in _PLAIN or type(tensor).__module__.startswith(_KNOWN_SUBCLASSES)
    return is_known and tensor.layout == strided and not tensor.is_nested


def why_keep(
    x: Tensor, weight: Tensor, bias: Tensor | None, replace_all: bool, k_major: bool
) -> str | None:
    """Why PyTorch should multiply `x` by `weight`, or None. `k_major` is the weight's layout."""
    # The usual case, with no calls. PyTorch refuses a nested weight or bias as we do.
    if not (
        type(x) in _PLAIN
        and type(weight) in _PLAIN
        and x.layout == weight.layout == strided
        and not x.is_nested
        and (bias is None or (type(bias) in _PLAIN and bias.layout == strided))
    ):
        if not is_dense(weight) or not (bias is None or is_dense(bias)):
            return "its weight or its bias is not a plain dense tensor"
        if not is_dense(x):
            return "its input is not a plain dense tensor"
    # A backward pass multiplies in the other layouts too.
    k_major = k_major and not is_grad_enabled()
    dtype = multiplied_as(x) if any_autocast_enabled() else x.dtype
    is_thin = k_major and dtype is float32 and has_thin_side(weight.shape)
    reason = _policy(dtype, x.device, replace_all, k_major, is_thin)
    return _policy(dtype, x.device, True, k_major) if reason and needs_invariance() else reason


def why_keep_grouped(x: Tensor, replace_all: bool) -> str | None:
    """Why PyTorch should multiply the rows of `x` by their experts' weights, or None."""
    return _policy(multiplied_as(x), x.device, replace_all or needs_invariance(), None)


def why_experts_stay_wide(weight: Tensor) -> str | None:
    """Why experts that have an FP8 recipe cannot follow it with such a weight, or None."""
    if not is_dense(weight) or hasattr(weight, "placements"):
        return "its weights are not plain dense tensors"
    if weight.dtype not in ROW_DTYPES:
        return f"its weights are {weight.dtype}"
    return _float8_policy(weight.device)


@compat.constant_for_dynamo
def _float8_policy(device: torch.device) -> str | None:
    return _remembered_for_float8(device, SETTINGS.generation)


@lru_cache(maxsize=16)
def _remembered_for_float8(device: torch.device, _generation: object) -> str | None:
    return why_no_float8_experts(device)


def runs_row_kernels(x: Any, replace_all: bool) -> bool:
    """Whether our norms and rotations take `x`. A compiler fuses those itself."""
    return not is_compiling() and is_plain_rows(x) and not why_keep_rows(x.device, replace_all)


def takes_one_launch(x: Tensor, widths: tuple[int, ...], turns: bool) -> bool:
    """Whether q, k and v of these widths should come from `project_heads`, if that can."""
    if x.is_cpu:
        return multiplied_as(x) is x.dtype
    batch, tokens, k = x.shape
    asked = x.dtype, x.device, batch * tokens, widths, k, turns, is_grad_enabled()
    return _one_launch(asked, SETTINGS.generation, SETTINGS.options) and multiplied_as(x) is x.dtype


@lru_cache(maxsize=256)
def _one_launch(asked: tuple[Any, ...], *_: object) -> bool:
    return runs_heads_gemm(*asked)


def is_plain_rows(x: Any) -> bool:
    is_dense = type(x) in _PLAIN and x.layout is strided and not x.is_nested
    return is_dense and x.dtype in ROW_DTYPES and x.ndim > 0


def why_keep_rows(device: torch.device, replace_all: bool) -> str | None:
    """Norms and rotations run where our 16-bit products do."""
    return _policy(torch.bfloat16, device, replace_all, True)


def needs_invariance() -> bool:
    """Only our kernels are batch invariant, so speed is then no reason to leave a product."""
    return _guarded_invariance() if is_dynamo_compiling() else is_batch_invariant()


@compat.constant_for_dynamo
def _guarded_invariance() -> bool:
    """If Dynamo cannot recompile when the option changes, compile as if it were on."""
    return not compat.recompile_on_change(is_batch_invariant) or is_batch_invariant()


def multiplied_as(x: Tensor) -> torch.dtype:
    """The dtype that autocast, if it is on, gives an operand."""
    dtype = x.dtype
    return (dtype.is_floating_point and dtype != torch.float64 and autocast_dtype(x)) or dtype


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Autocast's dtype on the device of `x`, if it is on there."""
    if any_autocast_enabled() and (kind := x.device.type) in ("cuda", "cpu"):
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return None


@compat.constant_for_dynamo
def _policy(
    dtype: torch.dtype,
    device: torch.device,
    replace_all: bool,
    k_major: bool | None,
    is_thin: bool = False,
) -> str | None:
    """`k_major` is None for a grouped product."""
    tf32 = dtype == torch.float32 and allows_tf32()
    return _remembered(dtype, device, replace_all, k_major, is_thin, SETTINGS.generation, tf32)


@lru_cache(maxsize=256)
def _remembered(
    dtype: torch.dtype,
    device: torch.device,
    replace_all: bool,
    k_major: bool | None,
    is_thin: bool,
    *_: object,
) -> str | None:
    """The other arguments are all else that the answer depends on."""
    if k_major is None:
        return why_keep_pytorch_grouped(dtype, device, replace_all=replace_all)
    if not dtype.is_floating_point:
        return "our layers take real floating-point tensors"
    return why_keep_pytorch(
        dtype, device, replace_all=replace_all, k_major=k_major, is_thin=is_thin
    )
