"""What nvcc makes of a sample of CUTLASS's Blackwell kernels, which are compiled, never run."""

import os
import re

import pytest

from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.codegen import emit
from torch_cutlass.codegen.jobs import GIB
from torch_cutlass.codegen.objects import Objects
from torch_cutlass.codegen.toolchain import BuildError, cuobjdump, cutlass_include, nvcc, run

# Each kernel, and the one MMA that it may issue.
MMAS = {
    "cutlass_sm100_gemm_bf16_rc_256x256x64_2x1x1_2sm": "UTCHMMA.2CTA",
    "cutlass_sm100_scaled_gemm_e4m3_e4m3_bf16_rc_128x128x128_1x1x1_1sm_b1x1x32_e8m0_noc": "UTCQMMA",
    "cutlass_sm100_grouped_scaled_gemm_e4m3_e4m3_bf16_rc_128x64x128_1x1x1_1sm_b1x1x128_noc": (
        "UTCQMMA"
    ),
}
SAMPLE = {spec.name: spec for spec in Manifest([100], include=list(MMAS))}


@pytest.fixture(scope="module", autouse=True)
def _needs_the_tools():
    try:
        nvcc(), cutlass_include(), cuobjdump()
    except BuildError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def functions():
    """The SASS of each function by its symbol. One unit parses CUTLASS's headers only once."""
    source = "\n".join(emit.cutlass_source([spec]) for spec in SAMPLE.values())
    objects = Objects()
    objects.add_cuda("a sample of CUTLASS's Blackwell kernels", source, [100], 6 * GIB)
    (path,) = objects.make()
    sass = run([cuobjdump(), "-sass", path], PATH=str(cuobjdump().parent))
    assert set(re.findall(r"code for (\w+)", sass)) == {"sm_100a"}
    return dict(text.split("\n", 1) for text in sass.split("Function : ")[1:])


def test_the_sample_is_shipped():
    assert set(SAMPLE) == set(MMAS)


@pytest.mark.parametrize("name", MMAS)
def test_a_kernel_uses_tensor_memory_and_tma_and_spills_nothing(name, functions):
    (sass,) = (text for symbol, text in functions.items() if name in symbol)
    assert set(re.findall(r"\b\w*MMA\b[.\w]*", sass)) == {MMAS[name]}
    assert {"LDTM", "UTMALDG", "UTMASTG"} <= set(re.findall(r"\w+", sass))
    # This copies scales into tensor memory.
    assert ("UTCCP" in sass) == bool(SAMPLE[name].scale_type)
    assert re.findall(r"\b(?:STL|LDL)\b", sass) == []


def test_no_kernel_spills():
    """TORCH_CUTLASS_TEST_ALL_SASS=1 checks a whole default build."""
    is_whole = os.environ.get("TORCH_CUTLASS_TEST_ALL_SASS")
    patterns = ["cutlass_*"] if is_whole else ["*_f32_*_gemv_*"]
    specs, objects = list(Manifest([100], include=patterns)), Objects()
    objects.add_kernels(specs)
    path = str(cuobjdump().parent)
    sass = "".join(run([cuobjdump(), "-sass", file], PATH=path) for file in objects.make())
    bodies = dict(text.split("\n", 1) for text in sass.split("Function : ")[1:])
    assert [spec.name for spec in specs if not any(spec.name in name for name in bodies)] == []
    assert [name for name, text in bodies.items() if re.search(r"\b(?:STL|LDL)\b", text)] == []
