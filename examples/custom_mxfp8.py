"""Builds one MXFP8 kernel of CUTLASS's for Blackwell, from its spec. That needs no GPU."""

import sys

from torch_cutlass.custom import KernelSpec, build_pack

SPEC = KernelSpec(
    op="scaled_gemm",
    family="cutlass",
    arch=100,
    dtype_a="e4m3",
    dtype_b="e4m3",
    dtype_out="bf16",
    layout="rc",
    tile=(128, 128, 128),
    schedule="1sm",
    scale_block=(1, 1, 32),
    scale_type="e8m0",
    no_source=True,
)


def main(path: str = "mxfp8.pack.so") -> None:
    print(f"{build_pack([SPEC], path)} has {SPEC.name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
