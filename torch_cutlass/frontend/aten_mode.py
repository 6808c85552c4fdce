"""Follows ATen's ops on tiny CPU tensors, and gives each tensor the node that it stands for.

PyTorch itself thus resolves every spelling of an op, checks its arguments and promotes its types.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..catalog.epilogues.nodes import BOOL, FLOAT, INTEGER, Node, Term, apply, constant
from ..compat import dispatch_mode, name_of, schema_of
from ..runtime.dtypes import FP8_DTYPES, HALF_DTYPES, storage_type
from .rules import ARITHMETIC, COMPARISONS, LOGIC, SELECTIONS, as_float, as_truth, truncated

_ALIASES = ("alias", "view", "_unsafe_view", "expand")
_CASTS = ("_to_copy", "copy")
_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
# Their results are as exact as their arguments.
_EXACT = ("neg", "abs", "relu", "maximum", "minimum", "clone")


@dataclass
class Value:
    """Aliases of a tensor share one, so that all see an op in place."""

    node: Node
    # The steps of the tape that it was computed by.
    sources: frozenset[int]
    # Why no op may change it in place.
    frozen: str | None = None


class NodeMode(dispatch_mode()):  # type: ignore[misc]
    """Raises NotImplementedError, with the reason, at an op that has no nodes."""

    def __init__(self, wide: torch.dtype) -> None:
        super().__init__()
        self._wide = wide
        # Whether an op has drawn random numbers or written to a tensor.
        self.has_effects = False
        # By `id`, with the tensor, which keeps that unique.
        self._values: dict[int, tuple[Tensor, Value]] = {}

    def define(self, x: Tensor, value: Value) -> Tensor:
        self._values[id(x)] = x, value
        return x

    def value_of(self, x: Tensor) -> Value:
        """One that no op has made is a Python number in a tensor."""
        if id(x) not in self._values:
            self.define(x, Value(constant(x.item()), frozenset()))
        return self._values[id(x)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, name_of(op)
        name = full_name.removesuffix("_")
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.has_effects |= is_random or schema_of(op).is_mutable
        if is_random:
            raise NotImplementedError("it is random; draw outside, and pass the tensor in")
        if "out" in kwargs:
            raise NotImplementedError("it has out=")
        if name in (*_ALIASES, "detach"):
            return self._alias(name, args[0], op(*args, **kwargs))
        if not any(name in table for table in (ARITHMETIC, COMPARISONS, LOGIC, SELECTIONS)):
            raise NotImplementedError(f"aten.{full_name} is not an elementwise op that we know")
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if any(x.dtype in FP8_DTYPES for x in tensors):
            raise NotImplementedError("FP8 is only for results")
        values = [self.value_of(x) for x in tensors]
        if name != full_name and values[0].frozen:
            raise NotImplementedError(f"it changes {values[0].frozen} in place")

        results = op(*args, **kwargs)
        result = results[0] if isinstance(results, tuple) else results
        options = {key: x for key, x in kwargs.items() if key not in _PLACEMENT}
        node = self._node(name, args, options, result)
        if not (name in _EXACT and all(x.dtype == result.dtype for x in tensors)):
            node = self._cast(node, result)
        sources = frozenset().union(*(value.sources for value in values))
        if name != full_name:
            values[0].node, values[0].sources = node, sources
        else:
            self.define(result, Value(node, sources))
        return results

    def _alias(self, name: str, x: Tensor, result: Tensor) -> Tensor:
        value = self.value_of(x)
        is_broadcast = name == "expand" or x.numel() == 1 or x.shape == result.shape[-x.dim() :]
        if not is_broadcast or x.dtype != result.dtype:
            raise NotImplementedError("it is not elementwise")
        if name != "detach" and x.shape == result.shape:
            return self.define(result, value)
        node = value.node
        if name == "detach" and node.type == FLOAT:
            node = apply("detach", node)
        value.frozen = value.frozen or "a tensor that has a view"
        return self.define(result, Value(node, value.sources, "a view"))

    def _node(self, name: str, args: Any, options: dict[str, Any], result: Tensor) -> Node:
        def own(x: Any) -> Any:
            return self.value_of(x).node if isinstance(x, Tensor) else x

        def floating(x: Any) -> Any:
            return as_float(own(x)) if isinstance(x, Tensor) else x

        is_integer = not result.is_floating_point() and result.dtype != torch.bool
        if name in COMPARISONS:
            return COMPARISONS[name](*_comparable([own(x) for x in args], torch.result_type(*args)))
        if name in SELECTIONS:
            node = constant(SELECTIONS[name](*map(own, args)))
            truncates = is_integer and name in _CASTS and args[name == "copy"].is_floating_point()
            if truncates and result.dtype != torch.int8:
                raise NotImplementedError(f"it makes {result.dtype} of floats; only int8 can be")
            return truncated(apply("detach", node)) if truncates else node
        if is_integer:
            raise NotImplementedError(f"it computes in {result.dtype}; cast to a float first")
        if name in LOGIC:
            return LOGIC[name](*(as_truth(own(x)) for x in args))
        if name == "nan_to_num":
            limits = torch.finfo(result.dtype)
            defaults = zip(
                [*args, None, None, None], [None, 0, limits.max, limits.min], strict=False
            )
            args = [default if x is None else x for x, default in defaults]
        return ARITHMETIC[name](
            *map(floating, args), **{k: floating(x) for k, x in options.items()}
        )

    def _cast(self, node: Node, result: Tensor) -> Node:
        dtype = result.dtype
        if dtype.is_complex or (dtype == torch.float64 != self._wide and result.dim()):
            raise NotImplementedError(f"it computes in {dtype}, and an epilogue in {self._wide}")
        if dtype == torch.bool:
            return as_truth(node)
        return _rounded(as_float(node), dtype) if dtype.is_floating_point else node


def _rounded(node: Node, dtype: torch.dtype) -> Node:
    if dtype not in HALF_DTYPES:
        return node
    if node.op == "constant":
        return constant(torch.tensor(float.fromhex(node.value)).to(dtype).item())
    name = storage_type(dtype).name
    return node if (node.op, node.value) == ("round", name) else apply("round", node, value=name)


def _comparable(terms: list[Term], dtype: torch.dtype) -> list[Node]:
    """PyTorch compares in the common type, to which it also rounds a number."""
    nodes = [Node("integer", (), x) if type(x) is int else constant(x) for x in terms]
    if all(node.type == INTEGER for node in nodes):
        return nodes
    floats = (
        as_float(x) if isinstance(x, Node) and x.type in (BOOL, INTEGER) else x for x in terms
    )
    return [_rounded(constant(x), dtype) for x in floats]
