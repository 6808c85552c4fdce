"""Random epilogues: what they cover, their values and gradients on the CPU, and their text."""

import json
import math
from random import Random
from unittest.mock import patch

import pytest
import torch

from tests.support.epilogues.graphs import FEW_SEEDS, SEEDS, has_backward, random_epilogue
from tests.support.epilogues.reference import stored
from tests.support.epilogues.samples import backward_sample, random_sample
from torch_cutlass.catalog.epilogues import graph
from torch_cutlass.catalog.epilogues.activations import CODES
from torch_cutlass.catalog.epilogues.backward import GRAD, PRODUCT_NAMES, backward
from torch_cutlass.catalog.epilogues.graph import COLUMN, MATRIX, PAIRS, ROW, Epilogue, Input
from torch_cutlass.catalog.epilogues.nodes import PRODUCT, SIGNATURES, Node
from torch_cutlass.catalog.epilogues.stages import stages
from torch_cutlass.codegen.emit_epilogue import finish_source
from torch_cutlass.ops.dispatch import epilogues
from torch_cutlass.ops.dispatch.torch_nodes import torch_ops

SHAPE = (2, 19, 26)
TRAINED = [seed for seed in SEEDS if has_backward(random_epilogue(seed))]
# Only the linear epilogues have scalars, a mirror, or ports of the call's result type.
FLOATS = set(graph.FLOAT_TYPES) - {graph.RESULT}


@pytest.mark.parametrize("seeds", [FEW_SEEDS, SEEDS])
def test_they_cover_every_node_and_port(seeds):
    drawn = list(map(random_epilogue, seeds))
    nodes = {node for each in drawn for node in each.nodes}
    assert {node.op for node in nodes} == set(SIGNATURES)
    assert {node.value for node in nodes if node.op == "activate"} == set(CODES)
    inputs = {(kind, dtype) for kind in (ROW, COLUMN) for dtype in {*FLOATS, *graph.INDEX_TYPES}}
    inputs |= {(MATRIX, dtype) for dtype in {*FLOATS, "u8"}}
    assert {x[1:3] for each in drawn for x in each.inputs if x.node in each.nodes} == inputs
    outputs = {(kind, dtype) for kind in (MATRIX, PAIRS) for dtype in FLOATS}
    outputs |= {(MATRIX, dtype) for dtype in graph.BYTE_TYPES}
    outputs |= {(kind, reduction) for kind in (ROW, COLUMN) for reduction in ("sum", "max")}
    assert {(x.kind, x.reduction or x.dtype) for e in drawn for x in e.outputs} == outputs


