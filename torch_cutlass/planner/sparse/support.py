"""Which kernels may run a sparse product, and why the others may not."""

from itertools import chain

from ...catalog.dtypes import DTYPES
from ...catalog.levels import Level
from ...catalog.quantized import SCALE_BLOCK
from ...catalog.sparse import kernels as sparse
from ...catalog.sparse.rules import OP, promotes
from ...catalog.spec import KernelSpec
from ..gemm.requirements import MAX_GRID_EXTENT
from ..gpus import Gpu
from ..problem import Options
from ..support import (
    NEEDS_FAST_ACCUM,
    OVERRUNS_MARGIN,
    ROUNDS_OTHERWISE,
    TF32_SWITCH,
    runs_on,
    why_not_these_options,
    why_not_this_gpu,
)
from .call import SparseCall
from .cost import cluster_tiles

ARCH = 90


def why_not(spec: KernelSpec, problem: SparseCall, gpu: Gpu, options: Options) -> str | None:
    if spec.op != OP:
        return f"it computes {spec.op}, not {OP}"
    if reason := why_not_this_gpu(spec, gpu):
        return reason
    own = (spec.dtype_a, spec.dtype_b, spec.dtype_out)
    if tuple(DTYPES[name].storage for name in own) != problem.dtypes:
        return "it multiplies {} by {} into {}".format(*(DTYPES[name].torch_name for name in own))
    return (
        why_not_these_options(spec, options)
        or _why_not_this_rounding(spec, problem, options)
        or _why_no_launch(spec, problem, gpu, options)
    )


def _why_not_this_rounding(spec: KernelSpec, problem: SparseCall, options: Options) -> str | None:
    if spec.fast_accum and not problem.fast_accum:
        return NEEDS_FAST_ACCUM
    rounds_otherwise = spec.fast_accum or (promotes(spec) and spec.tile[2] != SCALE_BLOCK)
    if options.batch_invariant and rounds_otherwise and options.kernel != spec.name:
        return ROUNDS_OTHERWISE
    return None


def _why_no_launch(spec: KernelSpec, problem: SparseCall, gpu: Gpu, options: Options) -> str | None:
    if spec.cluster_size > gpu.sms - options.sm_margin or not gpu.holds(spec.cluster_size):
        return f"there is no room for its cluster of {spec.cluster_size} blocks"
    if spec.schedule != "plain":
        return None
    if options.sm_margin:
        return OVERRUNS_MARGIN
    if cluster_tiles(spec, problem.sizes)[1] * spec.cluster[1] > MAX_GRID_EXTENT:
        return f"its grid has at most {MAX_GRID_EXTENT} tiles along N"
    return None


def what_is_missing(problem: SparseCall, gpu: Gpu, options: Options) -> str:
    device = gpu.description
    if not runs_on(ARCH, gpu):
        return (
            f"there is no kernel for 2:4 sparsity on {device}; use an sm_{ARCH} GPU, or gemm on "
            "what decompress_2to4 returns"
        )
    if options.family == "dsl":
        return f"there is no dsl kernel for 2:4 sparsity on {device}; leave the family option unset"
    if problem.values.dtype.name == "f32" and not options.allow_tf32:
        return f"the sparse tensor cores round float32 to TF32, which takes {TF32_SWITCH}"
    shipped = list(sparse.shipped(ARCH))
    buildable = chain(shipped, sparse.space(ARCH, Level.parse("0")))
    spec = next(spec for spec in buildable if not why_not(spec, problem, gpu, options))
    only = "" if spec in shipped else f" --level 0 --include {spec.name}"
    types = "{} values, a {} b and a {} result".format(*(x.torch_name for x in problem.dtypes))
    return (
        f"no kernel for {types} is built for {device}; "
        f"run `torch-cutlass build --arch {ARCH} --op {OP}{only}`"
    )
