import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest

from torch_cutlass.catalog.architectures import ARCHITECTURES, dotted
from torch_cutlass.catalog.dtypes import FP8_TYPES, HALF_TYPES, SCALED_PAIRS, WEIGHT_TYPES
from torch_cutlass.catalog.levels import Level
from torch_cutlass.catalog.manifest import FORMAT_VERSION, Manifest, dump_specs, load_manifest
from torch_cutlass.catalog.quantized import BLOCKWISE, GROUPWISE, WEIGHT_GROUPS
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.catalog.spaces.sm90 import enumerate_sm90, why_pruned
from torch_cutlass.catalog.spec import FAMILIES, KernelSpec
from torch_cutlass.codegen.toolchain import PACKAGE

DSL = KernelSpec("gemm", "dsl", 90, "bf16", "bf16", "bf16", "rc", (128, 256, 64), "cooperative")
DECODE = replace(DSL, tile=(16, 64, 64), schedule="decode")
HOPPER = replace(DSL, family="cutlass", cluster=(2, 1, 1))
ONE_BLOCK = replace(HOPPER, tile=(128, 128, 64), cluster=(1, 1, 1))
TF32 = replace(ONE_BLOCK, dtype_a="tf32", dtype_b="tf32", dtype_out="f32", tile=(128, 128, 32))
SWAPPED = replace(TF32, layout="rr", traits=("transposed",))
SM80 = KernelSpec(
    *("gemm", "cutlass", 80, "f16", "f16", "f32", "cr", (128, 128, 32), "tensorop"),
    stages=2,
    warp_tile=(64, 32, 32),
    instruction=(16, 8, 16),
    alignment=1,
)
SM80_SUFFIX = "s2_w64x32x32_i16x8x16_align1"
FP8 = KernelSpec(
    *("scaled_gemm", "cutlass", 90, "e4m3", "e5m2", "bf16", "rc", (128, 128, 128), "cooperative")
)
INT8 = replace(FP8, dtype_a="s8", dtype_b="s8")
BLOCKS = replace(FP8, scale_block=BLOCKWISE)
MIXED = KernelSpec(
    *("mixed_gemm", "cutlass", 90, "f16", "u4", "f16", "rc", (32, 128, 128), "cooperative"),
    scale_block=(1, 1, 128),
)
DSL_MIXED = replace(MIXED, family="dsl", schedule="decode")
GROUPS = replace(DSL, op="grouped_gemm")
GATHERS = replace(GROUPS, gathers=True)
CUTLASS_GROUPS = replace(HOPPER, op="grouped_gemm", layout="cr")
TURNED_TF32 = {"dtype_a": "tf32", "dtype_b": "tf32", "dtype_out": "f32", "layout": "cr"}
TURNED_TF32 |= {"tile": (128, 128, 32)}
FP8_GROUPS = replace(FP8, op="grouped_scaled_gemm", family="dsl")
FP8_NAME = "cutlass_sm90_scaled_gemm_e4m3_e5m2_bf16_rc_128x128x128_1x1x1_cooperative"


def typed(operand, result):
    return {"dtype_a": operand, "dtype_b": operand, "dtype_out": result}


def names(**selection):
    return [spec.name for spec in Manifest(**selection)]


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        (DSL, "dsl_sm90_gemm_bf16_rc_128x256x64_1x1x1_cooperative"),
        (replace(HOPPER, stages=3), "cutlass_sm90_gemm_bf16_rc_128x256x64_2x1x1_cooperative_s3"),
        (SM80, f"cutlass_sm80_gemm_f16_f16_f32_cr_128x128x32_1x1x1_tensorop_{SM80_SUFFIX}"),
        (FP8, FP8_NAME),
        (replace(FP8, fast_accum=True), f"{FP8_NAME}_fast"),
        (BLOCKS, f"{FP8_NAME}_b1x128x128"),
        (DSL_MIXED, "dsl_sm90_mixed_gemm_f16_u4_f16_rc_32x128x128_1x1x1_decode_b1x1x128"),
        (GATHERS, "dsl_sm90_grouped_gemm_bf16_rc_128x256x64_1x1x1_cooperative_gather"),
        (CUTLASS_GROUPS, "cutlass_sm90_grouped_gemm_bf16_cr_128x256x64_2x1x1_cooperative"),
    ],
)
def test_a_name_spells_the_spec(spec, name):
    assert spec.name == name
    assert why_illegal(spec) is None


