"""What the compilers make of a sample of the shipped kernels."""

import re

import pytest

from tests.support.compiled_kernels import dump, objects_of
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.spec import KernelSpec

SAMPLE = {
    spec.name: spec
    for spec in Manifest(
        include=[
            "cutlass_sm90_gemm_bf16_rc_128x256x64_2x1x1_cooperative",
            "dsl_sm90_gemm_bf16_rc_128x256x64_2x1x1_cooperative",
            "dsl_sm90_gemm_f16_cr_128x192x64_2x1x1_pingpong",
            "dsl_sm90_gemm_f16_cr_192x192x64_2x1x1_cooperative",
            "dsl_sm90_gemm_bf16_rc_8x64x128_1x1x1_decode",
            "dsl_sm90_gated_gemm_f16_rc_32x128x64_1x1x1_decode",
            "dsl_sm90_gated_gemm_bf16_rc_128x256x64_2x1x1_cooperative",
            "dsl_sm90_activation_grad_bf16_rr_128x256x64_2x1x1_cooperative",
            "dsl_sm90_gate_grad_bf16_rr_128x256x64_2x1x1_cooperative",
            "dsl_sm90_recomputing_gate_grad_bf16_rr_128x128x64_2x1x1_pingpong",
            "dsl_sm90_gated_gemm_bf16_rc_128x128x64_1x1x1_cooperative_extended",
            "dsl_sm90_scaled_gemm_e4m3_e4m3_bf16_rc_128x256x128_2x1x1_cooperative",
            "dsl_sm90_scaled_gemm_e4m3_e4m3_bf16_rc_256x128x128_1x2x1_cooperative_s3_b1x128x128",
            "dsl_sm90_scaled_gemm_s8_s8_f16_rc_128x256x128_2x1x1_cooperative",
            "dsl_sm90_scaled_gemm_e5m2_e4m3_f16_rc_32x64x128_1x1x1_decode_b1x1x128",
            "dsl_sm90_mixed_gemm_bf16_u4_bf16_rc_16x128x256_1x1x1_decode_b1x1x128",
            "dsl_sm90_gemm_bf16_rr_128x64x64_1x4x1_swapped",
            "dsl_sm90_gated_gemm_f16_rc_144x256x64_2x1x1_swapped",
            "dsl_sm90_grouped_gemm_bf16_cr_128x256x64_1x2x1_cooperative",
            "dsl_sm90_grouped_gated_gemm_bf16_rc_128x256x64_1x1x1_cooperative_gather",
            "dsl_sm90_grouped_gate_grad_bf16_rr_128x192x64_1x2x1_cooperative",
            "dsl_sm90_grouped_scaled_gemm_e4m3_e4m3_bf16_*_kblocks",
        ]
    )
}


@pytest.fixture(scope="module")
def objects():
    return objects_of(SAMPLE.values())


def test_the_sample_is_shipped():
    assert len(SAMPLE) == 23


def test_the_assembler_keeps_every_wgmma_of_a_step_in_many_pieces(tmp_path):
    spec = KernelSpec(
        "scaled_gemm", "dsl", 90, "e4m3", "e5m2", "bf16", "rc", (192, 80, 256), "pingpong"
    )
    sass = dump(objects_of([spec])[spec.name], tmp_path)
    # A tile's first step and its later ones; three strips; eight slices of K.
    assert sass.count("GMMA") == sass.count("QGMMA.64x80x32") == 2 * 3 * 8


@pytest.mark.parametrize("name", SAMPLE)
def test_a_kernel_uses_wgmma_and_tma_and_spills_nothing(name, objects, tmp_path):
    spec, sass = SAMPLE[name], dump(objects[name], tmp_path)
    columns = spec.tile[not spec.swaps_operands]
    columns = min(columns, 128) if spec.promotes else columns
    unit, depth = {"s8": ("I", 32), "bf16": ("H", 16), "f16": ("H", 16)}.get(
        spec.dtype_a, ("Q", 32)
    )
    widths = range(8, columns + 1, 8) if spec.schedule == "swapped" else [columns]
    assert set(re.findall(r"(\w)GMMA\.(\w+)", sass)) == {(unit, f"64x{x}x{depth}") for x in widths}
    assert "UTMALDG" in sass
    assert ("UTMASTG" in sass) == (spec.schedule != "decode")
    assert (".MULTICAST" in sass) == (spec.cluster_size > 1)
    assert re.findall(r"\b(?:STL|LDL|HMMA)\b", sass) == []
    # Where it cannot keep MMAs in flight, the assembler waits after each.
    assert sass.count("WARPGROUP.DEPBAR") <= sass.count("GMMA") // 2


