"""Spec -> C++. An instance only names template arguments; csrc/kernels does the work."""

import json
from collections.abc import Sequence

from ..catalog.dtypes import DTYPES
from ..catalog.layouts import CPP_LAYOUTS
from ..catalog.manifest import dump_specs
from ..catalog.spec import KernelSpec, Shape

# The export spells its function's Python signature into the symbol.
DSL_FUNCTION = "_mlir_ciface_cutlass_launch_Ptrgeneric_CUstream0x0"


def _shape(sizes: Shape | None) -> str:
    return f"tc::Shape<{', '.join(map(str, sizes or ()))}>"


def header_of(spec: KernelSpec) -> str:
    return "kernels/sm90_gemm.cuh" if spec.uses_tma else "kernels/sm80_gemm.cuh"


def _instance(spec: KernelSpec) -> str:
    if spec.uses_tma:
        template, shape, tag = "Sm90Gemm", [spec.cluster], spec.schedule.capitalize()
    else:
        template, tag = "Sm80Gemm", {"simt": "Simt", "tensorop": "TensorOp"}[spec.schedule]
        shape = [sizes for sizes in (spec.warp_tile, spec.instruction) if sizes]
    types = [
        spec.operand.cpp,
        *(CPP_LAYOUTS[letter] for letter in spec.layout),
        DTYPES[spec.dtype_out].cpp,
        spec.accumulator.cpp,
    ]
    blocking = [*map(_shape, [spec.tile, *shape]), f"tc::{tag}", str(spec.stages or 0)]
    return (
        f"TC_CUTLASS_INSTANCE(\n    {spec.name},\n"
        f"    tc::{template}<{', '.join(types)},\n                 {', '.join(blocking)}>)\n"
    )


def cutlass_source(specs: Sequence[KernelSpec]) -> str:
    """One translation unit, for specs that share a header."""
    return "\n".join([f'#include "{header_of(specs[0])}"\n', *map(_instance, specs)])


def registry_source(specs: Sequence[KernelSpec]) -> str:
    """A pack's manifest, and the entries of its DSL kernels."""
    lines = ['#include "kernels/dsl_gemm.h"', ""]
    lines += [
        f"TC_DSL_INSTANCE({spec.name}, _mlir_{spec.name}_{DSL_FUNCTION})"
        for spec in specs
        if spec.family == "dsl"
    ]
    manifest = json.dumps(dump_specs(specs))
    lines += ["", f"TC_EXPORT const char* tc_pack_manifest() {{ return {manifest}; }}", ""]
    return "\n".join(lines)