@pytest.mark.parametrize("level", ["default", "111"])
def test_names_are_distinct_symbols_of_legal_kernels(level):
    specs = list(Manifest(tuple(ARCHITECTURES), level=level))
    assert len({spec.name for spec in specs}) == len(specs) > 0
    assert all(re.fullmatch(r"[a-z]\w+", spec.name, re.ASCII) for spec in specs)
    assert {spec.name: why_illegal(spec) for spec in specs if why_illegal(spec)} == {}


def test_the_order_of_names_is_the_same_in_every_process():
    # As a top-level package the catalog imports nothing else, so the child starts at once.
    script = "from catalog.manifest import Manifest; print(*(s.name for s in Manifest(level='1')))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=PACKAGE, env={**os.environ, "PYTHONHASHSEED": "7"}
    )
    assert printed.decode().split() == names(level="1")


def test_specs_survive_json():
    specs = list(Manifest(tuple(ARCHITECTURES)))
    assert list(load_manifest(dump_specs(specs)).specs.values()) == specs


def test_a_record_may_lack_optional_fields_and_have_unknown_ones():
    record = {name: value for name, value in DSL.to_json().items() if value is not None}
    assert KernelSpec.from_json({**record, "added_later": 1}) == DSL


def test_a_later_manifest_format_is_refused():
    with pytest.raises(ValueError, match=f"this release reads {FORMAT_VERSION}"):
        load_manifest(json.dumps({"format": FORMAT_VERSION + 1, "kernels": []}))


