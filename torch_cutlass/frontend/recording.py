"""Runs a user's function on proxies, which note each op on a tape and compute nothing.

It runs at every call, so whatever the function reads is read anew. Dynamo traces this file too,
and so guards all that the function read. Three kinds of op are not fused, but run in PyTorch:

    before   views, reductions and ops with no nodes that do not read the product, at once
    after    any op on the results of reductions, when the kernel has run
    never    any other that the translation does not know, which it refuses
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from math import prod
from numbers import Integral, Real
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..catalog.epilogues.graph import COLUMN, MATRIX, ROW
from ..compat import is_transformed, version_of
from ..ops.dispatch.checks import known
from . import tape
from .tape import CALL, INPUT, MAX_STEPS, OUTPUT, PRODUCT, Callee, Step, fail, refuse
from .translation import facts_of, leaves_of, runs_before

_VIEWS = frozenset(
    "__getitem__ broadcast_to cat chunk expand flatten movedim narrow permute repeat "  # noqa: SIM905
    "repeat_interleave reshape select split squeeze stack t tile transpose unbind unflatten "
    "unsqueeze view getitem".split()
)
_REDUCTIONS = frozenset(("sum", "mean", "amax", "amin", "max", "min"))
# Each op of a tensor and a proxy, and the same op of the proxy and the tensor.
_TURNED = {
    **{
        spelling.format(op): f"__{op}__"
        for op in ("add", "mul", "eq", "ne", "and", "or", "xor")
        for spelling in ("{}", "__{}__", "__r{}__", "bitwise_{}")
    },
    **{f"{op}_": f"__{op}__" for op in ("and", "or")},
    **dict.fromkeys(("__rdiv__", "__rtruediv__"), "__truediv__"),
}
_METHODS = frozenset(name for name in dir(Tensor) if callable(getattr(Tensor, name, None)))
_LITERALS = (bool, str, torch.dtype, torch.memory_format, torch.layout)
# FP32 counts exactly up to here.
_MOST_COUNTED = 1 << 24
_INDICES = -1
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_IN_PLACE = frozenset(("__setitem__", "__idiv__", *(f"__i{op}__" for op in _BINARY)))
_LIBRARIES = frozenset(("torch", __name__.partition(".")[0], *sys.stdlib_module_names))
_NO_TYPE = "the function gets stand-ins for its tensors; test an optional one with `is None`"
_AFTER = "it joins a reduction's result with the product, which takes a second pass"


class Extremes(NamedTuple):
    values: Any
    indices: Any


class Proxy:
    """Stands for a tensor: a value of the tape or, if `is_late`, of the work after the kernel."""

    # Makes NumPy's scalars leave an operator to us.
    __array_ufunc__ = None

    def __init__(
        self, recorder: "Recorder", index: int, is_free: bool = False, is_late: bool = False
    ) -> None:
        self.recorder, self.index, self.is_late = recorder, index, is_late
        # Whether it was made without the product. An op in place may have changed that since.
        self.is_free = is_free

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Dynamo turns `proxy * tensor` round. Its graph must be the one that eager code has built.
        is_turned = len(args) == 2 and not kwargs and isinstance(args[0], Tensor)
        if is_turned and isinstance(args[1], Proxy) and tape.name_of(function) in _TURNED:
            return args[1].recorder.call(_TURNED[tape.name_of(function)], (args[1], args[0]), {})
        return _proxies([*args, *kwargs.values()])[0].recorder.call(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if self.is_late and name in Extremes._fields:
            return self.recorder.call(_field, (self, name), {})
        if name.startswith("_") or name not in _METHODS:
            raise AttributeError(f"cutlass.epilogue: a tensor in an epilogue has no {name!r}")
        if name.startswith("new_"):
            return getattr(torch.empty(0, dtype=self.dtype, device=self.device), name)
        return lambda *args, **kwargs: self.recorder.call(name, (self, *args), kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this before it says no. To the user's code, no would be a lie."""
        caller = getattr(inspect.currentframe(), "f_back", None)
        if caller and "isinstance" in caller.f_code.co_names:
            package = caller.f_globals.get("__name__", "").partition(".")[0]
            if package not in _LIBRARIES or caller.f_code.co_name == "is_tensor":
                refuse("isinstance", _NO_TYPE)
        return Proxy

    @property
    def dtype(self) -> torch.dtype:
        return self.recorder.dtype_of(self)

    @property
    def shape(self) -> torch.Size:
        return self.recorder.shape_of(self)

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def data(self) -> Any:
        return self.detach()

    @property
    def T(self) -> Any:  # noqa: N802
        return self.recorder.call("permute", (self, tuple(range(self.ndim))[::-1]), {})

    @property
    def mT(self) -> Any:  # noqa: N802
        return self.recorder.call("transpose", (self, -1, -2), {})

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def type_as(self, other: Any) -> Any:
        return self.to(other.dtype)

    def view_as(self, other: Any) -> Any:
        return self if self.shape == other.shape else self.reshape(other.shape)

    reshape_as = view_as

    def expand_as(self, other: Any) -> Any:
        """The kernel itself broadcasts against the product."""
        if not self.is_late and isinstance(other, Proxy) and not (other.is_free or other.is_late):
            return self.recorder.call("expand_as", (self, other), {})
        return self if self.shape == other.shape else self.expand(other.shape)

    def __len__(self) -> int:
        return len(self.recorder.late_stand_in(self)) if self.is_late else self.shape[0]

    def __iter__(self) -> Any:
        if self.is_late:
            return iter(
                [self.recorder.call("__getitem__", (self, i), {}) for i in range(len(self))]
            )
        return iter(self.unbind())

    def __repr__(self) -> str:
        return "<a stand-in for a tensor in an epilogue, which has no values>"

    def __hash__(self) -> int:
        return id(self)


