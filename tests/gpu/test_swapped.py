"""Swapped kernels have a main loop for each width of tile, and `verify` meets only a few."""

from functools import partial

import pytest
import torch

from tests.support.capabilities import default_kernels
from tests.support.cases import integers, wide
from torch_cutlass import gated_gemm, gemm, mixed_gemm, options, pack_weight, scaled_gemm
from torch_cutlass.catalog.geometry import tile_tokens, token_step
from torch_cutlass.runtime import tuning
from torch_cutlass.testing.choices import choices_of
from torch_cutlass.testing.operands import torch_dtype

SPECS = [x for x in default_kernels() if x.schedule == "swapped"]
N, K = 328, 1152


def product_of(spec, m):
    """A call that takes the first rows of `a`, and the exact result for all rows."""
    dtype, out = torch_dtype(spec.dtype_a), torch_dtype(spec.dtype_out)
    a, b, up = (integers(*x, device="cuda") for x in ((m, K), (K, N), (K, N)))
    # Sparse, so that the sums are exact even where the tensor cores keep only 14 bits.
    a = (a * (torch.rand_like(a) < 1 / 16)).to(dtype)
    if spec.op == "mixed_gemm":
        codes = torch.randint(16, (K, N), device="cuda", dtype=torch.uint8)
        scales = 2 ** -torch.randint(3, (K // 128, N), device="cuda").to(dtype)
        packed = pack_weight(codes, scales, torch.full_like(scales, 7))
        weight = (wide(codes) - 7) * wide(scales).repeat_interleave(128, 0)
        return lambda rows: mixed_gemm(a[:rows], *packed), (wide(a) @ weight).to(out)
    b, up = (x.to(dtype) if spec.layout == "rr" else x.T.contiguous().to(dtype).T for x in (b, up))
    exact = wide(a) @ wide(b)
    if spec.op == "gated_gemm":
        exact = wide(exact.to(out)).relu() * wide((wide(a) @ wide(up)).to(out))
        return lambda rows: gated_gemm(a[:rows], b, up, activation="relu"), exact.to(out)
    if spec.op == "scaled_gemm":
        left, right = (2.0 ** torch.randint(3, x, device="cuda") for x in ((m, 1), (1, N)))
        call = partial(scaled_gemm, out_dtype=out, fast_accum=spec.fast_accum)
        exact = exact * wide(left) * wide(right)
        return lambda rows: call(a[:rows], b, left[:rows], right), exact.to(out)
    return lambda rows: gemm(a[:rows], b), exact.to(out)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_every_width_is_exact_under_every_schedule(spec):
    step, blocks, widths = token_step(spec), spec.cluster[0], set()
    call, exact = product_of(spec, spec.tile[0] * blocks)
    with options(kernel=spec.name):
        for width in range(step, spec.tile[0] + 1, step):
            m = width * blocks - width // step % 3
            key, configs = choices_of(partial(call, m))
            # One tile along M, and a third of the splits for each width.
            configs = [x for x in configs if x.schedule.swizzle == 1]
            for config in configs[width // step % min(3, len(configs)) :: 3]:
                with tuning.applied({key: config}):
                    assert torch.equal(call(m).cpu(), exact[:m].cpu()), (m, config)
                widths.add(tile_tokens(spec, m, 1))
    assert len(widths) == spec.tile[0] // step
