"""Compiles the DSL kernels given as JSON arguments to objects in the current folder.

This runs in a process of its own, since the DSL reads its target from the environment on import.
"""

import json
import platform
import sys
import warnings

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.runtime import make_ptr

from ..catalog.architectures import ARCHITECTURES
from ..catalog.spec import KernelSpec
from ..dsl.entry import entry_of

# Left alone, the DSL compiles host code for the very CPU that it runs on.
PORTABLE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}


def export(spec: KernelSpec) -> None:
    machine = platform.machine()
    host = f"llvm -mtriple={machine}-unknown-linux-gnu -mcpu={PORTABLE_CPUS[machine]}"
    compiled = cute.compile(
        entry_of(spec),
        make_ptr(cutlass.Int64, 0, cutlass.AddressSpace.generic),
        CUstream(0),
        options=f"--gpu-arch sm_{ARCHITECTURES[spec.arch].target} --host-target '{host}'",
    )
    compiled.export_to_c(".", spec.name, spec.name)


if __name__ == "__main__":
    warnings.filterwarnings("error", category=DeprecationWarning, module="torch_cutlass")
    for argument in sys.argv[1:]:
        export(KernelSpec.from_json(json.loads(argument)))
