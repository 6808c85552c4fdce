"""The GPU architectures that kernels can be compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    # nvcc's name, without the "sm_".
    target: str
    smem_bytes: int
    has_run: bool = False
    # CUDA 13 has dropped it: its kernels are enumerated and emitted, but not built.
    needs_cuda_12: bool = False


ARCHITECTURES: dict[int, Architecture] = {
    61: Architecture("61", 48 * 1024, needs_cuda_12=True),
    70: Architecture("70", 96 * 1024, needs_cuda_12=True),
    75: Architecture("75", 64 * 1024),
    80: Architecture("80", 163 * 1024),
    86: Architecture("86", 99 * 1024),
    89: Architecture("89", 99 * 1024),
    90: Architecture("90a", 227 * 1024, has_run=True),
    100: Architecture("100a", 227 * 1024),
    120: Architecture("120", 99 * 1024),
}
BUILDABLE = tuple(arch for arch, facts in ARCHITECTURES.items() if not facts.needs_cuda_12)


def why_not_buildable(arch: int) -> str | None:
    if arch in BUILDABLE:
        return None
    return (
        f"sm_{arch} needs CUDA 12, and torch_cutlass builds with CUDA 13; "
        f"`torch-cutlass generate --arch {arch}` writes its kernels for an nvcc 12 of your own"
    )


def dotted(arch: int) -> str:
    """The architecture as TORCH_CUDA_ARCH_LIST spells it: 90 is "9.0a"."""
    suffix = ARCHITECTURES[arch].target.lstrip("0123456789") if arch in ARCHITECTURES else ""
    return f"{arch // 10}.{arch % 10}{suffix}"