def test_they_cover_every_signature_and_way_to_run():
    drawn = list(map(random_epilogue, SEEDS))
    found = {(x.op, tuple(arg.type for arg in x.args)) for each in drawn for x in each.nodes}
    assert found == {(op, types) for op, each in SIGNATURES.items() for types in each}
    cuts = {(each.products, stages(each).can_defer) for each in drawn}
    assert cuts == {(1, False), (1, True), (2, False), (2, True)}
    heads = {tuple(x.is_empty for x in stages(each)[:2]) for each in drawn}
    assert len(heads) == 4
    assert {sum(x.kind == MATRIX for x in each.inputs) for each in drawn} >= {0, 1, 2}
    assert any(x.kind == PAIRS for s in TRAINED for x in backward(drawn[s]).inputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_bounds_are_tight(seed):
    """Where nothing is rounded to 16 bits, a typical one has 14 bits or more."""
    sample = random_sample(seed, SHAPE, dtype=torch.float32)
    for low, high in sample.bounds:
        assert low.isfinite().all()
        assert (high - low).median() <= 2**-14 * max(1, high.abs().mean())


def evaluated(sample):
    widened = {x: t.double() if t.is_floating_point() else t for x, t in sample.inputs.items()}
    wanted = [x.name for x in sample.outputs]
    found = epilogues.run_epilogue(
        sample.epilogue, sample.products, widened, sample.activation, wanted
    )
    dtypes = map(sample.dtype_of, sample.outputs)
    return [stored(x, dtype).to(dtype) for x, dtype in zip(found, dtypes, strict=True)]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_evaluator(seed):
    samples = [random_sample(seed, SHAPE, dtype=torch.float32)]
    samples += [backward_sample(seed, SHAPE)] if seed in TRAINED else []
    for sample in samples:
        sample.check(evaluated(sample))


def with_exact_gradients(like):
    """Autograd would round a gradient wherever a value is rounded."""
    ops = torch_ops(like)
    return ops | {"round": lambda x, dtype: x + (ops["round"](x, dtype) - x).detach()}


@pytest.mark.parametrize("seed", TRAINED)
def test_the_backward_epilogue_agrees_with_autograd(seed):
    sample = random_sample(seed, SHAPE)
    epilogue, products = sample.epilogue, [x.requires_grad_() for x in sample.products]
    floats = {
        x: t.double().requires_grad_() for x, t in sample.inputs.items() if t.is_floating_point()
    }
    leaves, inputs = (
        dict(zip(PRODUCT_NAMES, products, strict=False)) | floats,
        sample.inputs | floats,
    )
    results = [x for x in epilogue.outputs if not x.is_optional and x.dtype != "s8"]
    # The gradient of a maximum comes as that of what was reduced.
    unreduced = [
        x._replace(kind=MATRIX, reduction=None) if x.reduction == "max" else x for x in results
    ]
    with patch.object(epilogues, "torch_ops", with_exact_gradients):
        forward = Epilogue(epilogue.inputs, tuple(unreduced))
        values = epilogues.run_epilogue(forward, products, inputs, sample.activation)
    grads = [torch.randn_like(x) for x in values]
    loss = sum((x * grad).sum() for x, grad in zip(values, grads, strict=True))
    expected = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)

    for output, grad in zip(unreduced, grads, strict=True):
        inputs[GRAD + output.name] = grad[..., None] if output.kind == COLUMN else grad
    wanted = [GRAD + name for name in leaves]
    found = epilogues.run_epilogue(
        backward(epilogue), products, inputs | leaves, sample.activation, wanted
    )
    found = [x.reshape(leaf.shape) for x, leaf in zip(found, leaves.values(), strict=True)]
    torch.testing.assert_close(found, list(expected), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_text_reads_back(seed):
    epilogue = random_epilogue(seed)
    read = Epilogue.parse(epilogue.text)
    assert (read.inputs, read.outputs, read.id) == (epilogue.inputs, epilogue.outputs, epilogue.id)


WORD = "smuggled"
DAMAGES = (
    None,
    True,
    -1,
    1.0,
    1.5,
    99,
    1 << 70,
    "",
    WORD,
    f"0x1p0; {WORD}",
    "0x1p9999",
    [],
    [0],
    {},
)


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_damaged_text_is_refused_or_is_a_whole_epilogue(seed):
    text, random, refusals = random_epilogue(seed).text, Random(seed), []
    damaged = [text[:end] for end in range(0, len(text), 97)] + ["[" * 10**5, "[]", "1"]
    for _ in range(300):
        document = json.loads(text)
        parent, key = random.choice(list(places(document)))
        parent[key] = random.choice(DAMAGES)
        damaged.append(json.dumps(document))
    for each in damaged:
        try:
            epilogue = Epilogue.parse(each)
        except ValueError as error:
            refusals.append(str(error))
            continue
        assert WORD not in finish_source([epilogue], "float").partition("finish.cuh")[2]
        # What is accepted is what the text says, with the types that the ports declare.
        assert all(
            type(x.name) is str and type(x.is_optional) is bool
            for x in (*epilogue.inputs, *epilogue.outputs)
        )
        assert all(type(x.value) is int for x in epilogue.nodes if x.op == "product")
        assert Epilogue.parse(epilogue.text).outputs == epilogue.outputs
    assert len(refusals) > len(damaged) / 2
    assert [x for x in refusals if not x.startswith("not an epilogue: ")] == []


def test_neither_names_nor_the_text_of_constants_reach_the_source():
    port = Input(f"{WORD}_in", ROW)
    value = PRODUCT * port.node + math.nan
    source = finish_source([Epilogue((port,), (graph.Output(f"{WORD}_out", value),))])
    assert WORD not in source
    assert "NAN" in source
    for node in (Node("constant", (), f"0x1p0/*{WORD}*/"), Node("round", (PRODUCT,), WORD)):
        with pytest.raises(ValueError, match="not an epilogue"):
            Epilogue((), (graph.Output("out", node),))


@pytest.mark.parametrize("name", ["a", "b_up", "x y", "é", None])
def test_a_port_needs_a_name_of_its_own(name):
    with pytest.raises(ValueError, match="name"):
        Epilogue((), (graph.Output(name, PRODUCT),))
