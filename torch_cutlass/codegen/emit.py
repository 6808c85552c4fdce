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
    return f"kernels/sm90_{spec.op}.cuh" if spec.uses_tma else "kernels/sm80_gemm.cuh"


def _template(spec: KernelSpec) -> tuple[str, list[str]]:
    """Its name, and the arguments that come before the blocking."""
    a, b, out = (DTYPES[name].cpp for name in (spec.dtype_a, spec.dtype_b, spec.dtype_out))
    accumulator = spec.accumulator.cpp
    if spec.dense_op == "gemm":
        layouts = [CPP_LAYOUTS[letter] for letter in spec.layout]
        hopper = "Sm90GroupedGemm" if spec.ragged else "Sm90Gemm"
        return hopper if spec.uses_tma else "Sm80Gemm", [a, *layouts, out, accumulator]
    if spec.scale_block is None:
        return "Sm90ScaledGemm", [a, b, out, accumulator, str(spec.fast_accum).lower()]
    _, block_n, block_k = map(str, spec.scale_block)
    if spec.op == "scaled_gemm":
        return "Sm90BlockwiseGemm", [a, b, out, block_n, block_k]
    return "Sm90MixedGemm", [a, b, block_k]


def _instance(spec: KernelSpec) -> str:
    if spec.uses_tma:
        shape, tag = [spec.cluster], spec.schedule.capitalize()
    else:
        tag = {"simt": "Simt", "tensorop": "TensorOp"}[spec.schedule]
        shape = [sizes for sizes in (spec.warp_tile, spec.instruction) if sizes]
    template, types = _template(spec)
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
