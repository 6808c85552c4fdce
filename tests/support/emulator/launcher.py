"""Runs the real launcher and planner on CPU tensors, with the emulator for an H100's kernels."""

from ctypes import CFUNCTYPE, c_int, c_void_p, cast
from dataclasses import replace
from functools import cache, partial
from itertools import count

import pytest
import torch

from tests.support.emulator.steps import run_step
from torch_cutlass.catalog import abi
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.codegen.build import build_launcher
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime import devices, dispatch, packs
from torch_cutlass.runtime.launcher import Launcher
from torch_cutlass.runtime.operators import OPERATORS
from torch_cutlass.runtime.settings import forget_plans

GPU = GPUS["H100"]
SPECS = {spec.name: spec for spec in Manifest(archs=[GPU.arch])}
KINDS = (abi.GemmArgs, abi.FinishArgs, abi.CopyArgs, abi.ClearArgs, abi.ExpandArgs)
KINDS += (abi.RouteArgs, abi.TakeArgs, abi.CombineArgs, abi.GateArgs)
STRUCTS = {kind.KIND: kind for kind in KINDS}
Entry = CFUNCTYPE(c_int, c_void_p)
_libraries = []
_numbers = count()


class EmulatedLauncher(Launcher):
    """Logs what it launches. While `status` is set, entries return it and do nothing."""

    def __init__(self, path):
        super().__init__(path)
        self.callback = cache(lambda name: Entry(partial(self._enter, name)))
        self.reset()

    def reset(self):
        self.launched, self.status = [], None

    def entry(self, step):
        return cast(self.callback(step.entry), c_void_p)

    def twin(self, name):
        """A new op with the schema and the plans of `cutlass::name`, and an empty cache."""
        original = OPERATORS[name]
        space = f"emulated{next(_numbers)}"
        _libraries.append(library := torch.library.Library(space, "DEF"))
        library.define(str(original.schema).removeprefix("cutlass::"))
        op = getattr(getattr(torch.ops, space), name).default
        dispatch.install(replace(original, schema=op._schema), self, "CPU")
        return op

    def _enter(self, name, address):
        self.launched.append(name)
        if self.status is None:
            arguments = STRUCTS[abi.Header.from_address(address).kind].from_address(address)
            run_step(name, SPECS.get(name), arguments)
        return self.status or 0


@cache
def _built(folder):
    return EmulatedLauncher(build_launcher(folder))


@pytest.fixture(name="launcher")
def launcher_fixture(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUTLASS_TUNING", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(devices, "describe", lambda index: GPU)
    monkeypatch.setattr(packs, "kernels", lambda: list(SPECS.values()))
    built = _built(tmp_path_factory.getbasetemp() / "launcher")
    built.reset()
    yield built
    forget_plans()
