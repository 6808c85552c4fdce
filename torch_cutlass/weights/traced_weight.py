"""What stands for a quantized weight in compiled code: its values, which refuse to be changed."""

from typing import Any

from torch import Tensor

from ..compat import hidden_from_dynamo, without_subclass_functions

_IN_PLACE = [name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")]
_IN_PLACE += ["__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"]
_WRITERS = (Tensor.data.__set__, *(getattr(Tensor, name) for name in _IN_PLACE))  # type: ignore[attr-defined]
# Their results share its memory, so those must refuse too.
_VIEWS = (
    *(vars(Tensor.__base__)[name].__get__ for name in ("data", "T")),
    *(getattr(Tensor, name) for name in ("__getitem__", "detach", "t", "view", "narrow")),
)


class TracedWeight(Tensor):
    """A write would change only the graph's copy of the values, and never reach the layer."""

    @classmethod
    @hidden_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in _WRITERS and isinstance(args[0], cls)) or isinstance(kwargs.get("out"), cls):
            raise RuntimeError("a quantized weight cannot be written to in compiled code")
        with without_subclass_functions():
            out = func(*args, **kwargs)
        return out.as_subclass(cls) if func in _VIEWS and isinstance(args[0], cls) else out
