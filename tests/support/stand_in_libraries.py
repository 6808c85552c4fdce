"""Shared libraries of a few lines of C, in place of packs, the launcher and the driver."""

import json

from torch_cutlass.catalog import abi
from torch_cutlass.catalog.manifest import dump_specs
from torch_cutlass.codegen.toolchain import host_compiler, run


def compile_library(path, source, *flags):
    file = path.with_suffix(".c")
    file.write_text(source)
    command = [host_compiler().path, "-xc", "-shared", "-fPIC", file, f"-L{path.parent}", *flags]
    run([*command, "-o", path])
    return path


def make_pack(path, specs, status=0, manifest=None, abi_version=abi.VERSION):
    text = json.dumps(manifest or dump_specs(specs))
    answers = {spec.name: status for spec in specs}
    answers |= {"abi_version": abi_version} if abi_version else {}
    entries = "".join(f"int tc_{name}(void) {{ return {n}; }}" for name, n in answers.items())
    return compile_library(
        path, f"const char* tc_pack_manifest(void) {{ return {text}; }}{entries}"
    )
