"""The ops' counts for `FlopCounterMode`. As for PyTorch's ops, only the products count."""

from collections.abc import Callable, Mapping
from typing import Any

from torch._ops import OpOverload

from ..library import by_name


def count_flops(op: OpOverload, products: Callable[[Mapping[str, Any]], int]) -> None:
    """`products` counts the multiplications of a call, from its arguments by name."""
    from torch.utils.flop_counter import register_flop_formula  # It imports Triton.

    def flops(*args: Any, out_val: object = None, **kwargs: Any) -> int:
        return 2 * products(by_name(op, args, kwargs))

    register_flop_formula(op.overloadpacket, get_raw=True)(flops)