def test_the_experts_widest_gate_gradient_spills_little_and_once_for_each_tile(tmp_path):
    """The narrower one, which is in the sample, spills nothing and is faster."""
    (spec,) = Manifest(include=["dsl_sm90_grouped_gate_grad_bf16_rr_128x256*"])
    sass = dump(objects_of([spec])[spec.name], tmp_path)
    assert sass.count("STL") <= 12
    assert "STL" not in sass[: sass.rindex("HGMMA")]


def innermost_loops(sass):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", sass)
    places, last = {int(address, 16): index for index, (address, _) in enumerate(lines)}, -1
    for end, (_, text) in enumerate(lines):
        target = re.match(r"BRA.* 0x(\w+)", text)
        start = places[int(target[1], 16)] if target else end
        if start < end:
            if start > last:
                yield [text for _, text in lines[start:end]]
            last = end


def overwritten_fragments(loop):
    """The instructions that write a register which a WGMMA in flight takes as its rows."""
    batches, found = [set()], []
    for text in 2 * loop:  # A batch stays in flight from one round to the next.
        if mma := re.match(r"HGMMA\S* R\d+, R(\d+)", text):
            batches[-1] |= {int(mma[1]) + word for word in range(4)}
            batches += [set()] * ("gsb0" in text)
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", text):
            batches = batches[-1 - int(wait[1]) :]
        elif write := re.match(r"(\S+) R(\d+),", text):
            words = 4 if ".128" in write[1] else 2 if re.search("64|WIDE", write[1]) else 1
            written = {int(write[2]) + word for word in range(words)}
            found += [text] * any(written & batch for batch in batches)
    return found


def test_the_walk_finds_a_fragment_that_the_next_round_overwrites():
    code = [
        "HFMA2.BF16_V2 R73, R1, R2, R3",
        "HGMMA.64x8x16.F32.BF16 R24, R72, gdesc[UR4], R24, gsb0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x{}",
    ]
    assert overwritten_fragments([text.format(1) for text in code]) == code[:1]
    assert overwritten_fragments([text.format(0) for text in code]) == []


def test_no_expanded_weight_is_overwritten_while_wgmma_reads_it(tmp_path):
    for name, path in objects_of(list(Manifest(include=["dsl_sm90_mixed_gemm_bf16_*"]))).items():
        loops = [x for x in innermost_loops(dump(path, tmp_path)) if "HGMMA" in "".join(x)]
        assert loops, name
        assert [text for loop in loops for text in overwritten_fragments(loop)] == [], name


@pytest.mark.parametrize("name", [name for name in SAMPLE if "scaled" in name or "mixed" in name])
def test_a_proxy_fence_keeps_tma_from_overwriting_what_is_still_read(name, objects, tmp_path):
    spec, sass = SAMPLE[name], dump(objects[name], tmp_path)
    letters = {"TRYWAIT": "w", "FENCE.VIEW": "f", "UBLKCP": "s", "UTMALDG": "t", "SYNCS.ARR": "a"}
    order = "".join(letters[found] for found in re.findall("|".join(letters), sass))
    if not spec.scale_block:
        # Math warps wait for the scales, read them, fence, and release the stage.
        assert re.search("wfa(?![st])", order)
    else:
        # A loader waits for the empty stage, fences, and announces its copy.
        assert "wfas" in order
        assert "was" not in order
    # Plain loads also read packed weights, and a persistent kernel's pieces of `c`.
    stages_c = "c" in spec.epilogue.ports and not spec.swaps_operands
    assert ("wfat" in order) == (spec.op == "mixed_gemm" or stages_c)
