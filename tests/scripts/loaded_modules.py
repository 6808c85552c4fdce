"""Prints the modules that each step of a fresh process loads, as JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from threading import Barrier

import torch

THREADS = 4
seen = set(sys.modules)
steps = {}


def note(step):
    steps[step] = sorted(sys.modules.keys() - seen)
    seen.update(sys.modules)


def plan(op, **given):
    """As the launcher's first call has it planned."""
    operator = OPERATORS[op]
    arguments = {x.name: x.default_value for x in operator.schema.arguments} | given
    for name, x in arguments.items():
        arguments[name] = Operand.of(x) if isinstance(x, torch.Tensor) else x
    return dispatch._plan(operator, Call(arguments, {}, current_options()))


torch_cutlass = import_module("torch_cutlass")
note("import")
steps["ops"] = [name for name in torch._C._dispatch_get_all_op_names() if "cutlass::" in name]

from torch_cutlass.catalog.spec import KernelSpec  # noqa: E402
from torch_cutlass.planner.gpus import GPUS  # noqa: E402
from torch_cutlass.runtime import devices, dispatch, packs  # noqa: E402
from torch_cutlass.runtime.calls import Call, Operand  # noqa: E402
from torch_cutlass.runtime.operators import OPERATORS  # noqa: E402
from torch_cutlass.runtime.options import current_options  # noqa: E402

specs = list(map(KernelSpec.from_json, json.loads(Path(sys.argv[1]).read_text())))
devices.describe, packs.kernels = lambda index: GPUS["H100"], lambda: specs
x = torch.ones(64, 64, dtype=torch.bfloat16)
assert plan("gemm", a=x, b=x).kernel
assert plan("linear", x=x[:, 1:], weight=x[:, 1:], activation="gelu").copies
note("gemm")

barrier = Barrier(THREADS)


def first_uses(_):
    barrier.wait()
    return plan("syrk", a=x).kernel, torch_cutlass.convert, torch_cutlass.nn.Linear


with ThreadPoolExecutor(THREADS) as pool:
    [(kernel, *_)] = set(pool.map(first_uses, range(THREADS)))
assert kernel
note("others")
print(json.dumps(steps))
