"""A model in FP8 by each route, and its peer: the same recipe layer by layer, in PyTorch's ops."""

from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from tests.support.compiling import REPLACE_ALL, interpreted
from tests.support.float8_by_layer import recipe_linear
from torch_cutlass import conversion_report, convert

RECIPES = {"fp8": "row", "fp8_block": "block"}
# Of our error over the peer's.
ALLOWED = 1.3

each_precision = pytest.mark.parametrize("precision", RECIPES)
each_route = pytest.mark.parametrize("route", ["convert", "backend"])


@contextmanager
def in_fp8(model, precision, route, part=""):
    """Yields a converted copy. The backend compiles the submodule that `part` names."""
    ours = convert(deepcopy(model), precision, replace_all=True)
    assert conversion_report(ours).names("fp8")
    if route == "backend":
        torch.compiler.reset()
        ours.get_submodule(part).compile(backend="cutlass", options=REPLACE_ALL, fullgraph=True)
    with interpreted() as graphs:
        yield ours
    assert len(graphs) == (2 if route == "backend" else 0)


def _linear(layer, recipe, x):
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return recipe_linear(x, weight, layer.bias, recipe)


def _experts(module, recipe, x, ids, weights):
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        rows, places = torch.where(ids == expert)
        gate, up = recipe_linear(x[rows], module.gate_up_proj[expert], None, recipe).chunk(2, -1)
        out = recipe_linear(module.act_fn(gate) * up, module.down_proj[expert], None, recipe)
        total = total.index_add(0, rows, out.float() * weights[rows, places, None])
    return total.to(x.dtype)


def peer_of(model, ours, precision):
    """A copy of `model` that quantizes in the layers in which `ours` does."""
    peer = deepcopy(model)
    for layer in map(peer.get_submodule, conversion_report(ours).names("fp8")):
        forward = _experts if hasattr(layer, "gate_up_proj") else _linear
        layer.forward = partial(forward, layer, RECIPES[precision])
    return peer


def _size(errors):
    """Of several draws. The 2-norm, but for a vector the 1-norm.

    In a real block one channel makes most of the 2-norm of the error of a norm's weight. Between
    two right programs that ratio goes from 0.7 to 1.6, even over six draws.
    """
    return torch.linalg.vector_norm(torch.stack(errors), 1 if errors[0].dim() == 1 else 2).item()


def assert_errs_as_the_peer(draws):
    """Each draw has our values, the peer's and the exact ones, by name."""
    actual, theirs, exact = zip(*draws, strict=True)
    ratios = {}
    for name in exact[0]:
        truths = [each[name] for each in exact]
        ours, peers = (
            _size([each[name] - truth for each, truth in zip(side, truths, strict=True)])
            for side in (actual, theirs)
        )
        assert ALLOWED * peers < _size(truths), f"zeros would pass for {name}"
        ratios[name] = ours / peers
    print("the largest ratio:", *max((ratio, name) for name, ratio in ratios.items()))
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= ALLOWED} == {}
