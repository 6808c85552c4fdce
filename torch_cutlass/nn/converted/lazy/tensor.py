"""`LazyLogits`. Ops stay lazy below autograd, so its history and its views are PyTorch's own."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .... import compat
from .cross_entropy import Call, fused_cross_entropy
from .recipe import ALIASES, Recipe, followed

# They ask for a tensor's own gradient, which a fused loss would go round.
_WATCHERS = {Tensor.register_hook, Tensor.retain_grad}
_DIFFERENTIATORS = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
# They need memory, and get that of the values.
_READERS = (
    *("data_ptr", "storage", "numpy", "tolist", "share_memory_", "is_shared"),
    *("__array__", "__dlpack__", "__reduce_ex__", "__repr__", "__format__"),
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_PYTHON = compat.DispatchKeySet(compat.DispatchKey.Python)


@dataclass(eq=False)
class Memory:
    """What a tensor and its views share. Once it has values, they may have been written to."""

    values: Tensor | None = None


class LazyLogits(Tensor):
    """A head's logits, or a view or a simple function of them."""

    # One that began with its values has neither a call nor a recipe.
    cutlass_call: Call
    cutlass_recipe: Recipe
    cutlass_memory: Memory
    # Its own view of the memory's values, once it has been read.
    cutlass_values: Tensor | None = None

    @staticmethod
    def __new__(cls, call: Call, recipe: Recipe, memory: Memory) -> "LazyLogits":
        lazy = _blank(recipe.blank.shape, recipe.blank.stride(), recipe.blank, call.x.device)
        lazy.cutlass_call, lazy.cutlass_recipe, lazy.cutlass_memory = call, recipe, memory
        return lazy

    def __init__(self, *_: object) -> None:
        super().__init__()

    @property
    def is_computed(self) -> bool:
        return self.cutlass_memory.values is not None

    @property
    def __cuda_array_interface__(self) -> Any:
        return _as_plain(self).__cuda_array_interface__

    @property
    def cutlass_inner(self) -> Tensor:
        return _values(self)

    def untyped_storage(self) -> torch.UntypedStorage:
        """A tracer would take a storage that it shared with its values for an alias's."""
        return Tensor.untyped_storage(self if compat.is_tracer_at_work() else _values(self))

    # To compiled code it is a wrapper of its values.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["cutlass_inner"], None

    def _stable_hash_for_caching(self) -> str:
        return repr(
            (type(self), self.shape, self.stride(), self.dtype, self.device, self.requires_grad)
        )

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, size: Any, stride: Any) -> Tensor:
        return _wrapped(inner["cutlass_inner"], size, stride)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_as_plain(self), memo)

    @classmethod
    @compat.hidden_from_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return _plainly(function, args, kwargs)
        if not all(issubclass(cls, each) for each in types):
            return NotImplemented  # The other class decides, and its ops come back to ours.
        if function == _SET_DATA:
            _plainly(function, args, kwargs)
            return _hold(args[0], _each_lazy(args[1], _values).detach())
        if function in _WATCHERS and not _is_fsdps(args[-1]):
            _watch(args[0])
        elif function in _DIFFERENTIATORS:
            _each_lazy((args, kwargs), _watch)
        elif function is F.cross_entropy and isinstance(args[0], cls) and not args[0].is_computed:
            logits = args[0]
            with compat.without_subclass_functions():
                loss = fused_cross_entropy(
                    logits, logits.cutlass_call, logits.cutlass_recipe, *args[1:], **kwargs
                )
            if loss is not None:
                return loss
        return _plainly(function, args, kwargs)

    @classmethod
    @compat.hidden_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and (lazy := _derived(first, op, args[1:], kwargs)) is not None:
            return lazy
        owners: dict[int, Tensor] = {}

        def read(x: LazyLogits) -> Tensor:
            owners[id(values := _values(x))] = x
            return values

        plain_args, plain_kwargs = _each_lazy((args, kwargs), read)
        result = op(*plain_args, **plain_kwargs)
        if not compat.schema_of(op).is_mutable:
            return result
        if torch.Tag.inplace_view in op.tags and isinstance(first, cls):
            values = _values(first)
            with compat.without_subclass_functions(), compat.exclude_keys(_PYTHON):
                first.as_strided_(values.shape, values.stride(), values.storage_offset())
        if isinstance(result, tuple):
            return tuple(owners.get(id(x), x) for x in result)
        return owners.get(id(result), result)


def _plainly(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    with compat.without_subclass_functions():
        return function(*args, **kwargs)


def _each_lazy(tree: Any, function: Callable[[LazyLogits], Any]) -> Any:
    if isinstance(tree, LazyLogits):
        return function(tree)
    if type(tree) in (tuple, list):
        return type(tree)(_each_lazy(x, function) for x in tree)
    return {k: _each_lazy(x, function) for k, x in tree.items()} if type(tree) is dict else tree


def _is_fsdps(hook: object) -> bool:
    """FSDP's hook only learns that the backward pass has begun. It runs without a gradient too."""
    owner = getattr(hook.func if isinstance(hook, partial) else hook, "__module__", None)
    return str(owner).startswith("torch.distributed.fsdp.")


def _derived(x: LazyLogits, op: Any, args: Any, kwargs: dict[str, Any]) -> LazyLogits | None:
    if x.is_computed:
        # PyTorch expects `detach` to keep a tensor's class.
        values = _values(x)
        return _wrapped(values.detach(), values.shape, values.stride()) if op in ALIASES else None
    call, recipe, memory = x.cutlass_call, x.cutlass_recipe, x.cutlass_memory
    if kwargs.get("device") == call.x.device:
        kwargs = kwargs | {"device": None}
    if (after := recipe.after(op, args, kwargs)) is None:
        return None
    is_view = len(after.to_base) == len(recipe.to_base)
    return LazyLogits(call, after, memory if is_view else Memory())


def _wrapped(values: Tensor, size: Any, stride: Any) -> LazyLogits:
    x = _blank(size, stride, values, values.device)
    _hold(x, values)
    return x


def _blank(size: Any, stride: Any, like: Tensor, device: torch.device) -> LazyLogits:
    layout = {"strides": stride, "storage_offset": like.storage_offset()}
    x: LazyLogits = compat.make_wrapper_subclass(
        LazyLogits, size, **layout, dtype=like.dtype, device=device
    )
    return x


def _hold(x: LazyLogits, values: Tensor) -> None:
    x.cutlass_memory, x.cutlass_values = Memory(values), values


def _watch(x: LazyLogits) -> None:
    if "cutlass_call" in vars(x):
        x.cutlass_call.watch()


def _values(x: LazyLogits) -> Tensor:
    """They have no history: the lazy tensor has that."""
    if x.cutlass_values is None:
        memory, recipe = x.cutlass_memory, x.cutlass_recipe
        with torch.inference_mode(False):
            if memory.values is None:
                memory.values = followed(recipe.to_base, x.cutlass_call.snapshot.logits())
            x.cutlass_values = followed(recipe.to_view, memory.values.detach())
    return x.cutlass_values


def _as_plain(x: LazyLogits) -> Tensor:
    return _values(x).detach().requires_grad_(x.requires_grad)


def _reader(name: str) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: getattr(_as_plain(x), name)(*args, **kwargs)


for _name in _READERS:
    setattr(LazyLogits, _name, _reader(_name))
