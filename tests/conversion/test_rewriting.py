"""A rewritten method means what its Python means, whatever surrounds the part that is fused."""

import functools
import importlib.util
import inspect
import traceback
import weakref
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.conversion.test_convert import (
    WIDTH,
    Block,
    assert_alike,
    block_with,
    details,
    ops_of,
    with_a_copy,
)
from torch_cutlass import convert

FUSED = ["c(gelu(a))"]


def opaque(x):
    """No graph holds this."""
    return x.cumsum(-1)


def _between_opaque_calls(self, x):
    return opaque(x + opaque(self.c(self.act(self.a(opaque(x))))))


def _in_a_loop(self, x):
    total = 0
    for step in range(3):
        x = self.c(self.act(self.a(x)))
        if step == 1:
            continue
        total = total + x
    return total


def _in_a_branch_and_a_context(self, x):
    if x.sum() > 0:
        with torch.no_grad():
            x = x.flip(0)
    with torch.enable_grad():
        return self.c(self.act(self.a(x)))


def _with_defaults(self, x, factor=2.0, *others, shift=1.0, **keywords):
    return self.c(self.act(self.a(x))) * factor + shift + len(others) + len(keywords)


def _twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@_twice
@torch.enable_grad()
def _decorated(self, x):
    return self.c(self.act(self.a(x)))


def _closed_over(factor):
    def forward(self, x):
        return self.c(self.act(self.a(x))) * factor

    return forward


def _helper(block, x, *, then):
    return then(block.act(block.a(x)))


def _through_a_helper(self, x):
    return _helper(self, x, then=self.c)


def _deleting(self, x):
    hidden = self.a(x)
    del x
    out = self.c(self.act(hidden))
    del hidden
    return out


def _returning_on_both_sides(self, x):
    x = self.a(x)
    if self.approximate == "tanh":
        return opaque(x)
    else:  # noqa: RET505
        return self.c(self.act(x))


def _minding_its_extras(block, x, *others, **keywords):
    if len(others) > 0 or keywords.get("scale") is not None:
        return opaque(x)
    return block.act(x)


def _passing_no_extras(self, x):
    return self.c(_minding_its_extras(self, self.a(x), other=1))


def _keeping_a_list(self, x):
    outs = same = [self.c(self.act(self.a(x)))]
    same.append(x)
    return sum(outs)


@pytest.mark.parametrize(
    "forward",
    [
        _between_opaque_calls,
        _in_a_loop,
        _in_a_branch_and_a_context,
        _with_defaults,
        _decorated,
        _closed_over(3),
        _through_a_helper,
        _deleting,
        _returning_on_both_sides,
        _passing_no_extras,
    ],
)
def test_a_block_is_fused_among_other_code(forward):
    ours, theirs = with_a_copy(block_with(forward))
    assert details(ours, "fused") == FUSED
    assert "gelu" not in ops_of(ours)
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert_alike(ours, theirs)


@pytest.mark.parametrize(
    "forward",
    [
        _returning_on_both_sides,
        lambda self, x: self.c(_minding_its_extras(self, self.a(x), 1)),
        lambda self, x: self.c(_minding_its_extras(self, self.a(x), scale=1)),
    ],
)
def test_the_other_side_of_a_branch_is_taken_when_it_should_be(forward):
    ours, theirs = with_a_copy(block_with(forward))
    ours.approximate = theirs.approximate = "tanh"
    assert_alike(ours, theirs)


def _read_by_a_closure(self, x):
    def later():
        return before

    before = self.a(x)
    return self.c(self.act(before)) + opaque(later())


def _read_in_the_next_round(self, x):
    before = x
    for _ in range(2):
        x = opaque(x + before)
        before = self.a(x)
        x = self.c(self.act(before))
    return x


def _read_after_a_break(self, x):
    while True:
        before = self.a(x)
        x = self.c(self.act(before))
        if x.numel():
            break
        before = x
    return x + before


def _read_by_a_handler(self, x):
    try:
        before = self.a(x)
        return self.c(self.act(before)).view(7)
    except RuntimeError:
        return before


def _read_by_name(self, x):
    before = self.a(x)
    return self.c(self.act(before)) + locals()["before"]


def _read_beside_a_comprehension(self, x):
    before = self.a(x)
    x = self.c(self.act(before))
    parts = [before for before in (x, x)]  # noqa: C416
    return sum(parts) + before


def _changing_an_operand(self, x):
    x = x.clone()
    gate = self.act(self.a(x))
    x.mul_(2)
    return self.c(gate * self.b(x)).detach() + self.b(x)


def _changing_the_module(self, x):
    self.approximate = "tanh"
    out = F.gelu(self.a(x), approximate=self.approximate)
    self.approximate = "none"
    return out


