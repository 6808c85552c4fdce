"""The ops' counts for `FlopCounterMode`. As for PyTorch's ops, only the products count."""

from math import prod
from typing import Any

from ..library import by_name
from .axes import Axes


def count_flops(axes: Axes) -> None:
    from torch.utils.flop_counter import register_flop_formula  # It imports Triton.

    def flops(*args: Any, out_val: object = None, **kwargs: Any) -> int:
        sizes = axes.label(by_name(axes.op, args, kwargs)).sizes
        return 2 * prod(sizes.values()) * (len(axes.factors) - 1)

    register_flop_formula(axes.op.overloadpacket, get_raw=True)(flops)
