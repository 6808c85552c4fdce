"""Norms and RoPE as models write them."""

import torch
import torch.nn.functional as F


def plain_norm(x, norm):
    if norm is None:
        return x
    weight = None if norm.weight is None else norm.weight + norm.offset
    y = (F.layer_norm if norm.centers else F.rms_norm)(x, x.shape[-1:], weight, eps=norm.eps)
    return y if norm.bias is None else y + norm.bias


def plain_rope(x, cos, sin, interleaved=False, half_tables=False):
    if cos is None:
        return x
    if half_tables:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else t.tile(2) for t in (cos, sin))
    width = cos.shape[-1]
    columns = torch.arange(width, device=x.device)
    partners = columns ^ 1 if interleaved else columns.roll(width // 2)
    turned = x[..., partners] * torch.where(columns < partners, -1, 1)
    return torch.cat([x[..., :width] * cos + turned * sin, x[..., width:]], -1)