ILLEGAL = [
    (DSL, {"op": "conv"}, "op must be one of"),
    (DSL, {"family": "triton"}, "family must be one of"),
    (DSL, {"arch": 52}, "arch must be one of"),
    (DSL, typed("s32", "s32"), "dtype_a must be one of"),
    (DSL, {"layout": "tn"}, "layout must be one of"),
    (DSL, {"schedule": "eager"}, "schedule must be one of"),
    (DSL, {"dtype_b": "f16"}, "both operands must have one type"),
    (DSL, {"dtype_out": "f16"}, "the result must be one of"),
    (DSL, {"tile": (128, 256)}, "three sizes"),
    (DSL, {"cluster": (0, 1, 1)}, "positive integers"),
    (DSL, {"stages": 2.5}, "positive integers"),
    (HOPPER, {"op": "gated_gemm"}, "only the dsl family has fused"),
    (DSL, {"arch": 100}, "sm_90a alone"),
    (HOPPER, typed("f64", "f64"), "WGMMA multiplies"),
    (DSL, {"warp_tile": (64, 64, 64)}, "implies its warp tile"),
    (DSL, {"alignment": 2}, "loads with TMA"),
    (DSL, {"schedule": "plain"}, "has the plain schedule"),
    (DSL, {"tile": (192, 208, 64)}, "registers that a thread starts with"),
    (HOPPER, {**typed("tf32", "f32"), "layout": "rr"}, "operands are swapped"),
    (HOPPER, {"traits": ("acc16", "direct")}, "in that order"),
    (HOPPER, {"traits": ("acc16",)}, "only FP16 can be added up"),
    (HOPPER, {"traits": ("c16",)}, "with an FP32 result"),
    (HOPPER, {"alignment": 1, "traits": ("direct",)}, "4 or 8 bytes"),
    (HOPPER, {"alignment": 2}, "takes the direct epilogue"),
    (HOPPER, {"alignment": 2, "traits": ("direct",)}, "cannot multicast"),
    (HOPPER, {"schedule": "pingpong", "scheduler": "streamk"}, "cooperative schedule has stream-K"),
    (ONE_BLOCK, {"alignment": 2, "traits": ("direct",), "scheduler": "streamk"}, "even in mid-K"),
    (SWAPPED, {"scheduler": "streamk"}, "the unswapped sizes"),
    (ONE_BLOCK, {"layout": "rr", "tile": (128, 24, 128)}, "in odd eights"),
    (HOPPER, {"no_source": True, "traits": ("direct",)}, "needs its source"),
    (DSL, {"tile": (64, 512, 64)}, "at most 256 columns"),
    (DSL, {"tile": (512, 64, 64)}, "at most 256 rows"),
    (DSL, {"tile": (128, 128, 32)}, "128-byte swizzle"),
    (DSL, {"cluster": (1, 1, 2)}, "extent in K"),
    (DSL, {"cluster": (3, 1, 1)}, "1, 2, 4, 8 or 16 blocks"),
    (HOPPER, {"layout": "cr", "cluster": (1, 16, 1)}, "whole 8-row swizzle groups"),
    (FP8_GROUPS, {"fast_accum": True}, "grouped_gemm has no fast_accum"),
    (FP8, {"dtype_out": "s8"}, "FP8 or FP4 ones no int8"),
    (HOPPER, {**TURNED_TF32, "stages": 4}, "CUTLASS counts the stages itself"),
    (FP8, {"tile": (128, 24, 128)}, "below 32 columns whole"),
    (DSL, {"cluster": (4, 4, 1)}, "must be portable"),
    (HOPPER, {"stages": 1}, "needs two stages"),
    (HOPPER, {"schedule": "decode"}, "only the dsl family has the decode"),
    (HOPPER, {"tile": (64, 128, 64)}, "multiple of 64 rows"),
    (HOPPER, {"tile": (192, 64, 64), "schedule": "pingpong"}, "power of two"),
    (HOPPER, {"tile": (128, 168, 64)}, "odd eights"),
    (CUTLASS_GROUPS, {"tile": (128, 112, 64)}, "32 columns at a time"),
    (HOPPER, {"tile": (256, 256, 64)}, "would spill"),
    (HOPPER, {"tile": (128, 32, 64), "cluster": (8, 1, 1)}, "whole 8-row swizzle groups"),
    (HOPPER, {"stages": 5}, "do not fit in shared memory"),
    (DSL, typed("tf32", "f32"), "multiplies 16-bit operands"),
    (DSL, {"dtype_out": "f32"}, "run-time argument"),
    (DSL, {"tile": (96, 128, 64)}, "multiple of 64 rows"),
    (DSL, {"tile": (128, 100, 64)}, "multiple of 8"),
    (DSL, {"tile": (256, 256, 64)}, "would spill"),
    (DSL, {"stages": 99}, "a pipeline has 2 to"),
    (DSL, {"stages": 5}, "do not fit in shared memory"),
    (DSL, {"tile": (128, 104, 64)}, "16 columns at a time"),
    (DSL, {"tile": (128, 112, 64), "cluster": (4, 1, 1)}, "whole 8-row swizzle groups"),
    (DECODE, {"cluster": (2, 1, 1)}, "cluster is its K split"),
    (DECODE, {"layout": "cc"}, "tokens are row-major"),
    (DECODE, {"tile": (128, 256, 64), "stages": 2}, "partial sums must fit"),
    (DSL, {"fast_accum": True}, "has no scales and no FP8"),
    (FP8, {"dtype_b": "s8"}, "both FP8 or both s8"),
    (INT8, {"dtype_out": "s32"}, "the result must be one of"),
    (FP8, {"scale_block": (1, 1, 32)}, "scale_block must be one of"),
    (INT8, {"fast_accum": True}, "fast_accum is for FP8"),
    (BLOCKS, {"fast_accum": True}, "scales do not change along K"),
    (FP8, {"layout": "rr"}, "transposes 16-bit operands only"),
    (FP8, {"schedule": "simt"}, "plain products only"),
    (FP8, {"tile": (128, 256, 128)}, "would spill"),
    (FP8, {"tile": (128, 192, 128), "scale_block": GROUPWISE}, "would spill"),
    (FP8, {"tile": (128, 128, 256)}, "promotes sums for a tile K of 128"),
    (INT8, {"scale_block": GROUPWISE}, "multiplies FP8 only"),
    (BLOCKS, {"stages": 4}, "counts the stages"),
    (BLOCKS, {"tile": (128, 64, 128)}, "one block wide"),
    (BLOCKS, {"tile": (128, 256, 128)}, "one block wide"),
    (MIXED, typed("e4m3", "f16"), "dtype_a must be one of"),
    (MIXED, {"dtype_b": "u8"}, "the weight must be one of"),
    (MIXED, {"dtype_out": "f32"}, "the type of `a`"),
    (MIXED, {"scale_block": None}, "scale_block must be one of"),
    (MIXED, {"layout": "rr"}, "a packed weight runs along K"),
    (MIXED, {"fast_accum": True}, "always summed in FP32"),
    (MIXED, {"scale_block": (1, 1, 64), "tile": (32, 128, 64)}, "must hold whole blocks"),
    (MIXED, {"tile": (32, 128, 256)}, "the scales of one group"),
    (MIXED, {"tile": (128, 32, 128)}, "multiple of 64 rows"),
    (MIXED, {"tile": (192, 256, 128)}, "would spill"),
    (DSL_MIXED, {"schedule": "cooperative"}, "only its rows from registers"),
    (DSL_MIXED, {"tile": (32, 128, 64)}, "whole groups and packed blocks"),
    (SM80, {"op": "grouped_gemm"}, "take no groups"),
    (CUTLASS_GROUPS, {**typed("s8", "s32"), "layout": "rc"}, "16-bit and FP8 operands"),
    (CUTLASS_GROUPS, {"layout": "cc"}, "outer axis of both operands"),
    (GROUPS, {"op": "grouped_gated_gemm", "layout": "cr"}, "ragged K is for plain products"),
    (CUTLASS_GROUPS, {"op": "grouped_gate_grad"}, "only the dsl family has fused"),
    (FP8_GROUPS, {"family": "cutlass"}, "only the dsl family scales groups"),
    *(
        (spec, {"gathers": True}, "only our 16-bit kernels for a ragged M")
        for spec in (DSL, FP8_GROUPS, replace(CUTLASS_GROUPS, layout="rc"))
    ),
    (GATHERS, {"layout": "cr"}, "only our 16-bit kernels for a ragged M"),
    (GATHERS, {"cluster": (1, 2, 1)}, "cannot be multicast"),
    (GATHERS, {"tile": (128, 128, 128)}, "128 bytes of each row"),
    (SM80, {"family": "dsl"}, "belong to the cutlass family"),
    (SM80, {"cluster": (2, 1, 1)}, "no clusters"),
    (SM80, {"warp_tile": None}, "needs warp_tile"),
    (SM80, {"instruction": (16, 8, 4)}, "no such tensorop instruction"),
    (SM80, {**typed("f64", "f64"), "instruction": (16, 8, 4)}, "needs sm_90"),
    (SM80, {"warp_tile": (48, 32, 32)}, "instructions must tile"),
    (SM80, {"alignment": 16}, "an alignment in"),
    (SM80, {"stages": 1}, "needs two stages"),
    (SM80, {"stages": 3}, "needs cp.async"),
    (SM80, {"arch": 86, "tile": (256, 256, 64)}, "do not fit in shared memory"),
]


