"""What the compiler makes of our Blackwell kernels, which are compiled, never run."""

import os
import re

import pytest

from tests.support.blackwell.samples import UNSHIPPED
from tests.support.compiled_kernels import dump, objects_of
from torch_cutlass.catalog.geometry import WARP_GROUP_THREADS, geometry
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.catalog.tensor_memory import tensor_memory

SHIPPED = list(Manifest([100], include=["dsl_*"]))
FEW = [
    "*_sm100_gemm_bf16_cr_256x256x64_*",
    "*_gemm_f16_rc_64x32x64_*",
    "*_gemm_tf32_tf32_f32_rr_*",
    "*_gemm_u8_u8_s32_rc_*",
    "*_sm100_gate_grad_bf16_*",
    "*_scaled_gemm_e4m3_rc_*",
    "*_bf16_rc_256x192x128_*_e8m0",
    "*_e2m1_bf16_rc_256x256x256_*_e4m3",
    "*_grouped_gemm_bf16_cr_*",
    "*_grouped_gemm_f16_rr_*_gather",
]
SAMPLE = list(Manifest([100], include=FEW, exclude=["cutlass_*"]))
SAMPLE += [spec for spec in UNSHIPPED if spec.cluster_size == 16]
CHECKED = SHIPPED + UNSHIPPED if os.environ.get("TORCH_CUTLASS_TEST_ALL_SASS") else SAMPLE


@pytest.fixture(scope="module")
def objects():
    return objects_of(CHECKED)


def test_the_sample_is_shipped():
    assert len(SAMPLE) == len(FEW) + 1


def test_every_kernel_fits_in_shared_and_tensor_memory():
    for spec in SHIPPED + UNSHIPPED:
        memory = tensor_memory(spec)
        assert why_illegal(spec) is None
        assert geometry(spec).smem_bytes <= 227 * 1024
        assert memory.allocated_columns in (32, 64, 128, 256, 512)
        used = memory.buffers * memory.buffer_columns + memory.scale_columns
        assert used <= memory.allocated_columns
        assert memory.buffers == 2 or used + memory.buffer_columns > 512


@pytest.mark.parametrize("spec", CHECKED, ids=lambda spec: spec.name)
def test_a_kernel_uses_tensor_memory_and_tma_and_spills_nothing(spec, objects, tmp_path):
    sass = dump(objects[spec.name], tmp_path)
    unit = {"s8": "I", "u8": "I", "e4m3": "Q", "e5m2": "Q", "e2m1": "O"}.get(spec.dtype_a, "H")
    suffixes = ".2CTA" * (spec.mma_blocks == 2) + ".4X" * (spec.scale_type == "e4m3")
    assert "code for sm_100a" in sass
    assert set(re.findall(r"\b\w*MMA\b[.\w]*", sass)) == {f"UTC{unit}MMA{suffixes}"}
    words = set(re.findall(r"\w+", sass))
    assert {"LDTM", "UTCBAR", "UTMALDG", "UTMASTG", "UGETNEXTWORKID"} <= words
    assert ("UTCCP" in words) == bool(spec.scale_type)
    assert bool(re.search(r"UTMALDG\S*MULTICAST", sass)) == (spec.cluster_size > spec.mma_blocks)
    assert not words & {"STL", "LDL"}

    # A warp group that asks for more registers than the others gave up would wait for ever.
    shape, usage = geometry(spec), dump(objects[spec.name], tmp_path, "-res-usage")
    asked = dict(re.findall(r"USETMAXREG\.(\w+)\S* (?:\w+, )?(0x\w+)", sass))
    at_launch, groups = int(re.search(r"REG:(\d+)", usage)[1]), shape.threads // WARP_GROUP_THREADS
    more, fewer = (int(asked.get(name, hex(at_launch)), 16) for name in ("TRY_ALLOC", "DEALLOC"))
    assert bool(asked) == (groups > 2)
    assert fewer <= at_launch <= more
    assert (
        shape.math_warp_groups * more + (groups - shape.math_warp_groups) * fewer
        <= groups * at_launch
    )
