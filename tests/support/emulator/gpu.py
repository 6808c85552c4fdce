"""Makes CPU tensors stand in for a GPU's: calls are planned for it and run by the emulator."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.emulator.steps import run_plan
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime import devices, dispatch, packs, verify_results
from torch_cutlass.runtime.calls import Call, Operand
from torch_cutlass.runtime.operators import OPERATORS
from torch_cutlass.runtime.options import current_options
from torch_cutlass.testing.worker import Worker

CPU = torch.device("cpu")
# These kernels' own code is run on the host by their tests.
NOT_EMULATED = "_quantize", "_normalize", "_prepare_heads", "_stack", "_unstack", "_split_thin"


def verify_here(batches, setup, time_limit, jobs):
    """A child process would not see the emulator."""
    worker = Worker(setup, tell=lambda step: None)
    return (worker.check(kernel) for batch in batches for kernel in batch)


class EmulatedGpu(TorchDispatchMode):
    def __init__(self, monkeypatch, specs, *commands, gpu="H100"):
        """`commands` are modules that ask for the GPU and for the kernels that are built."""
        super().__init__()
        self.plans = []
        # A test may swap this for a kernel with a fault.
        self.run = run_plan
        # And this, as if it had rebuilt the packs.
        self.build = "pack-launcher"
        stand_ins = {
            "current_gpu": lambda command: CPU,
            "describe": lambda index: GPUS[gpu],
            "identify": lambda index: GPUS[gpu],
            "build_of": lambda kernel: self.build,
            "verify_in_children": verify_here,
            "kernels": lambda: list(specs),
            # Those in the user's cache may be rebuilt meanwhile, by another test too.
            "added_packs": list,
        }
        for module in (verify_results, devices, packs, *commands):
            for name in stand_ins.keys() & vars(module).keys():
                monkeypatch.setattr(module, name, stand_ins[name])

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if op.namespace != "cutlass" or name not in OPERATORS:
            return op(*args, **kwargs)
        values = {argument.name: argument.default_value for argument in op._schema.arguments}
        values |= dict(zip(values, args, strict=False)) | kwargs
        tensors = {name: x for name, x in values.items() if isinstance(x, torch.Tensor)}
        operands = {name: Operand.of(tensor) for name, tensor in tensors.items()}
        call = Call(values | operands, {}, current_options())
        # References are in FP64, and keep to the CPU.
        if next(iter(tensors.values())).dtype == torch.float64 and not call.options.kernel:
            return op(*args, **kwargs)
        self.plans.append(dispatch._plan(OPERATORS[name], call))
        if name.startswith(NOT_EMULATED):
            return op(*args, **kwargs)
        # The emulator differentiates, which a thread inside the dispatcher cannot.
        with ThreadPoolExecutor(1) as thread:
            results = thread.submit(self.run, self.plans[-1], tensors, values).result()
        return results[0] if len(results) == 1 else tuple(results) or None
