"""The backend matches an operation that it has never heard of, from its epilogue alone."""

import pytest
import torch

from tests.support.cases import normal
from tests.support.compiling import assert_as_accurate, calls, compiled, fusions, interpreted
from torch_cutlass import compile_report
from torch_cutlass.catalog.epilogues.backward import saving
from torch_cutlass.catalog.epilogues.graph import COLUMN, MATRIX, ROW, Epilogue, Input, Output
from torch_cutlass.catalog.epilogues.nodes import PRODUCT, apply, narrow, relu
from torch_cutlass.catalog.epilogues.operation import Operation
from torch_cutlass.catalog.operations import OPERATIONS
from torch_cutlass.compiler import derived
from torch_cutlass.ops.dispatch import library
from torch_cutlass.ops.fused.derived import derive

X, W = (2, 8, 16), (16, 32)
SHAPES = {COLUMN: (2, 8, 1), ROW: (32,), MATRIX: (2, 8, 32)}


@pytest.fixture(autouse=True)
def graphs():
    with interpreted() as graphs:
        yield graphs


@pytest.fixture
def register(monkeypatch):
    """Makes `formula(product, scale)` the only derived operation, until the test ends."""
    ours = torch.library.Library("cutlass", "FRAGMENT")
    monkeypatch.setattr(library, "_LIBRARY", ours)
    # These would keep the op for the rest of the process.
    monkeypatch.setattr(library, "DECLARED", {})
    monkeypatch.setattr(library.dispatch, "register", lambda *_: None)
    monkeypatch.setattr("torch_cutlass.ops.fused.derived.count_as_matmul", lambda *_: None)

    def register(kind, formula=lambda product, scale: relu(product) ** 2 * scale):
        scale = Input("scale", kind)
        out = Output("out", formula(narrow(PRODUCT), scale.node))
        epilogue = saving(Epilogue((scale,), (out,)))
        monkeypatch.setitem(OPERATIONS, "example", Operation(epilogue))
        monkeypatch.setattr(derived, "DERIVED", {"example": derive("example", epilogue)})

    yield register
    ours._destroy()


def scaled(x, w, scale):
    return torch.relu(x @ w) ** 2 * scale


def check(function, *arguments, **keywords):
    assert_as_accurate(compiled(function, **keywords), function, *arguments)


@pytest.mark.parametrize("kind", SHAPES)
def test_each_kind_of_port_is_bound(kind, register, graphs):
    register(kind)
    check(scaled, normal(*X), normal(*W), normal(*SHAPES[kind]))
    assert fusions("forward") == {"example": 1}
    assert set(calls(graphs[0])) == {None, "reshape", "example"}


def test_another_spelling_with_sizes_that_vary(register):
    def function(x, w, scale):
        positive = torch.relu(x @ w).float()
        return (scale[..., None].float() * positive * positive).to(x.dtype)

    register(COLUMN)
    check(function, normal(*X), normal(*W), normal(2, 8), dynamic=True)
    assert fusions("forward") == {"example": 1}


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (scaled, (32,)),
        (scaled, (8, 1)),
        (lambda x, w, scale: torch.relu(x @ w) ** 3 * scale, (2, 8, 1)),
        (lambda x, w, _: torch.relu(y := x @ w) ** 2 * y[..., :1], (1,)),
    ],
    ids=["a row vector", "repeats over the batch", "a cube", "depends on the product"],
)
def test_a_lookalike_is_not_fused(function, shape, register):
    register(COLUMN)
    check(function, normal(*X), normal(*W), normal(*shape))
    assert "example" not in fusions("forward")


def test_a_value_that_the_backward_pass_reads_keeps_it_apart(register):
    register(COLUMN)
    check(scaled, *(normal(*shape).requires_grad_() for shape in (X, W, SHAPES[COLUMN])))
    assert "example" not in fusions("forward")
    assert "example: the product, or a value from the middle" in str(compile_report())


def test_an_epilogue_with_no_polynomial_form_is_passed_over(register):
    register(COLUMN, lambda product, scale: apply("maximum", product, scale))
    check(scaled, normal(*X), normal(*W), normal(*SHAPES[COLUMN]))
    assert fusions("forward") == {"relu2": 1}
