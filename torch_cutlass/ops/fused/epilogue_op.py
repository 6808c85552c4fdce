"""`_epilogue`: a product and any epilogue, whose graph comes with the call as text.

An exported program therefore needs nothing but this package to run it.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from ...compat import AFTER_AUTOGRAD, DispatchKeySet, redispatcher
from ...runtime import devices
from ..dispatch.autocast import as_autocast_would, follow_autocast
from ..dispatch.autograd import may_be_differentiated
from ..dispatch.flops import count_as_matmul
from ..dispatch.library import common_device, declare, kernel
from ..dispatch.storage import check_storage
from .epilogue_call import EpilogueCall, call_of
from .epilogue_gradients import recorded
from .epilogue_launches import has_kernels, launched

# `wanted` lists optional outputs, with spaces between them.
EPILOGUE = declare(
    '_epilogue(Tensor a, Tensor b, Tensor[] tensors, str graph, str wanted="", '
    "str? activation=None) -> Tensor[]"
)
_redispatch = redispatcher(EPILOGUE)


def _allocated(call: EpilogueCall, tensors: Sequence[Tensor]) -> list[Tensor]:
    results = call.check(*tensors)
    device = common_device(EPILOGUE, dict(zip(call.names, tensors, strict=True)))
    return [result.allocate(device) for result in results]


def _filled(
    call: EpilogueCall, tensors: Sequence[Tensor], compute: Callable[..., list[Tensor]]
) -> list[Tensor]:
    results = _allocated(call, tensors)
    check_storage(call.operation, **dict(zip(call.names, tensors, strict=True)))
    return [result.copy_(x) for result, x in zip(results, compute(*tensors), strict=True)]


@cache
def _capability(index: int) -> int:
    return devices.describe(index).arch


@kernel(EPILOGUE, "Meta")
def _fake(a: Tensor, b: Tensor, tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    return _allocated(call_of(*settings), (a, b, *tensors))


@kernel(EPILOGUE, "CPU")
def _on_cpu(a: Tensor, b: Tensor, tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    call = call_of(*settings)
    return _filled(call, (a, b, *tensors), call.reference)


@kernel(EPILOGUE, "CUDA")
def on_cuda(a: Tensor, b: Tensor, tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    call = call_of(*settings)
    if len(tensors) + 2 == len(call.names) and has_kernels(call, a.dtype, _capability(_index(a))):
        return launched(call, a, b, *tensors)
    return _filled(call, (a, b, *tensors), call.unfused)


def _index(a: Tensor) -> int:
    """If `a` is on the CPU, the check refuses the call whichever GPU is asked about."""
    return max(a.get_device(), 0)


@kernel(EPILOGUE, "Autograd", with_keyset=True)
def _on_autograd(
    keyset: DispatchKeySet, a: Tensor, b: Tensor, tensors: list[Tensor], *settings: Any
) -> Any:
    keyset &= AFTER_AUTOGRAD
    if may_be_differentiated(a, b, *tensors):
        call = call_of(*settings)
        if len(tensors) + 2 == len(call.names):
            return recorded(keyset, call, a, b, *tensors)
    return _redispatch(keyset, a, b, tensors, *settings)


def _on_batched(a: Tensor, b: Tensor, tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    return call_of(*settings).composed(*as_autocast_would(EPILOGUE, (a, b), {}), *tensors)


for _key in ("FuncTorchBatched", "Batched"):
    kernel(EPILOGUE, _key)(_on_batched)
follow_autocast(EPILOGUE)
count_as_matmul(EPILOGUE, lambda given: call_of(given["graph"]).products(given["a"], given["b"]))
