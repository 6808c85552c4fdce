"""What a program pays for, if it only multiplies: the rest of the package is imported late."""

import json
import sys
from fnmatch import filter as matching

import pytest
import torch

import torch_cutlass
from tests.support.cases import run_python
from torch_cutlass.catalog.manifest import Manifest

LATE = [
    *(
        "nn*",
        "cli*",
        "testing*",
        "codegen*",
        "dsl*",
        "custom",
        "frontend*",
        "runtime.epilogue_packs",
        "compiler.backend",
        "catalog.conv.*",
        "catalog.sparse.kernels",
        "catalog.blas3",
    ),
    *("weights*", "checkpoints*", "conversion*", "integrations*"),
    *("planner.blas3*", "planner.sparse*", "planner.conv.problem", "planner.launcher.quantizing"),
    *("planner.launcher.rows", "runtime.policy", "runtime.verification", "runtime.verify_results"),
    *("catalog.rules*", "catalog.shipped*", "catalog.levels", "catalog.spaces*"),
]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    specs = tmp_path_factory.mktemp("imports") / "specs.json"
    specs.write_text(json.dumps([spec.to_json() for spec in Manifest(ops=["gemm"])]))
    return json.loads(run_python("loaded_modules.py", specs))


@pytest.mark.parametrize("pattern", LATE)
def test_import_leaves_out(loaded, pattern):
    assert matching(loaded["import"], f"torch_cutlass.{pattern}") == []


def test_import_loads_no_other_library(loaded):
    packages = {name.partition(".")[0] for name in loaded["import"]}
    assert packages - sys.stdlib_module_names == {"torch_cutlass"}


def test_the_first_gemm_loads_nothing_more(loaded):
    assert loaded["gemm"] == []


def test_threads_may_race_to_load_the_rest(loaded):
    assert {"torch_cutlass.nn", "torch_cutlass.planner.blas3"} <= set(loaded["others"])


def test_import_defines_every_op(loaded):
    public = {name: getattr(torch_cutlass, name) for name in torch_cutlass.__all__}
    functions = {name for name, x in public.items() if ".ops." in getattr(x, "__module__", "")}
    functions -= {"unpack_weight", "reuse_fp8_weights"}
    assert {f"cutlass::{name}" for name in functions} <= set(loaded["ops"])
    assert {"cutlass::_mlp", "cutlass::_gated_mlp", "cutlass::_experts"} <= set(loaded["ops"])


def test_late_names_are_listed_and_others_refused():
    assert set(torch_cutlass.__all__) <= set(dir(torch_cutlass))
    assert torch_cutlass.convert is torch_cutlass.conversion.convert.convert
    with pytest.raises(AttributeError, match="'torch_cutlass' has no attribute 'Linear'"):
        torch_cutlass.Linear  # noqa: B018


def test_nn_may_be_first_used_while_dynamo_traces(monkeypatch):
    monkeypatch.delitem(vars(torch_cutlass), "nn", raising=False)

    @torch.compile(backend="eager", fullgraph=True)
    def doubled(layer, x):
        return x if isinstance(layer, torch_cutlass.nn.Linear) else 2 * x

    assert doubled(torch.nn.Identity(), torch.ones(1)).item() == 2
