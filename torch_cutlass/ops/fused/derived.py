"""An op for each operation of the catalog that is derived from its epilogue.

It is `name(a, b, [b_up,] *inputs, [activation=])`, and returns the outputs that are not optional.
"""

from typing import Any

from torch import Tensor

from ...catalog.epilogues.graph import OPERAND, Epilogue
from ...catalog.operations import OPERATIONS
from ...compat import DispatchKeySet, OpOverload
from ..dispatch.autocast import as_autocast_would, follow_autocast
from ..dispatch.autograd import differentiate
from ..dispatch.flops import count_as_matmul
from ..dispatch.library import declare, implement, kernel, returned
from . import epilogue_op  # noqa: F401  The derived ops train through it.
from .epilogue_call import EpilogueCall, call_of
from .epilogue_gradients import recorded


def derive(name: str, epilogue: Epilogue) -> OpOverload:
    plain = call_of(epilogue.text)
    parameters = [f"Tensor {each}" for each in plain.names]
    parameters += ["*, str? activation=None"] * epilogue.takes_activation
    op = declare(
        f"{name}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(plain.outputs))})"
    )

    def by_name(method: str) -> Any:
        def run(activation: str | None = None, **tensors: Any) -> Any:
            return getattr(call(activation), method)(*(tensors[each] for each in plain.names))

        return run

    def call(activation: str | None = None) -> EpilogueCall:
        return call_of(epilogue.text, "", activation)

    def record(keyset: DispatchKeySet, *tensors: Tensor, **keywords: Any) -> Any:
        return returned(recorded(keyset, call(**keywords), *tensors))

    @kernel(op, "FuncTorchBatched")
    def on_batched(*tensors: Tensor, **keywords: Any) -> Any:
        return returned(call(**keywords).composed(*as_autocast_would(op, tensors, {})))

    implement(op, by_name("check"), by_name("reference"), by_name("problem"))
    differentiate(op, record)
    follow_autocast(op, kept=[port.name for port in epilogue.inputs if port.dtype != OPERAND])
    count_as_matmul(op, lambda given: plain.products(given["a"], given["b"]))
    return op


DERIVED = {
    name: derive(name, each.epilogue)
    for name, each in OPERATIONS.items()
    if each.is_derived and not each.is_grouped
}
