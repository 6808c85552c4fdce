"""The tensor that stands for a quantized weight."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from .. import compat
from ..catalog.weight_formats import WeightFormat
from .parts import WeightParts, dequantize

# In turn, they take the values to a view of them.
Views = tuple[Callable[[Any], Any], ...]

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.mv, _aten.matmul, _aten.linear)


@dataclass
class Storage:
    """What the aliases of one weight share. It outlasts casts and loads, but not an assignment."""

    # The (N, K) values, once an op has written to them. The parts no longer count then.
    written: Tensor | None = None


class QuantizedWeight(Tensor):
    """Has the shape and dtype of the weight that its parts stand for.

    An op that reads it gets the dequantized values. A view of it is another `QuantizedWeight`, so
    a write through either reaches its layer, which then holds the new values in high precision.
    It has no memory of its own, but its `data` has, since another tensor may be given that.

    Attributes:
        format: how the weight is stored.
        parts: the stored tensors: `codes`, `scales`, `zeros`, `input_order` and `input_scale`.
    """

    format: WeightFormat
    parts: WeightParts
    # Of the whole (N, K) weight, of which this may be a view.
    _k: int
    _dtype: torch.dtype
    _views: Views
    # The module whose `weight` this is.
    _layer: nn.Module | None
    _storage: Storage
    # Of `data` and its views: the memory, as (N, K).
    _memory: Tensor | None

    def __new__(
        cls,
        format: WeightFormat,
        parts: WeightParts,
        k: int,
        dtype: torch.dtype,
        layer: nn.Module | None = None,
        storage: Storage | None = None,
        views: Views = (),
        values: Tensor | None = None,
    ) -> "QuantizedWeight":
        self: QuantizedWeight
        if values is not None:
            self = _viewed(values, views).detach().as_subclass(cls)
        else:
            like = _viewed(torch.empty(len(parts.codes), k, dtype=dtype, device="meta"), views)
            self = compat.make_wrapper_subclass(
                cls,
                like.shape,
                strides=like.stride(),
                storage_offset=like.storage_offset(),
                dtype=like.dtype,
                device=parts.codes.device,
            )
        self.format, self.parts, self._k, self._dtype = format, parts, k, dtype
        self._layer, self._storage = layer, storage or Storage()
        self._views, self._memory = views, values
        return self

    def dequantize(self) -> Tensor:
        """The values, as a plain tensor."""
        return _viewed(self._whole(), self._views)

    def moved(self, device: torch.device | str) -> "QuantizedWeight":
        """The whole weight on `device`, still quantized. `to` would dequantize it."""
        parts = self.parts.map(lambda x: x.to(device))
        return QuantizedWeight(self.format, parts, self._k, self._dtype)

    def is_whole(self, like: Tensor) -> bool:
        """Whether `parts` hold just its values, in the order of the weight `like`."""
        geometry = self.shape, self.stride(), self.dtype
        expected = like.shape, like.stride(), self._dtype
        stored = len(self.parts.codes) * self._k
        return geometry == expected and self.numel() == stored and self._storage.written is None

    def storage_in(self, layer: nn.Module) -> Storage:
        """For a layer that takes this weight. Aliases of the one that it had keep their values."""
        return self._storage if self._layer is layer else Storage()

    def _is_current(self) -> bool:
        """Whether its layer still holds the weight that this was made from."""
        return self._layer is not None and vars(self._layer).get("weight_storage") is self._storage

    def _whole(self) -> Tensor:
        if self._storage.written is not None:
            return self._storage.written
        source: Any = self._layer if self._is_current() else self
        return dequantize(source.format, source.parts, self._k, self._dtype).to(self.device)

    def _owner(self) -> Any:
        if self._layer is None:
            _refuse("this one belongs to no layer, or to several ranks, so it cannot be written to")
        return self._layer

    def _store(self, whole: Tensor) -> None:
        layer = self._owner()
        if self._memory is not None:
            self._memory.copy_(whole)
        if self._is_current():
            is_linear = isinstance(layer, nn.Linear)
            whole = whole.to(layer.parts.codes.device, layer.weight_dtype)
            layer.assign(whole if is_linear else whole.T)
            if self._is_current():
                return  # The values are as they were.
            whole = layer.weight.detach() if is_linear else layer.weight.detach().T
        self._storage.written = whole

    def _alias(self, views: Views, values: Tensor | None) -> "QuantizedWeight":
        state = self.format, self.parts, self._k, self._dtype, self._layer, self._storage
        # Autograd gives a view its base's version counter, which an inference tensor cannot take.
        with torch.inference_mode(self.is_inference()):
            return QuantizedWeight(*state, views, values)

    @classmethod
    @compat.hidden_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: compat.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            _refuse(f"{op} cannot change its shape in place")
        # A collective writes to its first argument, later, and its schema does not say so.
        if op.namespace == "c10d" and any(map(is_quantized, _listed(args[0]))):
            _refuse(f"{op} cannot write to it; send its layer's buffers")
        if op.is_view and op.overloadpacket is not _aten.to:
            return _view(op, *args, **kwargs)
        return _run(op, args, kwargs)

    @property
    def data(self) -> Tensor:
        if self._storage.written is not None:
            return self.dequantize()
        return self._alias(self._views, self._whole())

    @data.setter
    def data(self, value: Tensor) -> None:
        layer = self._owner()
        if "weight" in layer._parameters:
            layer.weight.data = value.dequantize() if is_quantized(value) else value
        else:
            layer.assign(value)
        # This object goes on standing for the layer's weight, as a parameter would.
        new = layer.weight
        if not isinstance(new, QuantizedWeight):
            values, is_linear = new.detach(), isinstance(layer, nn.Linear)
            whole, views = (values, ()) if is_linear else (values.T, (torch.t,))
            sizes = whole.shape[1], whole.dtype
            new = QuantizedWeight(
                self.format, self.parts, *sizes, layer, Storage(whole), views, whole
            )
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        vars(self).update(vars(new))

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode:
            _refuse("it has no gradient; to train it, assign nn.Parameter(weight.dequantize())")
        return self

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def data_ptr(self) -> int:
        _refuse("it has no memory for a kernel to read; pass weight.dequantize()")

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """Callers ask for this before they hand the memory to code that does not dispatch."""
        return Tensor.contiguous(self.data, *args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False  # A write would not reach the layer.
        return values

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return deepcopy(self.dequantize())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.dequantize()}, dtype={self.dtype}, format={self.format})"


def is_quantized(x: object) -> bool:
    return isinstance(x, QuantizedWeight)


def _listed(argument: Any) -> list[Any] | tuple[Any, ...]:
    return argument if isinstance(argument, list | tuple) else (argument,)


def _viewed(x: Tensor, views: Views) -> Tensor:
    for view in views:
        x = view(x)
    return x


def _view(op: compat.OpOverload, x: QuantizedWeight, *args: Any, **kwargs: Any) -> Any:
    def view(values: Tensor) -> Any:
        return op(values, *args, **kwargs)

    geometry = view(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))
    if isinstance(geometry, Tensor):
        return x._alias((*x._views, view), x._memory)
    picks = [itemgetter(index) for index in range(len(geometry))]
    return [x._alias((*x._views, view, pick), x._memory) for pick in picks]


def _run(op: compat.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `op` on the values, and hands those that it wrote to their layers."""
    wholes: dict[int, Tensor] = {}
    # A cast of a model's parameters passes its weights by, as FSDP2's does.
    others = [x.dtype for x in args if isinstance(x, Tensor) and not is_quantized(x)]
    dtype = others[0] if others and op.overloadpacket in _PRODUCTS else None

    def unwrapped(x: Any) -> Any:
        if not isinstance(x, QuantizedWeight):
            return x
        if id(x._storage) not in wholes:
            wholes[id(x._storage)] = x._whole()
        return _viewed(wholes[id(x._storage)], x._views).to(dtype or x.dtype)

    result = op(*map_aggregate(tuple(args), unwrapped), **map_aggregate(kwargs, unwrapped))
    for place, argument in enumerate(compat.schema_of(op).arguments):
        if argument.is_write:
            target = args[place] if place < len(args) else kwargs.get(argument.name)
            for x in _listed(target):
                if isinstance(x, QuantizedWeight):
                    x._store(wholes[id(x._storage)])
                    result = target if isinstance(result, Tensor) else result
    return result


def _refuse(cause: str) -> NoReturn:
    raise RuntimeError(f"torch_cutlass: a weight is quantized, and {cause}")
