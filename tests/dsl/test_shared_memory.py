"""Each kernel's struct of shared memory, laid out on Python's ints."""

from importlib import import_module

import pytest

from tests.support.blackwell.samples import UNSHIPPED
from torch_cutlass.catalog.geometry import geometry, narrowed, token_step
from torch_cutlass.catalog.manifest import ALL_OPS, Manifest

ptx = pytest.importorskip("torch_cutlass.dsl.ptx")


def storage_of(spec):
    if spec.is_blackwell:
        return import_module("torch_cutlass.dsl.sm100.storage").Storage(spec)
    if spec.schedule == "decode":
        return import_module("torch_cutlass.dsl.shared_memory").SharedStorage(geometry(spec))
    return import_module("torch_cutlass.dsl.sm90.block").Storage(geometry(spec))


def test_the_fields_fill_what_a_launch_asks_for(monkeypatch):
    monkeypatch.setattr(ptx, "shared_memory", lambda: 0)
    for spec in [*Manifest([90, 100], ALL_OPS, include=["dsl_*"]), *UNSHIPPED]:
        shape, storage = geometry(spec), storage_of(spec)
        assert storage.staging[0] == shape.stages * shape.stage_bytes + shape.slack_bytes
        assert storage.pipeline.full[0].address == storage.staging[shape.math_warps]
        assert storage.pipeline.empty[shape.stages - 1].address < storage.scales[0]
        assert storage.scale_table + shape.table_bytes == shape.smem_bytes


def test_a_swapped_kernels_producer_and_consumers_agree_on_the_stages():
    """The host works them out for the producer, and each consumer is compiled for its own."""
    stages_for = import_module("torch_cutlass.dsl.sm90.swapped").stages_for
    for spec in Manifest(include=["dsl_*_swapped*"]):
        for tokens in range(token_step(spec), spec.tile[0] + 1, token_step(spec)):
            shape = geometry(narrowed(spec, tokens))
            assert stages_for(spec, tokens) == (shape.stages, shape.stage_bytes), spec.name
