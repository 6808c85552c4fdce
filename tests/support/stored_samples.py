"""What the samples in tests/stored hold. They stand for users' files, so they never change.

When a format gets a new version, `python -m tests.support.stored_samples` writes the samples
that are missing. Keep the old ones, and their tests. pickles_1.pt holds MODULES with their stored
state_dicts, and layers and Sequentials of WEIGHT, UP and DOWN that `convert` has changed.
"""

import os
from dataclasses import replace

import torch

from tests.support import TESTS
from tests.support.upstream_packers import scrambled
from torch_cutlass import nn, pack_weight
from torch_cutlass.catalog import manifest
from torch_cutlass.catalog.quantized import PACKED_FORMAT_VERSION
from torch_cutlass.catalog.spec import KernelSpec
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.planning import Config
from torch_cutlass.planner.schedules import Schedule
from torch_cutlass.runtime import tuning, verify_results
from torch_cutlass.testing import report
from torch_cutlass.testing.results import Outcome, Result

STORED = TESTS / "stored"
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn

# By the name that each had when it was stored. Together they set every field.
_DENSE = KernelSpec("gemm", "dsl", 90, "bf16", "bf16", "bf16", "rc", (128, 256, 64), "cooperative")
_FP8 = replace(_DENSE, op="scaled_gemm", dtype_a="e4m3", dtype_b="e4m3", tile=(128, 128, 128))
_BLACKWELL = {"family": "cutlass", "arch": 100, "schedule": "1sm"}
SPECS = {
    "dsl_sm90_grouped_gemm_bf16_rc_128x256x64_1x1x1_cooperative_gather": replace(
        _DENSE, op="grouped_gemm", gathers=True
    ),
    "dsl_sm90_scaled_gemm_e4m3_e4m3_bf16_rc_128x128x128_2x1x1_cooperative_fast": replace(
        _FP8, cluster=(2, 1, 1), fast_accum=True
    ),
    "cutlass_sm100_scaled_gemm_e4m3_e4m3_bf16_rc_128x128x128_1x1x1_1sm_b1x1x32_e8m0_noc": replace(
        _FP8, **_BLACKWELL, scale_block=(1, 1, 32), scale_type="e8m0", no_source=True
    ),
    "cutlass_sm100_gemm_bf16_rc_128x256x64_2x1x1_1sm_dynamic_anycluster": replace(
        _DENSE, **_BLACKWELL, cluster=(2, 1, 1), scheduler="dynamic", dynamic_cluster=True
    ),
    "cutlass_sm80_complex_gemm_c64_rc_128x64x16_1x1x1_tensorop_"
    "s3_w32x32x16_i16x8x8_align1_3xtf32": KernelSpec(
        *("complex_gemm", "cutlass", 80, "c64", "c64", "c64", "rc", (128, 64, 16), "tensorop"),
        stages=3,
        warp_tile=(32, 32, 16),
        instruction=(16, 8, 8),
        alignment=1,
        traits=("3xtf32",),
    ),
}

# None of these is the planner's own pick.
WINNERS = {
    "gemm 1x4096x4096x4096 a=bf16:r b=bf16:c bias=bf16:r out=bf16:r gelu": Config(
        "dsl_sm90_gemm_bf16_rc_128x128x64_2x1x1_pingpong", Schedule(66, True, 16, 512)
    ),
    "gemm 1x8x4096x4096 a=bf16:r b=bf16:c out=bf16:r": Config(
        "dsl_sm90_gemm_bf16_rc_8x64x128_1x1x1_decode", Schedule(64, cluster_split=2)
    ),
    "scaled_gemm 1x4096x4096x4096 a=e4m3:r b=e4m3:c out=bf16:r "
    "scale_a=f32:4096x1:strided scale_b=f32:1x4096:r": Config(
        "cutlass_sm90_scaled_gemm_e4m3_e4m3_bf16_rc_128x128x128_2x1x1_cooperative",
        Schedule(66, False, 8, 512),
    ),
    "grouped_gemm 1x4096x1024x1024 a=bf16:r b=bf16:c out=bf16:r ragged_m=8": Config(
        "dsl_sm90_grouped_gemm_bf16_rc_128x128x64_1x1x1_cooperative", Schedule(132, False, 12, 288)
    ),
}

BUILD = "0123456789abcdef0123-fedcba9876543210fedc"
PASSES = "dsl_sm100_gemm_bf16_rc_128x128x64_1x1x1_1sm"
FAILS = "cutlass_sm100_gemm_bf16_rc_64x64x64_1x1x1_1sm_dynamic"
UNTRIED = "dsl_sm100_gemm_f16_rc_128x128x64_1x1x1_1sm"
FAULT = "gemm(a, b) at 9x11x13: 1 element wrong"

K, N = 256, 16


def integers(*shape, seed):
    """From -7 to 7. With 7 as the largest, FP8 holds them exactly."""
    values = scrambled(*shape, below=15, seed=seed) - 7.0
    values[..., ::128] = 7
    return values


def powers_of_two(*shape):
    return 2.0 ** -scrambled(*shape, below=3, seed=5)


