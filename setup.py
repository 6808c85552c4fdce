"""Compiles the launcher and the kernel packs ahead of time. pyproject.toml has the rest."""

import sys
from importlib import import_module, util
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import setuptools

# Without build isolation, pip checks no requirement. The builder names the others.
if int(setuptools.__version__.partition(".")[0]) < 77 or not util.find_spec("filelock"):
    sys.exit("error: the build lacks a requirement; run `pip install 'setuptools>=77' filelock`")

from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
PACKAGE = "torch_cutlass"
DEPENDENCIES = ["cuda-bindings", "filelock", "torch>=2.11"]

# The builder is imported without the package's `__init__`, which needs the run-time stack.
sys.modules[PACKAGE] = ModuleType(PACKAGE)
sys.modules[PACKAGE].__path__ = [str(ROOT / PACKAGE)]
builder = import_module(f"{PACKAGE}.codegen.build")
packages = import_module(f"{PACKAGE}.host.packages")


class BuildPacks(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        package = Path(ROOT if in_place else self.build_lib, PACKAGE)
        if not in_place:
            # An installed copy needs the C++ to build further packs.
            self.copy_tree(str(ROOT / "csrc"), str(package / "csrc"))
        builder.build_default(package / "_lib")


class BinaryDistribution(setuptools.Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The libraries use PyTorch's stable ABI, and nothing of Python's."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def main(build_folder: str) -> None:
    is_shared = builder.shares_dsl_runtime()
    setuptools.setup(
        distclass=BinaryDistribution,
        cmdclass={"build_ext": BuildPacks, "bdist_wheel": AnyPythonWheel},
        install_requires=DEPENDENCIES + ([packages.DSL_LIBRARIES] if is_shared else []),
        options={
            "build": {"build_base": build_folder},
            # A build tag shows in the wheel's name, and must start with a digit.
            "bdist_wheel": {"build_number": "1shared"} if is_shared else {},
        },
    )


# A new folder, so that no module or pack of an earlier build slips into this wheel.
with TemporaryDirectory() as folder:
    try:
        main(folder)
    except builder.BuildError as error:
        sys.exit(f"error: {error}")
