"""The SM100 enumerator, the rules of CUTLASS's Blackwell templates, and their default set."""

from dataclasses import replace
from functools import cache
from itertools import islice, product

import pytest

from torch_cutlass.catalog.dtypes import FP8_TYPES, HALF_TYPES, SCALED_PAIRS
from torch_cutlass.catalog.layouts import LAYOUTS
from torch_cutlass.catalog.levels import Level
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.microscaling import FORMATS, format_of
from torch_cutlass.catalog.operations import OPERATIONS
from torch_cutlass.catalog.quantized import BLOCKWISE, GROUPWISE
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.catalog.spaces.sm100 import enumerate_sm100, why_pruned
from torch_cutlass.catalog.spec import BLACKWELL_SCHEDULES, FAMILIES, SCHEDULERS, KernelSpec
from torch_cutlass.codegen import emit
from torch_cutlass.codegen.objects import CUTLASS_BATCHING
from torch_cutlass.codegen.toolchain import CSRC

ONE_SM = KernelSpec("gemm", "cutlass", 100, "bf16", "bf16", "bf16", "rc", (128, 128, 64), "1sm")
TWO_SMS = replace(ONE_SM, tile=(256, 256, 64), schedule="2sm", cluster=(2, 1, 1))
ANY_CLUSTER = replace(TWO_SMS, cluster=(4, 4, 1), scheduler="dynamic", dynamic_cluster=True)
STREAM_K = replace(TWO_SMS, scheduler="streamk")
TF32 = replace(TWO_SMS, dtype_a="tf32", dtype_b="tf32", dtype_out="f32", tile=(256, 96, 32))
GROUPS = replace(ONE_SM, op="grouped_gemm", no_source=True)
FP8 = KernelSpec(
    *("scaled_gemm", "cutlass", 100, "e4m3", "e4m3", "bf16", "rc", (128, 128, 128), "1sm"),
    no_source=True,
)
BLOCKS = replace(FP8, scale_block=BLOCKWISE, scheduler="dynamic")
MXFP8 = replace(FP8, scale_block=(1, 1, 32), scale_type="e8m0")
FP8_GROUPS = replace(FP8, op="grouped_scaled_gemm", scale_block=BLOCKWISE)

SHIPPED = [spec for spec in Manifest([100]) if spec.is_blackwell and spec.family == "cutlass"]


@cache
def space(level, *ops):
    return list(enumerate_sm100(Level.parse(level), ops or OPERATIONS))


def lowest(family, op):
    return [spec for spec in space("0") if (spec.family, spec.op) == (family, op)]


ILLEGAL = [
    (ONE_SM, dict.fromkeys(("dtype_a", "dtype_b", "dtype_out"), "c64"), "complex types go with"),
    (FP8, {"no_source": False}, "only gemm has a `c`"),
    (FP8, {"dtype_out": "e4m3"}, "only the dsl family rounds to 8 bits"),
    (GROUPS, {"scheduler": "dynamic"}, "only the static tile scheduler"),
    (FP8_GROUPS, {"scale_block": None}, "takes the scales of groups"),
    (ANY_CLUSTER, {"scheduler": None}, "needs a static cluster"),
    (MXFP8, {"layout": "rr"}, "scales run along K"),
    (BLOCKS, {"dtype_a": "s8", "dtype_b": "s8"}, "multiplies FP8 only"),
    (BLOCKS, {"scheduler": "streamk"}, "stay in tensor memory"),
    (ONE_SM, {"tile": (128, 48, 64)}, "at least 32 columns"),
    (ONE_SM, {"tile": (128, 160, 64)}, "takes 64 columns a step"),
    (FP8, {"tile": (64, 96, 128)}, "takes 64 columns a step"),
    (ONE_SM, {"cluster": (1, 8, 1)}, "at most 4 blocks"),
    (ANY_CLUSTER, {"cluster": (2, 1, 1)}, "none to fall back to"),
    (ONE_SM, {"tile": (64, 32, 512)}, "at most 256 rows"),
    (TF32, {"layout": "rr"}, "transposed TF32"),
    (STREAM_K, {"tile": (256, 192, 64)}, "never splits"),
    (MXFP8, {"scheduler": "streamk", "tile": (128, 256, 128)}, "do not overlap"),
    (MXFP8, {"tile": (128, 128, 256)}, "128 bytes of K"),
    (BLOCKS, {"tile": (128, 256, 128)}, "one block wide"),
    (BLOCKS, {"scale_block": GROUPWISE}, "would spill"),
    (TWO_SMS, {"stages": 6}, "do not fit in shared memory"),
    (ONE_SM, {"tile": (128, 256, 128)}, "do not fit in shared memory"),
]


@pytest.mark.parametrize(("spec", "changes", "reason"), ILLEGAL, ids=[row[2] for row in ILLEGAL])
def test_each_rule_gives_its_reason(spec, changes, reason):
    assert why_illegal(spec) is None
    assert reason in why_illegal(replace(spec, **changes))


PRUNED = [
    (ANY_CLUSTER, {"dynamic_cluster": False}, "leave SMs idle"),
    (ANY_CLUSTER, {"schedule": "1sm", "tile": (128, 128, 64), "cluster": (2, 1, 1)}, "falls back"),
    (STREAM_K, {"tile": (256, 64, 64)}, "without stream-K"),
    (BLOCKS, {"scheduler": None}, "static scheduler spills"),
    (ONE_SM, {"no_source": True}, "serves the same products"),
    (FP8, {"layout": "cr"}, "seldom transposed"),
]


@pytest.mark.parametrize(("spec", "changes", "reason"), PRUNED, ids=[row[2] for row in PRUNED])
def test_pruning_gives_its_reason(spec, changes, reason):
    pruned = replace(spec, **changes)
    assert (why_illegal(pruned), why_pruned(spec)) == (None, None)
    assert reason in why_pruned(pruned)


