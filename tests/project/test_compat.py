"""PyTorch's private names are all in `compat.py`, and the package outlives the loss of any."""

import ast
import pkgutil
import re
import runpy
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode

from tests.support.cases import run_python
from torch_cutlass import compat, gemm
from torch_cutlass.ops.dispatch.imports import after_import
from torch_cutlass.ops.dispatch.library import DECLARED

PACKAGE = Path(compat.__file__).parent
# The private names in dsl/ are the CuTe DSL's, whose version is pinned.
SOURCES = {
    path: ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.relative_to(PACKAGE).parts[0] not in ("compat.py", "dsl")
}
PYTHONS_OWN = {"_replace", "_asdict", "_fields", "_make", "_exit"}
# A module's tables and the methods that its subclasses extend. Every pickled module has the tables,
# so PyTorch cannot rename them. The last three are transformers' own.
MODULES_OWN = {
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *("_apply", "_save_to_state_dict", "_load_from_state_dict"),
    *("_apply_gate", "_default_apply_gate", "_experts_implementation"),
}


def is_private(name):
    """Names that also end in an underscore are Python's own, or those of ctypes."""
    return any(re.fullmatch("_.*[^_]", part) for part in name.split("."))


def private_names(tree, ours=()):
    """What `tree` imports from torch, names in a string, or reads from any object but its own."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (x for x in names if x.startswith("torch.") and is_private(x))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch\.[\w.]+", str(node.value)):
            yield from filter(is_private, [node.value])
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_ours = node.attr in ours and not owner.startswith(("torch", "aten"))
            if not (is_ours or owner in ("self", "torch.ops.cutlass")):
                yield f"{owner}.{node.attr}"


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def test_no_other_module_uses_a_private_name():
    ours = PYTHONS_OWN.union(MODULES_OWN, *map(defined_names, SOURCES.values()))
    found = {str(path): list(private_names(tree, ours)) for path, tree in SOURCES.items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch._C import DispatchKey",
        "from torch.utils import _pytree",
        "torch._scaled_mm(a, b)",
        "op._schema",
        "after_import('torch._inductor', f)",
    ],
)
def test_the_search_finds_each_way_to_use_one(line):
    assert list(private_names(ast.parse(line)))


def fresh_compat(resolve):
    """Another copy of the module, which looks its names up with `resolve`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pkgutil, "resolve_name", resolve)
        return SimpleNamespace(**runpy.run_path(compat.__file__))


def without(missing):
    resolve_name = pkgutil.resolve_name

    def resolve(name):
        if name == missing:
            raise AttributeError(name)
        return resolve_name(name)

    return fresh_compat(resolve)


def looked_up_on_import():
    names, resolve_name = [], pkgutil.resolve_name
    fresh_compat(lambda name: names.append(name) or resolve_name(name))
    return names


EARLY = looked_up_on_import()
LATE = [
    (table, key, name)
    for table, late in vars(compat).items()
    if isinstance(late, compat._Late)
    for key, name in late._names.items()
]


@pytest.mark.parametrize("name", EARLY + [name for _, _, name in LATE])
def test_this_torch_has_the_name(name):
    """Else a slower path would be taken, and nobody would know."""
    assert pkgutil.resolve_name(name) is not None


def inside(context, function, *args):
    with context:
        return function(*args)


def under_transform(transform, function):
    answers = []
    transform(lambda x: answers.append(function()) or x.sum())(torch.ones(1))
    return answers


def bumps_version():
    x = torch.ones(1)
    return x.add_(1)._version


def questions(c):
    """For each thing that has a way out, calls whose answers must not change."""
    leaf, op = torch.ones(2, requires_grad=True), torch.ops.cutlass.gemm.default
    autocast = torch.DispatchKeySet(torch.DispatchKey.AutocastCPU)
    return [
        c.AFTER_AUTOGRAD.raw_repr(),
        c.AFTER_IN_PLACE.raw_repr(),
        c.redispatcher(op)(torch.DispatchKeySet(torch.DispatchKey.CPU), leaf, leaf).item(),
        inside(
            torch.autocast("cpu"),
            lambda: inside(c.exclude_keys(autocast), torch.is_autocast_enabled, "cpu"),
        ),
        inside(c.dispatch_below_autograd(), lambda: ((2 * leaf).requires_grad, bumps_version())),
        inside(c.dispatch_below_in_place(), lambda: ((2 * leaf).requires_grad, bumps_version())),
        [inside(torch.autocast("cpu", enabled=x), c.any_autocast_enabled) for x in (False, True)],
        [c.any_requires_grad(None, x, 1) for x in (leaf, leaf.detach())],
        [inside(x, c.is_transformed) for x in (nullcontext(), forward_ad.dual_level())],
        [under_transform(x, c.transforms_are_active) for x in (torch.func.grad, torch.func.vmap)],
        c.transforms_are_active(),
        c.function_modes(),
        len(inside(BaseTorchFunctionMode(), c.function_modes)),
        c.has_hooks(hooked()),
        c.matmul_precision(),
        c.hidden_from_dynamo(lambda x, y: x - y)(3, y=1),
    ]


def hooked():
    module = torch.nn.Identity()
    module.register_forward_hook(print)
    return module


@pytest.mark.parametrize("name", EARLY)
def test_without_a_name_the_answers_are_the_same_or_its_feature_is_refused(name):
    lacking = without(name)
    assert questions(lacking) == questions(compat)
    for function in vars(lacking).values():
        if getattr(function, "func", None) is lacking._refuse:
            with pytest.raises(RuntimeError, match=f"has no {name.replace(':', '.')}, which"):
                function(1, keyword=2)


@pytest.mark.parametrize(("table", "key", "name"), LATE)
def test_a_late_name_is_missed_only_when_it_is_read(table, key, name):
    late = getattr(without(name), table)
    with pytest.raises(RuntimeError, match=f"has no {name.replace(':', '.')}, which"):
        getattr(late, key)


def test_objects_that_have_lost_their_private_attributes():
    op = torch.ops.cutlass.gemm.default
    assert compat.redispatcher(SimpleNamespace(redispatch=op.redispatch)) == op.redispatch
    graph = torch.fx.Graph()
    kept, erased = graph.placeholder("kept"), graph.placeholder("erased")
    graph.erase_node(erased)
    views = [SimpleNamespace(graph=SimpleNamespace(nodes=[])), kept, erased]
    assert list(map(compat.is_erased, views)) == [True, False, True]


def test_schemas_are_found_without_the_private_attribute(monkeypatch):
    monkeypatch.setattr(compat, "getattr", lambda *_: None, raising=False)
    assert [compat.schema_of(op) for op in DECLARED] == [op._schema for op in DECLARED]


def test_modes_are_seen_compiled_too():
    def count(x):
        modes = compat.function_modes()
        return x + len(modes)

    compiled, x = torch.compile(count, backend="eager", fullgraph=True), torch.zeros(())
    for mode, expected in (nullcontext(), 0), (Watching(), 1), (torch.device("cpu"), 1):
        assert inside(mode, count, x) == inside(mode, compiled, x) == expected


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_a_registration_that_fails_does_not_stop_an_import(tmp_path, monkeypatch, caplog):
    (tmp_path / "changed_part.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    after_import("changed_part", lambda: gemm(unknown=1))
    assert pkgutil.resolve_name("changed_part:answer") == 42
    assert "changed_part does not know our ops: TypeError" in caplog.text


def test_with_every_name_gone_the_ops_train_and_other_code_compiles():
    assert run_python("without_private_names.py").split() == ["trains", "compiles", "refuses"]