@pytest.mark.parametrize(("spec", "changes", "reason"), ILLEGAL, ids=[row[2] for row in ILLEGAL])
def test_each_rule_gives_its_reason(spec, changes, reason):
    assert why_illegal(spec) is None
    assert reason in why_illegal(replace(spec, **changes))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"cluster": (4, 2, 1)}, "leave SMs idle"),
        ({"stages": 2}, "cannot hide the latency"),
        ({"tile": (128, 16, 64), "family": "cutlass"}, "so narrow a tile"),
        ({"tile": (72, 128, 64), "schedule": "swapped"}, "a wider swapped kernel"),
        ({"op": "grouped_gate_grad", "gathers": True}, "in their groups' order already"),
    ],
)
def test_pruning_gives_its_reason(changes, reason):
    spec = replace(DSL, **changes)
    assert why_illegal(spec) is None
    assert why_pruned(DSL) is None
    assert reason in why_pruned(spec)


def test_a_level_reads_from_the_right():
    assert Level.parse("21") == Level(instructions=1, multipliers=2, clusters=0, prune=True)
    assert Level.parse("1300") == Level(instructions=0, multipliers=0, clusters=3, prune=False)
    assert Level.parse("max") == Level.parse("9999")


@pytest.mark.parametrize(
    ("lower", "higher"), [("0", "1"), ("0", "10"), ("0", "100"), ("3", "1003")]
)
def test_a_higher_level_adds_kernels(lower, higher):
    assert set(names(level=lower)) < set(names(level=higher))


