"""Links objects into the launcher and into packs."""

import filecmp
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..catalog.architectures import BUILDABLE
from ..catalog.epilogues.graph import Epilogue
from ..catalog.manifest import DEFAULT_PACKS, LAUNCHER_FILE, PACKS, Manifest, pack_file
from ..catalog.operations import shipped_finishes
from ..catalog.spec import KernelSpec
from . import emit
from .cache import cached_path, digest, install, workshop
from .emit_epilogue import finish_source
from .jobs import GIB
from .objects import Objects
from .toolchain import (
    CSRC,
    BuildError,
    cuda_runtime_archive,
    dsl_runtime_archive,
    dsl_runtime_library,
    host_compiler,
    naming_all_missing_tools,
    run,
    shares_dsl_runtime,
    target_archs,
    torch_path,
)

STABLE_ABI_FLAGS = ("-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020b000000000000")
# Each library keeps its CUDA runtime to itself, apart from PyTorch's.
EXPORTS = "{ global: tc_*; local: *; };"
# Lets a release with another ABI refuse a pack on loading it, and not at some later launch.
ABI_STAMP = '#include "abi.h"\nTC_EXPORT int tc_abi_version() { return TC_ABI_VERSION; }\n'


@naming_all_missing_tools()
def build_pack(
    specs: Iterable[KernelSpec],
    path: str | os.PathLike[str],
    stand_in: int | None = None,
    finishes: Sequence[Epilogue] = (),
    finish_archs: Sequence[int] = (),
) -> Path:
    """Compile `specs` into one shared library that carries its own manifest.

    With `stand_in`, SM80-style kernels are assembled for that later architecture instead.
    `finishes` are epilogues that the pack also runs on their own, on GPUs of `finish_archs`.
    """
    kernels, path = list(dict.fromkeys(specs)), Path(path)
    if not (kernels or finishes):
        raise BuildError("no kernel is selected; `torch-cutlass list` shows what there is")
    objects = Objects(stand_in=stand_in)
    objects.add_kernels(kernels)
    if finishes:
        objects.add_cuda(f"finish of {path.name}", finish_source(finishes, "float"), finish_archs)
    objects.add_cpp(f"registry of {path.name}", emit.registry_source(kernels, finishes))
    objects.add_cpp(f"ABI version of {path.name}", ABI_STAMP)
    dsl_runtime = dsl_runtime_library if shares_dsl_runtime() else dsl_runtime_archive
    libraries = [dsl_runtime()] if any(spec.family == "dsl" for spec in kernels) else []
    # Fail now if it is missing, and not at the link after a long compile.
    cuda_runtime_archive()
    return _link(objects.make(), libraries, path)


@naming_all_missing_tools()
def build_launcher(folder: Path) -> Path:
    # libtorch brings in libtorch_cuda, which has the current stream, where there is one.
    libraries = ("-ltorch_cpu", "-Wl,--no-as-needed", "-ltorch", "-Wl,--as-needed")
    return _link(launcher_objects().make(), [], folder / LAUNCHER_FILE, libraries)


def launcher_objects() -> Objects:
    objects = Objects()
    for source in sorted((CSRC / "launcher").glob("*.cpp")):
        objects.add_cpp(source.name, source.read_text(), STABLE_ABI_FLAGS, torch_path("include"))
    objects.add_cpp("stamp of the launcher", emit.launcher_stamp_source())
    # The launcher serves packs for any target, and its few kernels are tiny.
    for source in sorted((CSRC / "launcher").glob("*.cu")):
        objects.add_cuda(source.name, source.read_text(), BUILDABLE)
    objects.add_cuda("finish", finish_source(shipped_finishes()), BUILDABLE, 2 * GIB)
    return objects


def selected_packs() -> Sequence[str]:
    names = [name.lower() for name in _listed("TORCH_CUTLASS_PACKS")] or list(DEFAULT_PACKS)
    if names in (["all"], ["none"]):
        return list(PACKS) if names == ["all"] else []
    if unknown := [name for name in names if name not in PACKS]:
        raise BuildError(f"TORCH_CUTLASS_PACKS takes {list(PACKS)}, all or none, not {unknown}")
    return names


def build_default(folder: Path) -> list[Path]:
    """What an install compiles: the launcher and the packs of TORCH_CUTLASS_PACKS."""
    names = selected_packs()
    if not names:
        return []
    archs, globs = target_archs(), _listed("TORCH_CUTLASS_INCLUDE")
    wanted = {name: list(Manifest(archs, PACKS[name], include=globs)) for name in names}
    if globs and not any(wanted.values()):
        raise BuildError(
            f"TORCH_CUTLASS_INCLUDE is {globs}, which matches no kernel of the packs "
            f"{list(names)}; a glob must match a whole name, as '*bf16*' does"
        )
    # First, as it is quick and needs every tool but the DSL.
    launcher = build_launcher(folder)
    # Not every pack has kernels for every architecture.
    packs = [build_pack(specs, folder / pack_file(name)) for name, specs in wanted.items() if specs]
    return [launcher, *packs]


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").replace(";", " ").split()


def _link(
    objects: Sequence[Path], archives: Sequence[Path], target: Path, torch_flags: Sequence[str] = ()
) -> Path:
    archives = [*archives, cuda_runtime_archive()]
    # `verify` knows a build by its ID.
    flags = ["-shared", "-s", "-Wl,--build-id", *torch_flags, "-ldl", "-lrt", "-pthread"]
    contents = digest(*(archive.read_bytes() for archive in archives))
    product = cached_path(".so", *(path.name for path in objects), contents, EXPORTS, *flags)
    with workshop(product) as folder:
        if not product.exists():
            (folder / "exports.map").write_text(EXPORTS)
            search = [f"-L{torch_path('lib')}"] if torch_flags else []
            inputs = [*map(str, (*objects, *archives)), *search, *flags]
            exports = "-Wl,--version-script=exports.map"
            run([host_compiler().path, *inputs, exports, "-o", "linked.so"], cwd=folder)
            install(folder / "linked.so", product)
    if not (target.exists() and filecmp.cmp(product, target, shallow=False)):
        install(product, target)
    return target
