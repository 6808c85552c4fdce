"""Sends CPU tensors through the real launcher and planner, to the emulator's kernels."""

import ctypes
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from tests.support.reference import as_tuple
from torch_cutlass.catalog import abi
from torch_cutlass.catalog.manifest import ALL_OPS, LAUNCHER_FILE, Manifest
from torch_cutlass.ops.fused.epilogue_call import call_of
from torch_cutlass.ops.fused.epilogue_launches import launch_of
from torch_cutlass.planner.gemm.encoding import Writer
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import Plan, Relocation, Step
from torch_cutlass.runtime import devices, dispatch, packs
from torch_cutlass.runtime.launcher import Launcher
from torch_cutlass.runtime.libraries import library_folder
from torch_cutlass.runtime.operators import OPERATORS

from .layouts import POISON, extent

GPU = GPUS["H200"]
SPECS = {spec.name: spec for spec in Manifest([GPU.arch], ALL_OPS)}
# The first are made of other ops, and the emulator has no kernel for the others.
LEFT_ALONE = ("conv2d", "conv3d", "conv_transpose2d", "quantized_conv2d", "quantize")
LEFT_ALONE += ("_quantize", "_quantize_both", "_softmax_statistics", "_softmax_gradient_")
LEFT_ALONE += ("_quantize_tokens", "_quantize_weights", "_quantize_hidden")
LEFT_ALONE += ("_quantize_pre_gradient", "_scale_rows_", "_stack_adapters", "_unstack_gradients")
LEFT_ALONE += ("_quantize_experts", "_quantize_choices", "_quantize_gate", "_quantize_gate_grad")
LEFT_ALONE += ("_order_rows", "_start_terms", "_raise_shifts", "_row_losses_", "_split_thin")
LEFT_ALONE += ("_normalize", "_normalize_grad", "_prepare_heads", "_prepare_heads_grad")
LEFT_ALONE += ("_normalize_quantized", "_quantize_normed")
SURVEY, MOST_TENSORS = "survey", 32
_LIBRARY = torch.library.Library("cutlass", "IMPL")
Entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


class Survey(ctypes.Structure):
    """A step before each plan's own, which tells where the call's tensors are."""

    KIND = 0
    _fields_ = (
        ("header", abi.Header),
        # The plan's buffers come first, and then the operands.
        ("buffers", ctypes.c_int64),
        ("starts", ctypes.c_uint64 * MOST_TENSORS),
        ("sizes", ctypes.c_int64 * MOST_TENSORS),
    )


class BoundedLauncher(Launcher):
    """Its buffers start as NaN, and a kernel may touch nothing but the call's tensors."""

    def __init__(self, path: Path, run_step) -> None:
        super().__init__(path)
        self._run_step, self._structs, self._entries = run_step, {}, {}
        self._bounds, self._failure = [], None
        # The emulator differentiates, which a thread inside the dispatcher cannot.
        self._thread = ThreadPoolExecutor(1)

    def take_failure(self) -> BaseException | None:
        failure, self._failure = self._failure, None
        return failure

    def surveyed(self, plan_call, operator, call) -> Plan:
        plan = plan_call(operator, call)
        self._structs |= {step.entry: type(step.arguments) for step in plan.steps}
        return replace(plan, steps=(_survey(plan, call.operands), *plan.steps))

    def entry(self, step: Step) -> ctypes.c_void_p:
        if (name := step.entry) not in self._entries:
            self._entries[name] = Entry(lambda address: self._enter(name, address))
        return ctypes.cast(self._entries[name], ctypes.c_void_p)

    def _enter(self, name: str, address: int) -> int:
        if name == SURVEY:
            survey = Survey.from_address(address)
            places = list(zip(survey.starts, survey.sizes, strict=True))
            for start, size in places[: survey.buffers]:
                ctypes.memset(start, POISON, size)
            self._bounds = [(start, start + size) for start, size in places]
            return 0
        step = name, SPECS.get(name), self._structs[name].from_address(address), self._bounds
        self._failure = self._thread.submit(self._run_step, *step).exception()
        return int(self._failure is not None)


def _survey(plan: Plan, operands) -> Step:
    buffers = (*plan.results, *plan.workspace)
    sizes = {each.name: extent(each.shape, each.strides) * each.dtype.bytes for each in buffers}
    sizes |= {name: extent(x.shape, x.strides) * x.dtype.itemsize for name, x in operands.items()}
    writer = Writer(Survey, buffers=len(buffers))
    writer.fill(writer.arguments, "sizes", [*sizes.values()])
    starts = (Relocation(Survey.starts.offset + 8 * i, name) for i, name in enumerate(sizes))
    return replace(writer.step(SURVEY), relocations=tuple(starts))


def emulate() -> BoundedLauncher:
    emulator, blas3, *_ = map(
        import_module, (f"tests.support.emulator.{x}" for x in ("steps", "blas3", "conv", "sparse"))
    )
    emulator.OTHER_STEPS.update(blas3.STEPS)
    devices.describe, packs.kernels = lambda index: GPU, lambda: list(SPECS.values())
    launcher = BoundedLauncher(library_folder() / LAUNCHER_FILE, emulator.run_step)
    dispatch._plan = partial(launcher.surveyed, dispatch._plan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, operator in OPERATORS.items():
            if name not in LEFT_ALONE:
                dispatch.install(operator, launcher, "CPU")
        _emulate_epilogues(launcher)
    return launcher


def _emulate_epilogues(launcher: BoundedLauncher) -> None:
    """`_epilogue` calls ops that are declared when they are first needed."""

    def on_cpu(a, b, tensors, *settings):
        launch = launch_of(call_of(*settings))
        if launch.operator.name not in installed:
            installed.add(launch.operator.name)
            dispatch.install(launch.operator, launcher, "CPU")
        return list(
            as_tuple(
                getattr(torch.ops.cutlass, launch.operator.name)(a, b, *tensors, launch.number)
            )
        )

    installed = set()
    _LIBRARY.impl("_epilogue", on_cpu, "CPU", allow_override=True)