def kinds(family, op):
    specs = (spec for spec in Manifest(ops=[op], level="0") if spec.family == family)
    return {(spec.dtype_a, spec.dtype_b, spec.scale_block, spec.fast_accum) for spec in specs}


@pytest.mark.parametrize(
    ("family", "op"), [*product(FAMILIES, ["scaled_gemm"]), ("dsl", "grouped_scaled_gemm")]
)
def test_the_lowest_level_has_every_kind_of_scaled_kernel(family, op):
    fp8 = list(product(FP8_TYPES, repeat=2))
    pairs = SCALED_PAIRS if op == "scaled_gemm" else fp8
    in_blocks = product(pairs if family == "dsl" else fp8, (BLOCKWISE, GROUPWISE))
    assert kinds(family, op) == {
        *((*pair, None, False) for pair in pairs),
        *((*pair, None, True) for pair in fp8 if op == "scaled_gemm"),
        *((*pair, block, False) for pair, block in in_blocks),
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_the_lowest_level_has_every_kind_of_mixed_kernel(family):
    # CUTLASS's groups hold whole packed blocks.
    assert kinds(family, "mixed_gemm") == {
        (half, weight, (1, 1, group), False)
        for half, weight, group in product(HALF_TYPES, WEIGHT_TYPES, WEIGHT_GROUPS)
        if family == "dsl" or group >= (128 if weight == "u4" else 64)
    }


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_the_lowest_level_has_every_kind_of_grouped_kernel(dtype):
    specs = (spec for spec in Manifest(level="0") if spec.ragged and spec.dtype_a == dtype)
    ragged_m, persistent, either = ("rc", "rr"), ("cooperative", "pingpong"), (False, True)
    forward = ("grouped_gemm", "grouped_gated_gemm")
    assert {(s.family, s.op, s.layout, s.schedule, s.gathers) for s in specs} == {
        *product(FAMILIES, ["grouped_gemm"], (*ragged_m, "cr"), persistent, [False]),
        *product(["dsl"], forward, ragged_m, (*persistent, "decode"), either),
        *product(["dsl"], ["grouped_gate_grad"], ragged_m, (*persistent, "decode"), [False]),
    }


@pytest.mark.parametrize("op", ["mixed_gemm", "grouped_gemm"])
def test_an_operation_is_enumerated_without_the_others(op):
    assert next(enumerate_sm90(Level.parse("max"), [op])).op == op


def test_cutlass_ships_a_grouped_kernel_for_the_product_and_each_gradient():
    specs = Manifest(ops=["grouped_gemm"], include=["cutlass_*"])
    assert {spec.layout: spec.ragged for spec in specs} == {"rc": "m", "rr": "m", "cr": "k"}


def test_each_cutlass_main_loop_ships():
    specs = list(Manifest(ops=["scaled_gemm", "mixed_gemm"], include=["cutlass_*"]))
    assert {(spec.dtype_b, spec.scale_block, spec.fast_accum) for spec in specs} == {
        ("e4m3", None, False),
        ("e4m3", None, True),
        ("e4m3", BLOCKWISE, False),
        ("s8", None, False),
        ("u4", (1, 1, 128), False),
    }


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        *(({"level": text}, "up to four digits") for text in ("", "12345", "-1", "²", "most")),
        ({"archs": [52]}, "arch must be one of"),
        ({"ops": ["conv"]}, "op must be one of"),
    ],
)
def test_a_bad_selection_is_refused(selection, message):
    with pytest.raises(ValueError, match=message):
        Manifest(**selection)


def test_globs_match_whole_names_and_exclusion_wins():
    wanted = [n for n in names() if ("_f64_" in n or "_tf32_" in n) and "_pingpong" not in n]
    assert names(include=["*_f64_*", "*_tf32_*"], exclude=["*_pingpong*"]) == wanted != []
    assert names(include=["f64"]) == []


def test_a_manifest_keeps_to_its_architectures_and_operations():
    assert {spec.arch for spec in Manifest([80, 89])} == {80, 89}
    assert names(archs=[80, 80]) == names(archs=[80])
    assert {spec.op for spec in Manifest(ops=["gated_gemm"], level="0")} == {"gated_gemm"}


def test_architectures_are_spelled_as_pytorch_does():
    assert [dotted(arch) for arch in (75, 86, 90, 100)] == ["7.5", "8.6", "9.0a", "10.0a"]