def _field(x: Any, name: str) -> Any:
    return getattr(x, name)


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Proxy, *others: Any) -> Any:
        return self.recorder.call(name, (self, *others), {})

    return method


def _refusal(name: str, reason: str) -> Callable[..., NoReturn]:
    return lambda *_: refuse(name, reason)


for _name, _reason in {
    "bool": "control flow cannot depend on a tensor's values; use torch.where",
    "float": "a tensor's values are not known on the host",
    "index": "a tensor's values are not known on the host",
    "setitem": "use torch.where or masked_fill",
}.items():
    setattr(Proxy, f"__{_name}__", _refusal(f"__{_name}__", _reason))
for _name in _BINARY:
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(Proxy, _form, _operator(_form))
for _name in "lt le gt ge eq ne neg pos abs invert getitem matmul rmatmul".split():  # noqa: SIM905
    setattr(Proxy, f"__{_name}__", _operator(f"__{_name}__"))


class Recorder:
    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, requires_grad: bool
    ) -> None:
        """Takes the product's attributes."""
        self.shape, self.device, self._requires_grad = torch.Size(shape), device, requires_grad
        self.steps: list[Step] = [(PRODUCT, dtype, _ones(shape))]
        # By the step that each is.
        self.inputs: dict[int, Tensor] = {}
        self.output_count = 0
        # The maxima whose terms the kernel writes too, after all its other outputs.
        self.unreduced: list[int] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._captured: list[tuple[Tensor, int]] = []
        # Each is a callee and its arguments, or None and the number, shape and dtype of an output.
        # The number of a maximum's terms is the complement of its own.
        self._late: list[tuple[Any, Any, Any]] = []
        self._has_grad = torch.is_grad_enabled()

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What `fn` returns, with a tensor or a late proxy in place of each result."""
        if is_dynamo_compiling():
            _check_types_are_not_asked(fn)
        given = [self._argument(x) for x in args]
        results = fn(Proxy(self, 0), *given, **{k: self._argument(x) for k, x in kwargs.items()})
        for x, version in self._versions:
            if version_of(x) != version:
                fail("the function changes a tensor in place after it read it; do that outside")
        return _mapped(results, self._result)

    def finish(self, results: Any, outputs: Sequence[Tensor]) -> Any:
        """The results of `run` as tensors, given the kernel's outputs."""
        numbers = [*range(self.output_count), *[~number for number in self.unreduced]]
        values = self._late_values(dict(zip(numbers, outputs, strict=True)))
        # The proxies in it refer to the recorder, and a cycle would keep the inputs alive.
        self._late = []
        return _resolved(results, values)

    def call(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = tape.name_of(callee)
        if len(self.steps) + len(self._late) >= MAX_STEPS:
            fail(f"the function runs more than {MAX_STEPS} ops")
        if self._has_grad and not torch.is_grad_enabled():
            refuse(name, "it runs under no_grad or in an autograd.Function; use detach()")
        if name in ("to", "cpu", "cuda") or "device" in kwargs:
            args, kwargs = self._on_this_device(name, args, kwargs)
        is_free, is_late = self._placed(name, [*args, *kwargs.values()] if kwargs else args)
        if is_late:
            return self._after(callee, args, kwargs)
        is_reduction = name in _REDUCTIONS and not _compares(args, kwargs)
        if name in _VIEWS or (is_reduction and is_free and self._sources(_subject(args, kwargs))):
            return self._before(callee, args, kwargs)
        if is_reduction:
            return self._reduced(name, *args, **kwargs)
        encoded = tuple([self._encoded(name, x) for x in args])
        keywords = tuple([(key, self._encoded(name, x)) for key, x in kwargs.items()])
        step = CALL, callee, encoded, keywords
        if (
            is_free
            and name != "item"
            and runs_before((*self.steps, step), torch.get_default_dtype())
        ):
            return self._before(callee, args, kwargs)
        return Proxy(self, self._step(step), is_free)

    def dtype_of(self, x: Proxy) -> torch.dtype:
        if x.is_late:
            return self.late_stand_in(x).dtype
        step = self.steps[x.index]
        dtype: torch.dtype = self._facts(x)[0] if step[0] == CALL else step[1]
        return dtype

    def shape_of(self, x: Proxy) -> torch.Size:
        if x.is_late:
            return self.late_stand_in(x).shape
        if x.index in self.inputs:
            return self.inputs[x.index].shape
        shapes = [self.inputs[index].shape for index in self._sources(x) if index in self.inputs]
        return torch.Size(torch.broadcast_shapes(*shapes)) if shapes else self.shape

    def _placed(self, name: str, arguments: Sequence[Any]) -> tuple[bool, bool]:
        """Whether all their proxies are free, and whether any is late."""
        is_free, is_late = True, False
        for x in _proxies(arguments):
            if x.recorder is not self:
                fail(f"{name} got a tensor that was kept from another call")
            if x.index == _INDICES:
                refuse(f"{name} of indices", "a fused max or min has only values")
            is_free, is_late = is_free and x.is_free, is_late or x.is_late
        return is_free, is_late

    def _before(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = tape.name_of(callee)
        result = tape.invoke(callee, self._real(name, args), self._real(name, kwargs))
        if isinstance(result, Tensor):
            return self._input(result)
        if not isinstance(result, (tuple, list)):
            refuse(name, f"it gives a {type(result).__name__}, not a tensor")
        parts = [self._input(x) for x in result]
        return Extremes(*parts) if hasattr(result, "indices") else tuple(parts)

    def _after(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Proxy:
        name = tape.name_of(callee)
        is_in_place = name in _IN_PLACE or name[-1] == "_" != name[-2]
        written = args[0] if is_in_place else kwargs.get("out")
        # The kernel would read such a tensor before the change.
        if written is not None and not (isinstance(written, Proxy) and written.is_late):
            refuse(name, "it stores a reduction's result; return that, and store it outside")
        return self._later(callee, self._real(name, args, _AFTER), self._real(name, kwargs, _AFTER))

    def _argument(self, x: Any) -> Any:
        return self._input(x) if isinstance(x, Tensor) else x

    def _step(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _input(self, x: Tensor) -> Proxy:
        index = self._step((INPUT, x.dtype, _ones(x.shape)))
        self.inputs[index] = x
        self._versions.append((x, version_of(x)))
        return Proxy(self, index, True)

    def _encoded(self, name: str, x: Any) -> tuple[str, Any]:
        if isinstance(x, Proxy):
            return tape.VALUE, x.index
        if isinstance(x, Tensor):
            return tape.VALUE, self._capture(x)
        if x is None or isinstance(x, _LITERALS):
            return tape.LITERAL, x
        if isinstance(x, (int, torch.SymInt)):
            return tape.INT, int(_specialized(x))
        if isinstance(x, (float, torch.SymFloat)):
            return tape.FLOAT, repr(float(_specialized(x)))
        if isinstance(x, (tuple, list)):
            return tape.TUPLE, tuple(self._encoded(name, each) for each in x)
        if isinstance(x, torch.device):
            return tape.DEVICE, None
        if not isinstance(x, Real):
            refuse(name, f"it takes a {type(x).__name__}")
        return self._encoded(name, int(x) if isinstance(x, Integral) else float(x))

    def _capture(self, x: Tensor) -> int:
        for tensor, index in self._captured:
            if tensor is x:
                return index
        # Where no version would show that the function changes it later, a copy keeps its values.
        held = x.clone() if is_dynamo_compiling() or x.is_inference() else x
        self._captured.append((x, self._input(held).index))
        return self._captured[-1][1]

    def _on_this_device(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """With a device for its name, and a dtype for the tensor whose dtype `to` takes."""

        def checked(x: Any) -> Any:
            if isinstance(x, (Proxy, Tensor)):
                return x.dtype
            if not isinstance(x, (str, torch.device)):
                return x
            device, own = torch.device(x), self.device
            if own.type != "meta" and (
                device.type != own.type or device.index not in (None, own.index)
            ):
                refuse(name, f"it moves a tensor from {own} to {device}")
            return own

        if name in ("cpu", "cuda"):
            refuse(name, "it moves a tensor between devices")
        args = [args[0], *[checked(x) for x in args[1:]]] if name == "to" else args
        return args, {key: checked(x) if key == "device" else x for key, x in kwargs.items()}

    def _facts(self, x: Proxy) -> tuple[torch.dtype, tuple[int, ...]]:
        return facts_of(tuple(self.steps), torch.get_default_dtype(), x.index)

    def _sources(self, x: Proxy) -> tuple[int, ...]:
        """The steps that compute it, or none if it depends on the product."""
        if x.index in self.inputs:
            return (x.index,)
        return self._facts(x)[1] if x.is_free else ()

    def _real(self, name: str, x: Any, reason: str = "it is not elementwise") -> Any:
        """With a tensor for each proxy that is not late, computed in PyTorch."""
        if isinstance(x, (tuple, list, dict)):
            return _mapped(x, lambda each: self._real(name, each, reason))
        if not isinstance(x, Proxy) or x.is_late:
            return x
        if x.index in self.inputs:
            return self.inputs[x.index]
        if not (sources := self._sources(x)):
            refuse(name, reason)
        values = dict(self.inputs)
        for index in sources:
            if index not in values:
                values[index] = tape.replay(self.steps[index], values, self.device)
        # From here on it has an alias, so the translation refuses to change it in place.
        self._step((CALL, "detach", ((tape.VALUE, x.index),), ()))
        return values[x.index]

    def _result(self, x: Any) -> Any:
        if x is None or isinstance(x, (Tensor, int, float, str)):
            return x
        if not isinstance(x, Proxy):
            fail(f"the function must return tensors, or tuples, lists or dicts, not {type(x)}")
        if x.recorder is not self:
            fail("the function returns a tensor that was kept from another call")
        if x.index == _INDICES:
            refuse("the indices of max or min", "return only its values")
        if x.is_late or self._sources(x):
            return self._real("", x)
        return self._output(x, MATRIX, None, None, self.shape)

    def _output(
        self, x: Proxy, kind: str, reduction: str | None, dtype: torch.dtype | None, shape: Any
    ) -> Proxy:
        self._step((OUTPUT, x.index, kind, reduction, dtype))
        self.output_count += 1
        return self._later(None, (self.output_count - 1, shape, dtype), None)

    def _later(self, callee: Any, args: Any, kwargs: Any) -> Proxy:
        self._late.append((callee, args, kwargs))
        return Proxy(self, len(self._late) - 1, is_late=True)

    def _late_values(self, outputs: Mapping[int, Tensor]) -> list[Any]:
        values: list[Any] = []
        for callee, args, kwargs in self._late:
            if callee is None:
                values.append(outputs[args[0]])
            else:
                values.append(
                    tape.invoke(callee, _resolved(args, values), _resolved(kwargs, values))
                )
        return values

    def late_stand_in(self, x: Proxy) -> Tensor:
        outputs = {
            args[0]: torch.ones(args[1], dtype=args[2], device=self.device)
            for callee, args, _ in self._late
            if callee is None
        }
        stand_in: Tensor = self._late_values(outputs)[x.index]
        return stand_in

    def _reduced(
        self,
        name: str,
        input: Proxy,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        axis: Any = None,
        keepdims: bool = False,
    ) -> Any:
        """The kernel reduces the last axis, or all the others. PyTorch does what is left."""
        dim, rank = axis if dim is None else dim, len(self.shape)
        listed = [] if dim is None else list(dim) if isinstance(dim, (tuple, list)) else [dim]
        axes = sorted(
            {each % rank for each in listed if -rank <= each < rank} if listed else range(rank)
        )
        if listed and len(axes) != len(listed):
            fail(f"{name} got dim={dim}, but the product has {rank} axes")
        kind, rest = (COLUMN, tuple(axes[:-1])) if axes[-1] == rank - 1 else (ROW, ())
        if kind == ROW and len(axes) < rank - 1:
            refuse(name, "it must reduce the last axis, or all the others")

        x = input if dtype is None else input.to(dtype)
        dtype, wide, is_sum = x.dtype, self.steps[0][1], name in ("sum", "mean")
        terms = self.shape[-1] if kind == COLUMN else prod(self.shape[:-1])
        if not dtype.is_floating_point and (name == "mean" or known(terms > _MOST_COUNTED)):
            refuse(name, f"it takes {dtype}; cast that to a float")
        is_final = dtype.is_floating_point and name != "mean" and not rest
        is_least, shape = (
            name.endswith("min"),
            self.shape[:-1] if kind == COLUMN else self.shape[-1:],
        )
        x = x.to(dtype if is_final else wide).neg() if is_least else x
        y: Any = self._output(
            x, kind, "sum" if is_sum else "max", dtype if is_final else wide, shape
        )

        if is_sum and not dtype.is_floating_point:
            y, dtype = y.long(), torch.int64
        # The op shares a gradient among the ties of one row or column, which is wrong for these.
        is_indexed = len(listed) > 0 and name in ("max", "min")
        if not is_sum and (is_indexed or rest) and self._is_differentiated(x):
            self.unreduced.append(self.output_count - 1)
            y, is_final = self._later(None, (~self.unreduced[-1], self.shape, wide), None), False
            y = y.max(axes[0])[0] if is_indexed else y.amax(tuple(axes))
        elif rest:
            y = y.sum(rest) if is_sum else y.amax(rest)
        if name == "mean":
            y = y / prod([self.shape[each] for each in axes])
        y = y.neg() if is_least else y
        y = y if is_final else y.to(dtype)
        if keepdim or keepdims:
            y = y.reshape([1 if each in axes else size for each, size in enumerate(self.shape)])
        return Extremes(y, Proxy(self, _INDICES)) if is_indexed else y

    def _is_differentiated(self, x: Proxy) -> bool:
        if not is_dynamo_compiling() and is_transformed():
            return True
        if not self._has_grad:
            return False
        leaves = leaves_of(tuple(self.steps), torch.get_default_dtype(), x.index)
        return any(self.inputs[i].requires_grad if i else self._requires_grad for i in leaves)


def _check_types_are_not_asked(fn: Callable[..., Any]) -> None:
    """Dynamo answers `isinstance` without asking the proxy, so such a function must run eagerly."""
    function = type(fn).forward if isinstance(fn, torch.nn.Module) else fn
    if isinstance(function, FunctionType):
        names = function.__code__.co_names
        if "isinstance" in names or "is_tensor" in names:
            refuse("isinstance", _NO_TYPE)


def _ones(shape: Sequence[int]) -> tuple[bool, ...]:
    # Dynamo leaves a bare comparison of sizes symbolic.
    return tuple([True if size == 1 else False for size in shape])  # noqa: SIM210


def _specialized(number: Any) -> Any:
    """A compiled graph that holds the number must be guarded by its value."""
    if is_dynamo_compiling() or isinstance(number, (torch.SymInt, torch.SymFloat)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to import.

        return guard_scalar(number)
    return number


def _proxies(values: Sequence[Any]) -> list[Proxy]:
    found = []
    for x in values:
        if isinstance(x, Proxy):
            found.append(x)
        elif isinstance(x, (tuple, list)):
            found += _proxies(x)
    return found


def _subject(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs["input"]


def _compares(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a `max` or a `min` is that of two tensors."""
    return "other" in kwargs or (len(args) > 1 and isinstance(args[1], (Proxy, Tensor)))


def _mapped(x: Any, function: Callable[[Any], Any]) -> Any:
    """With `function` of each thing that its tuples, lists and dicts hold."""
    if isinstance(x, dict):
        return {key: _mapped(each, function) for key, each in x.items()}
    if not isinstance(x, (tuple, list)):
        return function(x)
    items = [_mapped(each, function) for each in x]
    if isinstance(x, list):
        return items
    return type(x)(*items) if hasattr(x, "_fields") else tuple(items)


def _resolved(x: Any, values: Sequence[Any]) -> Any:
    return _mapped(x, lambda each: values[each.index] if isinstance(each, Proxy) else each)
