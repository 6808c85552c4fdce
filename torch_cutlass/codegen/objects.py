"""Turns specs and C++ sources into cached object files."""

import json
import os
import platform
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..catalog.architectures import ARCHITECTURES, BUILDABLE, why_not_buildable
from ..catalog.non_gemm import kind_of
from ..catalog.rules import why_illegal
from ..catalog.spec import KernelSpec
from ..dsl.modules import module_of
from . import emit
from .cache import cached_path, digest, folder_digest, install, source_digest, workshop
from .imports import code_of, imported_sources
from .jobs import GIB, Job, run_jobs
from .toolchain import (
    CSRC,
    PACKAGE,
    BuildError,
    cutlass_include,
    dsl_version,
    host_compiler,
    nvcc,
    run,
)

HOST_FLAGS = ("-std=c++17", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden")
NVCC_FLAGS = (
    *("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xfatbin=-compress-all"),
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing",
)
# Parsing CUTLASS's headers costs as much as an instance, and starting the DSL as much as a kernel.
DSL_KERNELS_PER_PROCESS = 12
DSL_EXPORTER = f"{__package__}.dsl_export"
# By header: the most instances in a file, and nvcc's GiB for the file and for each instance.
CUTLASS_BATCHING = {
    "kernels/sm80_gemm.cuh": (12, 1.0, 0.15),
    "kernels/sm80_complex_gemm.cuh": (5, 1.0, 0.35),
    "kernels/gemv.cuh": (16, 0.5, 0.03),
    "kernels/small_gemm.cuh": (4, 0.5, 0.1),
    "kernels/sm90_gemm.cuh": (6, 2.8, 0.65),
    "kernels/sm90_scaled_gemm.cuh": (5, 2.8, 0.85),
    "kernels/sm90_mixed_gemm.cuh": (2, 2.8, 2.0),
    "kernels/sm90_grouped_gemm.cuh": (4, 2.8, 0.85),
    "kernels/sm90_variants.cuh": (4, 2.8, 0.85),
    "kernels/sm100_gemm.cuh": (7, 2.5, 1.0),
    "kernels/sm100_scaled_gemm.cuh": (5, 2.5, 1.0),
    "kernels/sm100_microscaled_gemm.cuh": (5, 2.5, 1.45),
    "kernels/sm100_grouped_gemm.cuh": (4, 2.5, 1.0),
}
# Raised in place of storing an object of the new sources under the old ones' key.
_EDITED = "a source file changed during the build; run it again"


@dataclass
class Objects:
    """Object files in the cache, and the jobs that make the missing ones."""

    paths: list[Path] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    # A later GPU for which to assemble the code of each architecture, in order to test it there.
    stand_in: int | None = None

    def add_cuda(
        self, label: str, source: str, archs: Sequence[int], memory_bytes: int = GIB
    ) -> None:
        flags = [*NVCC_FLAGS, *map(self._target_flag, archs)]
        key = [nvcc().version, folder_digest(cutlass_include()), *flags]
        key += _settings("NVCC_(PRE|AP)PEND_FLAGS")
        command = [
            _for_nvcc(nvcc().path),
            f"-ccbin={_for_nvcc(host_compiler().path)}",
            f"-I{_for_nvcc(cutlass_include())}",
            *flags,
        ]
        for folder in (CSRC, Path(tempfile.gettempdir()).resolve()):
            _for_nvcc(folder)
        self._add(label, source, "unit.cu", command, key, memory_bytes)

    def add_cpp(
        self, label: str, source: str, flags: Sequence[str] = (), include: Path = CSRC
    ) -> None:
        """`include` is not part of the key, so its headers must be ones with a stable ABI."""
        command = [str(host_compiler().path), *HOST_FLAGS, *flags, f"-I{include}"]
        self._add(label, source, "unit.cpp", command, [*HOST_FLAGS, *flags], GIB // 2)

    def add_kernels(self, specs: Sequence[KernelSpec]) -> None:
        for spec in specs:
            if reason := why_illegal(spec):
                raise BuildError(f"{spec.name} is illegal: {reason}")
        groups: dict[tuple[int, str | None], list[KernelSpec]] = defaultdict(list)
        for spec in specs:
            groups[spec.arch, None if spec.family == "dsl" else emit.header_of(spec)].append(spec)
        for (arch, header), group in groups.items():
            if header is None:
                self._add_dsl(group, arch)
                continue
            kind = kind_of(group[0].op)
            size, file_gib, instance_gib = kind.BATCHING if kind else CUTLASS_BATCHING[header]
            for batch in _batches(group, size):
                memory = int((file_gib + instance_gib * len(batch)) * GIB)
                self.add_cuda(_label(batch), emit.cutlass_source(batch), [arch], memory)

    def make(self) -> list[Path]:
        run_jobs(self.jobs)
        self.jobs = []
        return self.paths

    def _target_flag(self, arch: int) -> str:
        if self.stand_in:
            return f"-gencode=arch=compute_{max(arch, min(BUILDABLE))},code=sm_{self.stand_in}"
        if reason := why_not_buildable(arch):
            raise BuildError(reason)
        target = ARCHITECTURES[arch].target
        return f"-gencode=arch=compute_{target},code=sm_{target}"

    def _add(
        self,
        label: str,
        source: str,
        file_name: str,
        command: Sequence[str | Path],
        key: Sequence[str],
        memory_bytes: int,
    ) -> None:
        host = (platform.machine(), host_compiler().version)
        sources = source_digest(source)
        path = cached_path(".o", sources, *host, *key)
        self.paths.append(path)
        if not path.exists():
            work = partial(_compile, [*command, f"-I{CSRC}"], source, file_name, sources, path)
            self.jobs.append(Job(label, memory_bytes, work))

    def _add_dsl(self, specs: Sequence[KernelSpec], arch: int) -> None:
        paths = _dsl_paths(specs)
        self.paths += paths.values()
        missing = [spec for spec, path in paths.items() if not path.exists()]
        for batch in _batches(missing, DSL_KERNELS_PER_PROCESS):
            work = partial(_export, {spec: paths[spec] for spec in batch}, arch)
            self.jobs.append(Job(_label(batch), GIB + GIB // 2, work))


def _dsl_paths(specs: Sequence[KernelSpec]) -> dict[KernelSpec, Path]:
    # `_export` sets the architecture, and a folder for logs or dumps changes no code.
    shared = (platform.machine(), dsl_version(), *_settings(r"CUTE_DSL_(?!ARCH$|.*_DIR$).*"))
    sources = {module: _sources_digest(module) for module in set(map(module_of, specs))}
    return {
        spec: cached_path(".o", spec.name, spec.epilogue.text, sources[module_of(spec)], *shared)
        for spec in specs
    }


def _sources_digest(module: str) -> str:
    # The kernels find their arguments by the structs that `catalog.abi` reads from this header.
    parts: list[str | bytes] = [source_digest('#include "kernels/heads_abi.h"')]
    for name, source in imported_sources(DSL_EXPORTER, module).items():
        parts += [name, code_of(source)]
    return digest(*parts)


def _settings(pattern: str) -> list[str]:
    """The environment's variables that a compiler reads for itself."""
    found = (name for name, value in os.environ.items() if value and re.fullmatch(pattern, name))
    return [f"{name}={os.environ[name]}" for name in sorted(found)]


def _for_nvcc(path: Path) -> str:
    """nvcc pastes paths into shell commands, and splits its options at commas."""
    text = str(path.absolute())
    if found := re.search(r"""["'`$\\,\n]""", text):
        raise BuildError(f"nvcc cannot take the {found[0]!r} in {text!r}; use another folder")
    return text


def _batches(specs: Sequence[KernelSpec], most: int) -> Iterator[Sequence[KernelSpec]]:
    """As few batches as `most` allows, of even size."""
    count = -(-len(specs) // most)
    for index in range(count):
        yield specs[index * len(specs) // count : (index + 1) * len(specs) // count]


def _label(specs: Sequence[KernelSpec]) -> str:
    return specs[0].name + (f" and {len(specs) - 1} more" if len(specs) > 1 else "")


def _compile(
    command: Sequence[str | Path], source: str, file_name: str, sources: str, product: Path
) -> None:
    with workshop(product) as folder:
        if not product.exists():
            (folder / file_name).write_text(source)
            run([*command, "-c", file_name, "-o", "unit.o"], cwd=folder)
            if source_digest(source) != sources:
                raise BuildError(_EDITED)
            install(folder / "unit.o", product)


def _export(products: dict[KernelSpec, Path], arch: int) -> None:
    with workshop(next(iter(products.values()))) as folder:
        missing = [spec for spec, path in products.items() if not path.exists()]
        if not missing:
            return
        run(
            [sys.executable, "-m", DSL_EXPORTER] + [json.dumps(spec.to_json()) for spec in missing],
            cwd=folder,
            # The DSL reads its target once, on import.
            CUTE_DSL_ARCH=f"sm_{ARCHITECTURES[arch].target}",
            PYTHONPATH=":".join([str(PACKAGE.parent), *filter(None, sys.path)]),
        )
        if _dsl_paths(list(products)) != products:
            raise BuildError(_EDITED)
        for spec in missing:
            install(folder / f"{spec.name}.o", products[spec])
