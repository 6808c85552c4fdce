"""What a script needs to describe, choose and build kernels of its own. docs/custom.md has more."""

from .catalog.manifest import Manifest
from .catalog.rules import why_illegal
from .catalog.spec import KernelSpec
from .codegen.build import build_pack
from .codegen.toolchain import BuildError

__all__ = ["BuildError", "KernelSpec", "Manifest", "build_pack", "why_illegal"]
