"""Compiles the launcher and the kernel packs ahead of time. pyproject.toml has the rest."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
PACKAGE = "torch_cutlass"


def import_builder() -> ModuleType:
    """Import the builder without the package's `__init__`, which needs the run-time stack."""
    package = ModuleType(PACKAGE)
    package.__path__ = [str(ROOT / PACKAGE)]
    sys.modules[PACKAGE] = package
    return import_module(f"{PACKAGE}.codegen.build")


class BuildPacks(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        package = Path(ROOT if in_place else self.build_lib, PACKAGE)
        if not in_place:
            # An installed copy needs the C++ to build further packs.
            self.copy_tree(str(ROOT / "csrc"), str(package / "csrc"))
            # Packs of an earlier build with other settings must not slip into this wheel.
            for stale in (package / "_lib").glob("*"):
                stale.unlink()
        builder = import_builder()
        try:
            builder.build_default(package / "_lib")
        except builder.BuildError as error:
            raise CompileError(str(error)) from None


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The libraries use PyTorch's stable ABI, and nothing of Python's."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=BinaryDistribution,
    cmdclass={"build_ext": BuildPacks, "bdist_wheel": AnyPythonWheel},
)