@pytest.mark.parametrize("higher", ["1", "10", "100", "1000"])
def test_a_higher_level_adds_kernels(higher):
    assert set(space("0", "gemm")) < set(space(higher, "gemm"))


def test_the_whole_space_is_lazy_and_keeps_to_its_operations():
    first = islice(Manifest([100], ["grouped_gemm"], "max"), 50)
    assert [(spec.op, spec.is_blackwell) for spec in first] == [("grouped_gemm", True)] * 50


@pytest.mark.parametrize("family", FAMILIES)
def test_the_lowest_level_has_every_plain_and_microscaled_kind(family):
    assert {(s.dtype_a, s.layout, s.schedule) for s in lowest(family, "gemm")} == {
        *product((*HALF_TYPES, "tf32"), LAYOUTS, BLACKWELL_SCHEDULES),
        *product(("s8", "u8"), ["rc"], BLACKWELL_SCHEDULES),
    }
    scaled = lowest(family, "scaled_gemm")
    assert {(s.dtype_a, s.dtype_b) for s in scaled if s.scale_block is None} == set(SCALED_PAIRS)
    assert {format_of(s.dtype_a, s.scale_type) for s in scaled if s.scale_type} == set(FORMATS)


def test_our_kernel_is_enumerated_for_every_operation_that_tcgen05_can_do():
    ours = [spec for spec in space("0") if spec.family == "dsl"]
    with_groups = ("gemm", "gated_gemm", "gate_grad", "scaled_gemm")
    assert {spec.op for spec in ours} == {
        "activation_grad",
        "recomputing_gate_grad",
        *(prefix + op for prefix, op in product(("", "grouped_"), with_groups)),
    }
    assert {spec.op for spec in ours if spec.gathers} == {"grouped_gemm", "grouped_gated_gemm"}


def test_cutlass_is_enumerated_with_every_schedule_scheduler_and_kind_of_cluster():
    specs = (spec for spec in space("200", "gemm") if spec.family == "cutlass")
    assert {(s.schedule, s.scheduler, s.dynamic_cluster) for s in specs} == {
        *product(BLACKWELL_SCHEDULES, (None, *SCHEDULERS), [False]),
        *product(BLACKWELL_SCHEDULES, SCHEDULERS, [True]),
    }


def test_clusters_reach_sixteen_blocks_in_both_families():
    specs = space("1900", "grouped_gemm")
    assert {spec.family for spec in specs if spec.cluster_size == 16} == set(FAMILIES)


def test_the_default_set_is_small_and_worth_building():
    assert len(SHIPPED) <= 60
    assert {spec.name for spec in SHIPPED if why_illegal(spec) or why_pruned(spec)} == set()
    assert all(spec.scheduler != "streamk" for spec in SHIPPED)


def test_the_default_set_has_mxfp8_on_one_sm_without_a_source():
    assert MXFP8 in SHIPPED
    assert MXFP8.name == (
        "cutlass_sm100_scaled_gemm_e4m3_e4m3_bf16_rc_128x128x128_1x1x1_1sm_b1x1x32_e8m0_noc"
    )


def test_the_default_set_serves_gemm_under_a_margin_of_sms():
    static = (s for s in SHIPPED if s.op == "gemm" and s.scheduler is None and not s.no_source)
    assert {(s.dtype_a, s.dtype_out, s.layout) for s in static} == {
        *((half, half, layout) for half, layout in product(HALF_TYPES, LAYOUTS)),
        *product(HALF_TYPES, ["f32"], LAYOUTS),
        *(("tf32", "f32", "rc"), ("s8", "s32", "rc"), ("u8", "s32", "rc")),
    }


def test_the_default_set_serves_every_recipe_with_an_fp32_result():
    wide = (s for s in SHIPPED if s.op == "scaled_gemm" and s.dtype_out == "f32")
    assert {(s.dtype_a, s.dtype_b, s.scale_block, s.scale_type) for s in wide} == {
        *((*pair, None, None) for pair in SCALED_PAIRS),
        *product(FP8_TYPES, FP8_TYPES, (BLOCKWISE, GROUPWISE), [None]),
        *(
            (a, b, (1, 1, f.block), f.scale_type)
            for f in FORMATS
            for a, b in product(f.elements, repeat=2)
        ),
    }


def test_the_default_set_serves_groups_and_their_gradients():
    assert {(s.dtype_a, s.layout, s.scale_block) for s in SHIPPED if s.ragged} == {
        *product(HALF_TYPES, ("rc", "rr", "cr"), [None]),
        *product(FP8_TYPES[:1], ["rc"], (BLOCKWISE, GROUPWISE)),
    }


def test_every_kind_of_instance_names_a_template_of_its_header():
    for spec in (spec for spec in space("1") if spec.family == "cutlass"):
        header = emit.header_of(spec)
        template = emit.cutlass_source([spec]).split("tc::")[1].partition("<")[0]
        assert header in CUTLASS_BATCHING
        assert f" {template} " in (CSRC / header).read_text()


@pytest.mark.parametrize(
    ("spec", "ending"),
    [
        (replace(ONE_SM, stages=3), "<1, 1, 1>, tc::Sm100Schedule<1, tc::Static, false>, 3>)"),
        (ANY_CLUSTER, "<4, 4, 1>, tc::Sm100Schedule<2, tc::Dynamic, true>, 0>)"),
        (STREAM_K, "<2, 1, 1>, tc::Sm100Schedule<2, tc::StreamK, false>, 0>)"),
    ],
)
def test_an_instance_spells_its_schedule(spec, ending):
    assert emit.cutlass_source([spec]).rstrip().endswith(ending)
