"""The GPU architectures that kernels can be compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    # nvcc's name, without the "sm_".
    target: str
    smem_bytes: int
    has_run: bool = False


ARCHITECTURES: dict[int, Architecture] = {
    80: Architecture("80", 163 * 1024),
    86: Architecture("86", 99 * 1024),
    89: Architecture("89", 99 * 1024),
    90: Architecture("90a", 227 * 1024, has_run=True),
    100: Architecture("100a", 227 * 1024),
    120: Architecture("120", 99 * 1024),
}


def dotted(arch: int) -> str:
    """The architecture as TORCH_CUDA_ARCH_LIST spells it: 90 is "9.0a"."""
    suffix = ARCHITECTURES[arch].target.lstrip("0123456789") if arch in ARCHITECTURES else ""
    return f"{arch // 10}.{arch % 10}{suffix}"