def narrow_weight(dtype, group, has_zeros):
    """`pack_weight`'s arguments. K ends inside a packed block."""
    k = K - 32
    q = integers(k, N, seed=1) + 7 * (dtype == torch.uint8)
    shape = (k // (group or k), N)
    zeros = scrambled(*shape, below=8, seed=2).to(BF16) if has_zeros else None
    return q.to(dtype), powers_of_two(*shape).to(BF16), zeros


def meaning(q, scales, zeros):
    zeros = torch.full_like(scales, 8 * (q.dtype == torch.uint8)) if zeros is None else zeros
    scales, zeros = (x.double().repeat_interleave(len(q) // len(x), 0) for x in (scales, zeros))
    return (q.double() - zeros) * scales


NARROW_WEIGHTS = {
    "u4": narrow_weight(torch.uint8, 32, False),
    "u4 with zeros": narrow_weight(torch.uint8, 32, True),
    "s8": narrow_weight(torch.int8, None, False),
    "e4m3": narrow_weight(E4M3, 32, False),
    "e5m2": narrow_weight(torch.float8_e5m2, None, False),
}

ORDER = scrambled(K - 32, below=10007, seed=3).argsort(stable=True)
BIAS = integers(N, seed=4)
WEIGHT = integers(N, K, seed=6) * powers_of_two(2).repeat_interleave(128) * powers_of_two(N, 1)
UP, GATE, DOWN = (integers(3, 8, 8, seed=7) / 8).unbind()
GATE_UP, DOWNS = integers(2, 16, 8, seed=8) / 8, integers(2, 8, 8, seed=9) / 8

# An empty module for each stored state_dict.
MODULES = {
    "Linear": lambda: nn.Linear(K, N, dtype=BF16),
    "Float8Linear": lambda: nn.Float8Linear(K, N, dtype=BF16),
    "Float8InferenceLinear by rows": lambda: nn.Float8InferenceLinear(K, N, dtype=BF16),
    "Float8InferenceLinear by blocks": lambda: nn.Float8InferenceLinear(
        K, N, dtype=BF16, recipe="block"
    ),
    "Int4Linear": lambda: nn.Int4Linear(K - 32, N, dtype=BF16, group_size=32, act_order=True),
    "Int4Linear of 8 bits": lambda: nn.Int4Linear(
        K - 32, N, dtype=BF16, group_size=-1, zero_points=False, bits=8
    ),
    "MLP": lambda: nn.MLP(8, 8),
    "GatedMLP": lambda: nn.GatedMLP(8, 8),
    "Experts": lambda: nn.Experts(2, 8, 8),
}


def _write_state_dicts(path):
    def packed(name):
        weight, *others = pack_weight(*NARROW_WEIGHTS[name])
        parts = zip(("weight", "scales", "zeros"), (weight.flatten(2), *others), strict=True)
        return {key: x for key, x in parts if x is not None} | {"bias": BIAS}

    projections = {"up_proj.weight": UP, "down_proj.weight": DOWN}
    contents = {
        "Int4Linear": packed("u4 with zeros") | {"input_order": ORDER},
        "Int4Linear of 8 bits": packed("s8"),
        "MLP": projections | {"up_proj.bias": BIAS[:8], "down_proj.bias": BIAS[8:]},
        "GatedMLP": projections | {"gate_proj.weight": GATE},
        "Experts": {"gate_up_proj": GATE_UP, "down_proj": DOWNS},
    }
    modules = {name: make() for name, make in MODULES.items()}
    for name, module in modules.items():
        module.load_state_dict(contents.get(name, {"weight": WEIGHT, "bias": BIAS}), strict=False)
    torch.save({name: module.state_dict() for name, module in modules.items()}, path)


def _write_results(path):
    os.environ["TORCH_CUTLASS_VERIFIED"] = str(path)
    verify_results.save("B200", BUILD, PASSES, True)
    verify_results.save("B200", BUILD, FAILS, False)
    verify_results.save("B200", "an-earlier-build", UNTRIED, True)


def write_report(path):
    results = [
        Result(PASSES, BUILD, Outcome.PASSED),
        Result(FAILS, BUILD, Outcome.FAILED, [FAULT]),
    ]
    settings = {"repeat": 1, "time_limit": 60, "jobs": 1}
    report.write_report(path, GPUS["B200"], settings, [PASSES, FAILS, UNTRIED], results)


WRITERS = {
    f"tuning_{tuning.FORMAT_VERSION}.json": lambda path: tuning.save("H200", WINNERS, path),
    f"verified_{verify_results.FORMAT_VERSION}.json": _write_results,
    f"report_{report.FORMAT_VERSION}.json": write_report,
    f"manifest_{manifest.FORMAT_VERSION}.json": lambda path: path.write_text(
        manifest.dump_specs(SPECS.values())
    ),
    f"packed_weights_{PACKED_FORMAT_VERSION}.pt": lambda path: torch.save(
        {name: pack_weight(*parts) for name, parts in NARROW_WEIGHTS.items()}, path
    ),
    f"state_dicts_{PACKED_FORMAT_VERSION}.pt": _write_state_dicts,
}

if __name__ == "__main__":
    for name, write in WRITERS.items():
        if not (STORED / name).exists():
            write(STORED / name)
            (STORED / f"{name}.lock").unlink(missing_ok=True)
