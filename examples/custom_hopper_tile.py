"""Builds a Hopper tile that does not ship, and adds it to this process's dispatch."""

import sys

import torch

import torch_cutlass
from torch_cutlass.custom import Manifest, build_pack


def main(path: str = "wide_tile.pack.so") -> None:
    wanted = Manifest(level="103", ops=["gemm"], include=["dsl*_bf16_rc_128x208x64_2x1x1_coop*"])
    [spec] = torch_cutlass.load_pack(build_pack(wanted, path))
    print(f"{path} has {spec.name}")
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        x, weight = torch.randn(2, 3328, 4096, dtype=torch.bfloat16, device="cuda")
        print(torch_cutlass.explain("linear", x, weight))


if __name__ == "__main__":
    main(*sys.argv[1:])
