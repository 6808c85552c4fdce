"""A model in FP8 by each route, and its peer: the same recipe layer by layer, in PyTorch's ops."""

from collections import Counter
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from tests.support.compiling import REPLACE_ALL, interpreted
from tests.support.experts_cases import in_float8
from tests.support.float8_by_layer import recipe_linear
from torch_cutlass import conversion_report, convert

RECIPES = {"fp8": "row", "fp8_block": "block"}
# Of our error over the peer's.
ALLOWED = 1.3
LEAST_DRAWS, MOST_DRAWS = 2, 32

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
    matrices = [
        y.mT if module.is_transposed else y for y in (module.gate_up_proj, module.down_proj)
    ]
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else ()
    return in_float8(ids, recipe, module._apply_gate)(x, weights, *matrices, *biases)


def peer_of(model, ours, precision):
    """A copy of `model` that quantizes in the layers in which `ours` does."""
    peer = deepcopy(model)
    for layer in map(peer.get_submodule, conversion_report(ours).names("fp8")):
        forward = _experts if hasattr(layer, "gate_up_proj") else _linear
        layer.forward = partial(forward, layer, RECIPES[precision])
    return peer


def assert_errs_as_the_peer(draws):
    """Each draw has our values, the peer's and the exact ones, by name. Errors are 2-norms.

    A few channels make most of the error of a norm's weight, so in one draw the ratio is largely
    luck. It takes further draws, as long as there are any, while a ratio is too large.
    """
    ours, peers, truths = Counter(), Counter(), Counter()
    for count, (actual, theirs, exact) in enumerate(draws, 1):
        for name, truth in exact.items():
            ours[name] += (actual[name] - truth).square().sum().item()
            peers[name] += (theirs[name] - truth).square().sum().item()
            truths[name] += truth.square().sum().item()
        ratios = {name: (ours[name] / peers[name]) ** 0.5 for name in exact}
        too_large = {name: ratio for name, ratio in ratios.items() if not ratio <= ALLOWED}
        if count >= LEAST_DRAWS and not too_large:
            break
    print(f"the largest ratio of {count} draws:", *max((y, name) for name, y in ratios.items()))
    assert too_large == {}
    # Or zeros would pass.
    assert [name for name in truths if not ALLOWED**2 * peers[name] < truths[name]] == []
    return ratios
