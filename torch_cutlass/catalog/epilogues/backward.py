"""The two epilogues with which an op trains: one that saves, and one for the gradients."""

from functools import cache

from .derivative import gradients
from .evaluation import substituted
from .graph import (
    ACCUMULATOR,
    COLUMN,
    INDEX_TYPES,
    MATRIX,
    PAIRS,
    RESULT,
    ROW,
    SCALAR,
    Epilogue,
    Input,
    Output,
)
from .nodes import IS_ODD, Node, ordered, where

PRODUCT_NAMES = ("product", "product_up")
GRAD, REDUCED = "grad_", "reduced_"


@cache
def backward(epilogue: Epilogue) -> Epilogue:
    """An epilogue of no product, which runs in `finish`.

    It reads the products if it needs them, the inputs, and `grad_<output>` for each output that
    is a float. That of a maximum is a matrix: the gradient of what was reduced. It writes
    `grad_product` in the call's result type, and `grad_<input>` for those that are asked for.
    """
    saved = [Input(name, MATRIX, ACCUMULATOR) for name in PRODUCT_NAMES[: epilogue.products]]
    results = [x for x in epilogue.outputs if not x.is_optional and x.dtype != "s8"]
    grads = [_gradient_port(output) for output in results]
    seeds = [where(IS_ODD, 0, x.node) if x.kind == PAIRS else x.node for x in grads]
    products = {Node("product", (), index): port.node for index, port in enumerate(saved)}
    nodes = substituted([output.node for output in results], products)

    floats = [x for x in epilogue.inputs if x.kind != SCALAR and x.dtype not in INDEX_TYPES]
    ports = [*(port._replace(dtype=RESULT) for port in saved), *floats]
    found = gradients(zip(nodes, seeds, strict=True), [port.node for port in ports])
    outputs = tuple(
        Output(
            GRAD + x.name, node, x.kind, x.dtype, "sum" if x.kind in (ROW, COLUMN) else None, True
        )
        for x, node in zip(ports, found, strict=True)
    )
    used = set(ordered(found))
    return Epilogue(tuple(x for x in (*saved, *epilogue.inputs, *grads) if x.node in used), outputs)


@cache
def saving(epilogue: Epilogue) -> Epilogue:
    """With optional outputs for what its backward pass needs: products, and `reduced_<maximum>`."""
    needed = backward(epilogue).ports
    saved = {name: Node("product", (), i) for i, name in enumerate(PRODUCT_NAMES) if name in needed}
    saved |= {REDUCED + x.name: x.node for x in epilogue.reductions if x.reduction == "max"}
    extra = (Output(x, node, MATRIX, ACCUMULATOR, is_optional=True) for x, node in saved.items())
    return Epilogue(epilogue.inputs, (*epilogue.outputs, *extra))


def _gradient_port(output: Output) -> Input:
    if output.reduction == "max":
        return Input(GRAD + output.name, MATRIX, ACCUMULATOR)
    is_fp8 = output.dtype in ("e4m3", "e5m2")
    return Input(GRAD + output.name, output.kind, ACCUMULATOR if is_fp8 else output.dtype)
