"""Which architecture's code a GPU runs, and how PyTorch's builds name GPUs.

A compute capability is written as an architecture is: 8.6 is 86.
"""

import re

from .architectures import ARCHITECTURES, BUILDABLE, dotted, why_not_buildable

# Jetson and DRIVE modules, for which CUDA does not promise that another GPU's binaries run.
TEGRA = (53, 62, 72, 87, 101, 110)
# The words of TORCH_CUDA_ARCH_LIST, as torch.utils.cpp_extension and PyTorch's CMake read them.
NAMED: dict[str, tuple[int, ...]] = {
    "kepler": (35,),
    "kepler+tesla": (37,),
    "maxwell": (50, 52),
    "maxwell+tegra": (53,),
    "pascal": (60, 61),
    "volta": (70,),
    "volta+tegra": (72,),
    "turing": (75,),
    "ampere": (80, 86),
    "ampere+tegra": (87,),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 103, 120, 121),
    "blackwell+tegra": (110,),
    "common": BUILDABLE,
    "all": BUILDABLE,
}
# CMake's 8.6(8.0) is code for 8.6 from the PTX of 8.0.
_NUMBERED = re.compile(r"([0-9]{1,2})\.([0-9])[af]?(?:\([0-9]{1,2}\.[0-9]\))?")


def is_compatible(arch: int, capability: int) -> bool:
    """Code also runs on the later minor versions of its target, unless that has a suffix."""
    if arch == capability:
        return True
    is_later_minor = arch // 10 == capability // 10 and arch < capability
    return is_later_minor and capability not in TEGRA and ARCHITECTURES[arch].target.isdigit()


def target_for(capability: int) -> int | None:
    """The latest architecture whose code runs on such a GPU."""
    return max((arch for arch in ARCHITECTURES if is_compatible(arch, capability)), default=None)


def why_no_build(capability: int) -> str | None:
    """Why no build has code for such a GPU."""
    if arch := target_for(capability):
        return why_not_buildable(arch)
    return f"sm_{capability} runs the code of none of {', '.join(map(dotted, BUILDABLE))}"


def capabilities_of(word: str) -> tuple[int, ...]:
    """What one word of TORCH_CUDA_ARCH_LIST names. Empty if it is no such word."""
    word = word.lower().removesuffix("+ptx")
    found = _NUMBERED.fullmatch(word)
    return (int(found[1] + found[2]),) if found else NAMED.get(word, ())
