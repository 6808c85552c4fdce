"""`epilogue`, and the callable that it returns."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch import Tensor

from ..compat import let_dynamo_call_proxies
from ..ops.dispatch.arithmetic import wide_dtype
from ..ops.dispatch.autocast import as_autocast_would
from ..ops.dispatch.checks import Checks
from ..ops.fused.epilogue_call import EpilogueCall, call_of, product_shape
from ..ops.fused.epilogue_op import EPILOGUE
from .recording import Recorder
from .translation import Program, forget_programs, program_of, terms_port, translate

if TYPE_CHECKING:
    from .plans import EpiloguePlan

_CHECKS = Checks("epilogue")


def epilogue(fn: Callable[..., Any]) -> "FusedEpilogue":
    """Fuses `fn` into a matrix product. It is also a decorator.

    `fused = epilogue(fn)` makes `fused(a, b, *tensors)` compute `fn(a.float() @ b.float(),
    *tensors)`, with gradients. Until `fused.build` has compiled its kernels, it runs our GEMM and
    then PyTorch's ops.

    Args:
        fn: Takes the product and tensors that broadcast against it. It uses elementwise ops, and
            may end with sums, means or maxima over either axis. It returns a tensor, or several
            in a tuple, a list or a dict. The result for a module is a module that holds it.
    """
    return FusedModule(fn) if isinstance(fn, torch.nn.Module) else FusedEpilogue(fn)


class FusedEpilogue:
    """A product and a function of it, as one op. `epilogue` makes it."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"cutlass.epilogue: fn must be callable, not {type(fn).__name__}")
        self.fn = fn
        if not torch.compiler.is_dynamo_compiling():
            update_wrapper(self, fn, updated=())

    def __set_name__(self, owner: type, name: str) -> None:
        """It decorates methods too."""
        if isinstance(self.fn, FunctionType):
            setattr(owner, name, _Method(self))

    def __call__(self, a: Tensor, b: Tensor, /, *tensors: Any, **keywords: Any) -> Any:
        """Returns `fn(a.float() @ b.float(), *tensors)`. FP64 operands keep their precision."""
        if torch.compiler.is_dynamo_compiling():
            let_dynamo_call_proxies()
        recorder = _recorder(a, b)
        results = recorder.run(self.fn, tensors, keywords)
        graph, feeds, unread, casts = program_of(tuple(recorder.steps), torch.get_default_dtype())
        for index in unread:
            recorder.inputs[index].expand(recorder.shape)
        wanted = " ".join([terms_port(number) for number in recorder.unreduced])
        outputs = EPILOGUE(a, b, _fed(recorder, feeds), graph, wanted)
        cast = [_from_bytes(outputs[index], dtype) for index, dtype in enumerate(casts)]
        return recorder.finish(results, [*cast, *outputs[len(casts) :]])

    def build(self, a: Tensor, b: Tensor, /, *tensors: Any, **keywords: Any) -> Path:
        """Compiles the forward and backward kernels into the user's cache, and returns their file.

        They serve calls of any sizes with these dtypes and this layout of `a` and `b`, in later
        processes too. Meta tensors will do, and no GPU is needed. The architectures are those of
        `TORCH_CUDA_ARCH_LIST`, or else of the visible GPUs, or else Hopper.
        """
        from .building import build

        call, (a, b, *_) = self._call(a, b, tensors, keywords, prefers_built=False)
        path = build(call.epilogue, a, b)
        forget_programs()
        return path

    def explain(
        self, a: Tensor, b: Tensor, /, *tensors: Any, gpu: str | None = None, **keywords: Any
    ) -> "EpiloguePlan":
        """The plan of the forward pass, as `explain` gives it, and whether it `.is_built`.

        With the name of a `gpu` it is the plan once built, and needs neither that GPU nor a build.
        """
        from .plans import plan_call

        return plan_call(*self._call(a, b, tensors, keywords, prefers_built=True), gpu)

    def __repr__(self) -> str:
        return f"epilogue({getattr(self.fn, '__qualname__', self.fn)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """As a decorator it has taken the name by which pickle would find the function."""
        name = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else super().__reduce_ex__(protocol)

    def _call(
        self,
        a: Tensor,
        b: Tensor,
        tensors: Sequence[Any],
        keywords: Mapping[str, Any],
        *,
        prefers_built: bool,
    ) -> tuple[EpilogueCall, list[Tensor]]:
        """Checked, with its tensors. Captured ones may be real beside meta operands."""
        recorder = _recorder(a, b)
        recorder.run(self.fn, tensors, keywords)
        steps, default = tuple(recorder.steps), torch.get_default_dtype()
        program: Program = translate(steps, default, prefers_built=prefers_built)
        given = [*_lowered(a, b), *_fed(recorder, program.feeds)]
        call = call_of(program.graph)
        call.check(*given)
        return call, given


class _Method:
    """A class apart: torch 2.11 cannot compile an instance attribute that has `__get__`."""

    def __init__(self, unbound: FusedEpilogue) -> None:
        self.unbound = unbound

    def __get__(self, instance: object, _: object = None) -> FusedEpilogue:
        if instance is None:
            return self.unbound
        return FusedEpilogue(partial(self.unbound.fn, instance))


class FusedModule(torch.nn.Module, FusedEpilogue):
    """`fn` is its child, which `parameters`, `to` and `eval` therefore reach."""

    def __init__(self, fn: torch.nn.Module) -> None:
        super().__init__()
        self.fn, self.training = fn, fn.training

    forward = FusedEpilogue.__call__


def _recorder(a: Tensor, b: Tensor) -> Recorder:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        raise TypeError("cutlass.epilogue: the first two arguments must be the tensors a and b")
    if a.dim() == 0 or b.dim() < 2:
        product_shape(_CHECKS, a, b)
    shape = (*a.shape[:-1], b.shape[1]) if b.dim() == 2 else _CHECKS.product(a, b)
    return Recorder(shape, wide_dtype(a.dtype), a.device, a.requires_grad or b.requires_grad)


def _lowered(a: Tensor, b: Tensor) -> list[Tensor]:
    """As autocast would. Meta operands stand for those of a GPU."""
    if a.is_meta and torch.is_autocast_enabled("cuda") and a.dtype != torch.float64:
        return [x.to(torch.get_autocast_dtype("cuda")) for x in (a, b)]
    return as_autocast_would(EPILOGUE, (a, b), {})


def _fed(recorder: Recorder, feeds: Sequence[tuple[int, torch.dtype | None]]) -> list[Tensor]:
    tensors = []
    for index, dtype in feeds:
        x = recorder.inputs[index]
        if x.dim() == 0 and x.is_cpu and recorder.device.type == "cuda":
            # As PyTorch's ops do, this takes it by value: a CUDA graph cannot hold a copy.
            x = torch.zeros((), dtype=x.dtype, device=recorder.device) + x
        tensors.append(x if dtype is None else x.to(dtype))
    return tensors


def _from_bytes(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        return x
    return (
        x.view(dtype) if dtype.itemsize == 1 and not torch.compiler.is_compiling() else x.to(dtype)
    )
