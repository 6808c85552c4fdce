"""Builds packs of our own kernels from source that a test has patched, past the object cache."""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from torch_cutlass.codegen import build, emit
from torch_cutlass.codegen.jobs import max_jobs
from torch_cutlass.codegen.objects import Objects
from torch_cutlass.codegen.toolchain import dsl_runtime_archive


def _export(folder, spec):
    from torch_cutlass.codegen import dsl_export

    os.chdir(folder)
    dsl_export.export(spec)
    return Path(folder, f"{spec.name}.o")


def build_patched_pack(specs, path, patch):
    """`patch` runs in each compiling process, before that imports the DSL."""
    registry = Objects()
    registry.add_cpp("registry", emit.registry_source(specs))
    registry.add_cpp("ABI version", build.ABI_STAMP)
    pool = ProcessPoolExecutor(max_jobs(), get_context("spawn"), patch)
    with pool, tempfile.TemporaryDirectory() as folder:
        exported = list(pool.map(partial(_export, folder), specs))
        # The linker's cache knows an object by its name.
        named = [file.rename(file.with_stem(build.digest(file.read_bytes()))) for file in exported]
        return build._link([*named, *registry.make()], [dsl_runtime_archive()], path)
