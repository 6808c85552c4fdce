"""Builds samples of the Blackwell kernel for Hopper, with stand-ins for its instructions.

`python -m tests.support.blackwell.hopper_pack` leaves the pack where tests/gpu looks for it.
"""

import os
from dataclasses import replace

from tests.support.blackwell.samples import SAMPLES
from tests.support.patched_packs import build_patched_pack
from torch_cutlass.catalog.architectures import ARCHITECTURES
from torch_cutlass.runtime.libraries import library_folder


def pack_path():
    """Not in the library folder itself, all of whose packs are loaded."""
    return library_folder() / "tests" / "blackwell_on_hopper.so"


def stand_in():
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    from tests.support.blackwell import hopper_instructions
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


if __name__ == "__main__":
    print(build_patched_pack(SAMPLES, pack_path(), stand_in))
