"""Builds samples of the Blackwell kernel for Hopper, with stand-ins for its instructions.

`python tests/blackwell/hopper_pack.py` leaves the pack where tests/gpu looks for it.
"""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from blackwell.samples import SAMPLES
from torch_cutlass.catalog.architectures import ARCHITECTURES
from torch_cutlass.codegen import build, emit
from torch_cutlass.codegen.jobs import max_jobs
from torch_cutlass.codegen.objects import Objects
from torch_cutlass.codegen.toolchain import dsl_runtime_archive
from torch_cutlass.runtime.libraries import library_folder


def pack_path():
    """Not in the library folder itself, all of whose packs are loaded."""
    return library_folder() / "tests" / "blackwell_on_hopper.so"


def stand_in():
    """In a process of its own, before it imports the DSL."""
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    from blackwell import hopper_instructions
    from torch_cutlass.dsl.operands import Operand
    from torch_cutlass.dsl.sm100 import block, instructions

    ARCHITECTURES[100] = ARCHITECTURES[90]
    for name, function in vars(instructions).copy().items():
        if getattr(function, "__module__", None) == instructions.__name__:
            setattr(instructions, name, getattr(hopper_instructions, name))
    run, box = block.Block.run, Operand.box.fget

    def run_if_not_cancelled(self):
        with hopper_instructions.running(self._spec, self._args):
            run(self)

    block.Block.run = run_if_not_cancelled
    # Hopper's TMA lacks the swizzle of transposed TF32.
    Operand.box = property(lambda self: replace(box(self), grain=16))


def export(folder, spec):
    from torch_cutlass.codegen import dsl_export

    os.chdir(folder)
    dsl_export.export(spec)
    return Path(folder, f"{spec.name}.o")


def build_pack(specs, path):
    registry = Objects()
    registry.add_cpp("registry", emit.registry_source(specs))
    pool = ProcessPoolExecutor(max_jobs(), get_context("spawn"), stand_in)
    with pool, tempfile.TemporaryDirectory() as folder:
        exported = list(pool.map(partial(export, folder), specs))
        # The linker's cache knows an object by its name.
        named = [file.rename(file.with_stem(build.digest(file.read_bytes()))) for file in exported]
        return build._link([*named, *registry.make()], [dsl_runtime_archive()], path)


if __name__ == "__main__":
    print(build_pack(SAMPLES, pack_path()))
