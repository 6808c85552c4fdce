"""Imports this package before or after the parts of PyTorch that it registers with."""

import importlib.util
import sys

import torch

SLOW = ["torch.utils.flop_counter", "torch.distributed.tensor", "torch._functorch.partitioners"]

if sys.argv[1] == "ours":
    importlib.import_module("torch_cutlass")
    assert not {*SLOW, "torch._dynamo"} & set(sys.modules)
    assert importlib.util.find_spec(SLOW[0]).loader.get_source(SLOW[0])  # Looking imports nothing.
    assert SLOW[0] not in sys.modules
flop_counter, dtensor, partitioners = map(importlib.import_module, SLOW)
importlib.import_module("torch_cutlass")

linear = torch.ops.cutlass.linear
assert linear in flop_counter.flop_registry
assert linear.default in dtensor.DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
assert linear in partitioners.get_default_op_list().compute_intensive_ops
assert type(dtensor.__loader__) is type(dtensor.__spec__.loader) is type(torch.__loader__)
print("ok")
