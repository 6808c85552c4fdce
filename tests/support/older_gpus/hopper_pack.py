"""Builds the kernels of older GPUs for Hopper: each architecture's own PTX, assembled for sm_90.

`python -m tests.support.older_gpus.hopper_pack [GPU...]` leaves the packs where tests/gpu
looks for them.
"""

import sys
from dataclasses import replace

from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.codegen.build import build_pack
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime.libraries import library_folder

OLDER_GPUS = {name: GPUS[name] for name in ("A100", "L40S", "T4")}
# nvcc 13 compiles its kernels as Turing's PTX, which still has the 8x8x4 instruction.
V100 = replace(GPUS["T4"], name="V100", arch=70)
EVERY_GPU = {**OLDER_GPUS, V100.name: V100}


def kernels_of(name):
    """Those of a default build and the complex pack, and some that only a level adds."""
    arch = EVERY_GPU[name].arch
    if name == V100.name:
        return list(Manifest([arch], ["gemm"], include=["*tensorop*"]))
    triple = ["*_f32_??_128x128x16_*_s3_w32x64x16_*_3xtf32"]
    extra = Manifest([arch], ["gemm"], "0", triple) if name == "A100" else ()
    return [*Manifest([arch], ["gemm", "complex_gemm"]), *extra]


def pack_path(name):
    """Not in the library folder itself, all of whose packs are loaded."""
    return library_folder() / "tests" / f"{name.lower()}_on_hopper.so"


if __name__ == "__main__":
    for gpu in sys.argv[1:] or EVERY_GPU:
        print(build_pack(kernels_of(gpu), pack_path(gpu), stand_in=90))