def _changing_a_layers_output(self, x):
    before = self.a(x)
    after = F.relu(before, inplace=True)
    return self.c(after) + before


def _in_order(self, x):
    values = [x, 2 * x, 3 * x]
    return self.c(self.act(self.a(values.pop()))) - values.pop() * self.b(values.pop())


@pytest.mark.parametrize(
    "forward",
    [
        _keeping_a_list,
        _read_by_a_closure,
        _read_in_the_next_round,
        _read_after_a_break,
        _read_by_a_handler,
        _read_by_name,
        _read_beside_a_comprehension,
        _changing_an_operand,
        _changing_the_module,
        _changing_a_layers_output,
        _in_order,
    ],
)
def test_what_other_code_reads_or_changes_is_kept(forward):
    assert_alike(*with_a_copy(block_with(forward)))


class Derived(Block):
    def forward(self, x):
        return self.b(self.act(self.a(super().forward(x))))


def test_super_reaches_the_base():
    ours, theirs = with_a_copy(Derived())
    assert details(ours, "fused") == ["b(gelu(a))"]
    assert_alike(ours, theirs)


def test_a_patched_global_runs(monkeypatch):
    ours, theirs = with_a_copy(block_with(_through_a_helper))
    monkeypatch.setitem(globals(), "_helper", lambda block, x, then: then(x))
    assert details(ours, "fused") == []
    assert_alike(ours, theirs)


def test_a_loop_over_children_that_we_do_not_know():
    layers = [nn.Linear(WIDTH, WIDTH), nn.ReLU(True), nn.Softmax(-1), nn.ReLU(), nn.Tanh()]
    ours, theirs = with_a_copy(nn.Sequential(*layers, *deepcopy(layers[:2])))
    assert details(ours, "fused") == ["relu(0)", "relu(5)"]
    assert_alike(ours, theirs)


def test_an_error_points_at_the_blocks_own_line():
    ours, _ = with_a_copy(block_with(_between_opaque_calls))
    with pytest.raises(AttributeError) as caught:
        ours(None)
    frames = traceback.extract_tb(caught.tb)
    assert [x.name for x in frames[-2:]] == ["_between_opaque_calls", "opaque"]
    assert frames[-2].line.startswith("return opaque(x + ")


def test_a_value_on_the_way_is_freed_as_early():
    seen = []

    def note(x):
        seen.append(weakref.ref(y := x.clone()))
        return y

    def check(x):
        assert seen[0]() is None
        return x

    def forward(self, x):
        return check(opaque(self.c(self.act(self.a(note(x))))))

    ours, _ = with_a_copy(block_with(forward))
    assert details(ours, "fused") == FUSED
    with torch.no_grad():
        ours(torch.ones(WIDTH).double())


SOURCE = """
from torch import nn
import torch.nn.functional as F

class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(8, 16), nn.Linear(8, 8)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)[..., :8]
"""
GATE = ["down(silu(both[0]) * both[1])"]


def test_a_block_with_no_source_is_fused():
    namespace = {}
    exec(SOURCE, namespace)
    ours, theirs = with_a_copy(namespace["Gate"]())
    assert details(ours, "fused") == GATE
    assert_alike(ours, theirs)


def test_a_file_that_was_edited_after_its_import_is_not_believed(tmp_path):
    (path := tmp_path / "edited.py").write_text(SOURCE)
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("e", path)
    )
    spec.loader.exec_module(module)
    path.write_text(SOURCE.replace("x + self", "x - self").replace("F.silu", "F.relu"))
    ours, theirs = with_a_copy(module.Gate())
    assert details(ours, "fused") == GATE
    assert_alike(ours, theirs)


def _residual_gate(self, x):
    return x + self.c(F.silu(self.a(x)) * self.b(x))


@pytest.mark.parametrize(
    ("skipped", "formulas"),
    [
        ([], ["c(silu(a) * b) + residual"]),
        (["residual"], ["c(silu(a) * b)"]),
        (["gradient"], ["silu(a) * b", "c + residual"]),
        (["gate", "residual"], ["silu(a)"]),
        (["gate", "activation", "residual"], []),
    ],
)
def test_fusions_are_skipped_by_name(skipped, formulas):
    ours, theirs = with_a_copy(block_with(_residual_gate))
    ours = deepcopy(convert(ours, replace_all=True, skip_fusions=skipped))
    assert details(ours, "fused") == formulas
    assert_alike(ours, theirs)


@pytest.mark.parametrize("skipped", ["norm", ["norms"], None, [["norm"]]])
def test_an_unknown_fusion_is_refused(skipped):
    with pytest.raises(ValueError, match=r"convert: skip_fusions is .* must list some of .*'rope'"):
        convert(Block(), skip_fusions=skipped)
