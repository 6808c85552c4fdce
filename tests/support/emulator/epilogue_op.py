"""An emulated GPU on which every epilogue is built."""

import torch

from tests.support.emulator.gpu import EmulatedGpu
from torch_cutlass.ops.fused.epilogue_call import call_of
from torch_cutlass.ops.fused.epilogue_launches import as_stored, launch_of
from torch_cutlass.ops.fused.epilogue_op import EPILOGUE


class EmulatedEpilogues(EmulatedGpu):
    def __init__(self, monkeypatch, specs, gpu="H100"):
        super().__init__(monkeypatch, list(specs), gpu=gpu)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not EPILOGUE:
            return super().__torch_dispatch__(op, types, args, kwargs)
        a, b, tensors, *settings = args
        call = call_of(*settings)
        launch = launch_of(call)
        own = getattr(torch.ops.cutlass, launch.operator.name).default
        arguments = (*map(as_stored, (a, b, *tensors)), launch.number)
        results = super().__torch_dispatch__(own, types, arguments)
        return list(results) if isinstance(results, tuple) else [results]
