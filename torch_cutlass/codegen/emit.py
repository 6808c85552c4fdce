"""Spec -> C++. An instance only names template arguments; csrc/kernels does the work."""

import json
from collections.abc import Sequence

from ..catalog import variants
from ..catalog.dtypes import DTYPES
from ..catalog.epilogues.graph import Epilogue
from ..catalog.features import launcher_stamp
from ..catalog.layouts import CPP_LAYOUTS
from ..catalog.manifest import dump_specs
from ..catalog.microscaling import format_of
from ..catalog.non_gemm import KINDS, kind_of
from ..catalog.spec import KernelSpec, Shape
from . import emit_sm80
from .emit_epilogue import activations_source

# The export spells its function's Python signature into the symbol.
DSL_FUNCTION = "_mlir_ciface_cutlass_launch_Ptrgeneric_CUstream0x0"
SCHEDULER_TAGS = {None: "Static", "dynamic": "Dynamic", "streamk": "StreamK"}


def _shape(sizes: Shape | None) -> str:
    return f"tc::Shape<{', '.join(map(str, sizes or ()))}>"


def _flag(value: bool) -> str:
    return str(value).lower()


def header_of(spec: KernelSpec) -> str:
    if kind := kind_of(spec.op):
        return kind.HEADER
    if variants.is_variant(spec):
        return "kernels/sm90_variants.cuh"
    if spec.is_blackwell:
        op = "grouped_gemm" if spec.ragged else "microscaled_gemm" if spec.scale_type else spec.op
        return f"kernels/sm100_{op}.cuh"
    return f"kernels/sm90_{spec.op}.cuh" if spec.uses_tma else emit_sm80.header_of(spec)


def _template(spec: KernelSpec) -> tuple[str, list[str]]:
    """The Hopper template's name, and its arguments before the tile shape."""
    a, b, out = (DTYPES[name].cpp for name in (spec.dtype_a, spec.dtype_b, spec.dtype_out))
    accumulator = spec.accumulator.cpp
    if spec.dense_op == "gemm":
        layouts = [CPP_LAYOUTS[letter] for letter in spec.layout]
        if variants.is_variant(spec):
            sums = a if variants.HALF_SUMS in spec.traits else accumulator
            addend = a if variants.HALF_SOURCE in spec.traits else out
            return "Sm90VariedGemm", [a, *layouts, out, sums, addend, _flag(not spec.no_source)]
        return "Sm90GroupedGemm" if spec.ragged else "Sm90Gemm", [a, *layouts, out, accumulator]
    if spec.scale_block is None:
        return "Sm90ScaledGemm", [a, b, out, accumulator, _flag(spec.fast_accum)]
    _, block_n, block_k = map(str, spec.scale_block)
    if spec.op == "scaled_gemm":
        return "Sm90BlockwiseGemm", [a, b, out, block_n, block_k]
    return "Sm90MixedGemm", [a, b, block_k]


def _blackwell_template(spec: KernelSpec) -> tuple[str, list[str]]:
    a, b, out = (DTYPES[name].cpp for name in (spec.dtype_a, spec.dtype_b, spec.dtype_out))
    layout_a, layout_b = (CPP_LAYOUTS[letter] for letter in spec.layout)
    accumulator = spec.accumulator.cpp
    if spec.dense_op == "gemm":
        types = [a, layout_a, layout_b, out, accumulator]
        if spec.ragged:
            return "Sm100GroupedGemm", types
        return "Sm100Gemm", [*types, _flag(not spec.no_source)]
    if spec.scale_block is None:
        return "Sm100ScaledGemm", [a, layout_a, b, layout_b, out, accumulator]
    _, block_n, block_k = map(str, spec.scale_block)
    if microscaling := format_of(spec.dtype_a, spec.scale_type):
        return "Sm100MicroscaledGemm", [a, b, out, f"tc::{microscaling.name}", block_k]
    template = "Sm100GroupedBlockwiseGemm" if spec.ragged else "Sm100BlockwiseGemm"
    return template, [a, b, out, block_n, block_k]


def _hopper_schedule(spec: KernelSpec) -> str:
    style = spec.schedule.capitalize()
    if not variants.is_variant(spec):
        return style
    epilogues = {variants.DIRECT: "tc::Direct", variants.TRANSPOSED: "tc::Turned"}
    stores = next((epilogues[trait] for trait in spec.traits if trait in epilogues), "void")
    return f"Varied<tc::{style}, {stores}, {spec.alignment or 0}, {_flag(bool(spec.scheduler))}>"


def _blackwell_schedule(spec: KernelSpec) -> str:
    scheduler = SCHEDULER_TAGS[spec.scheduler]
    return f"Sm100Schedule<{spec.mma_blocks}, tc::{scheduler}, {_flag(spec.dynamic_cluster)}>"


def _instance(spec: KernelSpec) -> str:
    if kind := kind_of(spec.op):
        return f"TC_CUTLASS_INSTANCE(\n    {spec.name},\n    {kind.instance(spec)})\n"
    if not spec.uses_tma:
        return f"TC_CUTLASS_INSTANCE(\n    {spec.name},\n    {emit_sm80.instance(spec)})\n"
    tag = _blackwell_schedule(spec) if spec.is_blackwell else _hopper_schedule(spec)
    template, types = _blackwell_template(spec) if spec.is_blackwell else _template(spec)
    blocking = [*map(_shape, [spec.tile, spec.cluster]), f"tc::{tag}", str(spec.stages or 0)]
    return (
        f"TC_CUTLASS_INSTANCE(\n    {spec.name},\n"
        f"    tc::{template}<{', '.join(types)},\n                 {', '.join(blocking)}>)\n"
    )


def cutlass_source(specs: Sequence[KernelSpec]) -> str:
    """One translation unit, for specs that share a header."""
    activations = [activations_source()] if specs[0].op in KINDS["conv"] else []
    return "\n".join([*activations, f'#include "{header_of(specs[0])}"\n', *map(_instance, specs)])


def registry_source(specs: Sequence[KernelSpec], finishes: Sequence[Epilogue] = ()) -> str:
    """A pack's manifest, and the entries of its DSL kernels."""
    lines = ['#include "kernels/dsl_gemm.h"', ""]
    lines += [
        f"TC_DSL_INSTANCE({spec.name}, _mlir_{spec.name}_{DSL_FUNCTION})"
        for spec in specs
        if spec.family == "dsl"
    ]
    return "\n".join([*lines, "", _exported_text("tc_pack_manifest", dump_specs(specs, finishes))])


def launcher_stamp_source() -> str:
    return f'#include "abi.h"\n\n{_exported_text("tc_launcher_stamp", launcher_stamp())}'


def _exported_text(function: str, text: str) -> str:
    return f"TC_EXPORT const char* {function}() {{ return {json.dumps(text)}; }}\n"
