"""Compiles kernels, and takes them apart."""

import struct

import pytest

from torch_cutlass.codegen.objects import Objects
from torch_cutlass.codegen.toolchain import BuildError, cuobjdump, dsl_version, run

FATBIN_MAGIC = b"\x50\xed\x55\xba"


def objects_of(specs):
    """By name."""
    try:
        dsl_version(), cuobjdump()
    except BuildError as error:
        pytest.skip(str(error))
    ours = [spec for spec in specs if spec.family == "dsl"]
    others = [spec for spec in specs if spec.family != "dsl"]
    everything = Objects()
    # CUTLASS's instances would share an object.
    for batch in (ours, *([spec] for spec in others)):
        everything.add_kernels(batch)
    return dict(zip((spec.name for spec in ours + others), everything.make(), strict=True))


def dump(path, folder, what="-sass"):
    """A DSL object holds its fat binary as plain data, where cuobjdump does not look."""
    data = path.read_bytes()
    start = data.index(FATBIN_MAGIC)
    header_bytes, body_bytes = struct.unpack_from("<HQ", data, start + 6)
    fatbin = folder / "kernel.fatbin"
    fatbin.write_bytes(data[start : start + header_bytes + body_bytes])
    return run([cuobjdump(), what, fatbin], PATH=str(cuobjdump().parent))
