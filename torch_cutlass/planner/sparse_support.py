"""Which kernels may run a sparse product, and why the others may not."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

from ..catalog.dtypes import DTYPES
from ..catalog.kinds import sparse
from ..catalog.kinds.sparse_rules import OP, promotes
from ..catalog.levels import Level
from ..catalog.narrow import SCALE_BLOCK
from ..catalog.spec import KernelSpec
from ..catalog.variants import HALF_SUMS
from .gpus import Gpu
from .interfaces import MAX_GRID_EXTENT
from .plan import PlanError
from .problem import Options
from .sparse_cost import cluster_tiles
from .support import runs_on, why_not_these_options

if TYPE_CHECKING:
    from .sparse import SparseProduct

ARCH = 90


def admit(
    problem: "SparseProduct", specs: Sequence[KernelSpec], gpu: Gpu, options: Options
) -> tuple[list[KernelSpec], dict[str, str]]:
    """The kernels that may run it, at least one, and the reason against each other sparse one."""
    admitted, rejected = [], {}
    for spec in (spec for spec in specs if spec.op == OP or spec.name == options.kernel):
        if reason := _why_not(spec, problem, gpu, options):
            rejected[spec.name] = reason
        else:
            admitted.append(spec)
    if options.kernel in rejected:
        raise PlanError(f"{OP}: kernel {options.kernel} cannot run: {rejected[options.kernel]}")
    if not admitted:
        raise PlanError(f"{OP}: {_what_is_missing(problem, gpu, options)}")
    return admitted, rejected


def _why_not(spec: KernelSpec, problem: "SparseProduct", gpu: Gpu, options: Options) -> str | None:
    if spec.op != OP:
        return f"it computes {spec.op}, not {OP}"
    if not runs_on(spec.arch, gpu):
        return f"it is built for sm_{spec.arch}, and the {gpu.name} is sm_{gpu.arch}"
    own = (spec.dtype_a, spec.dtype_b, spec.dtype_out)
    if tuple(DTYPES[name].storage for name in own) != problem.dtypes:
        return "it multiplies {} by {} into {}".format(*(DTYPES[name].torch_name for name in own))
    return (
        why_not_these_options(spec, options)
        or _why_not_this_rounding(spec, problem, options)
        or _why_no_launch(spec, problem, gpu, options)
    )


def _why_not_this_rounding(
    spec: KernelSpec, problem: "SparseProduct", options: Options
) -> str | None:
    if spec.dtype_a == "tf32" and not options.allow_tf32:
        return 'it rounds to TF32, which takes torch.set_float32_matmul_precision("high")'
    if spec.fast_accum and not problem.fast_accum:
        return "it keeps its sums in the tensor cores, which takes fast_accum=True"
    if options.kernel == spec.name:
        return None
    if HALF_SUMS in spec.traits:
        return "it sums in FP16, so it runs only when forced by name"
    rounds_otherwise = spec.fast_accum or (promotes(spec) and spec.tile[2] != SCALE_BLOCK)
    if options.batch_invariant and rounds_otherwise:
        return "batch_invariant keeps to kernels that round alike"
    return None


def _why_no_launch(
    spec: KernelSpec, problem: "SparseProduct", gpu: Gpu, options: Options
) -> str | None:
    if spec.cluster_size > gpu.sms - options.sm_margin or not gpu.holds(spec.cluster_size):
        return f"there is no room for its cluster of {spec.cluster_size} blocks"
    if spec.schedule != "plain":
        return None
    if options.sm_margin:
        return "it cannot leave SMs free"
    if cluster_tiles(spec, problem.sizes)[1] * spec.cluster[1] > MAX_GRID_EXTENT:
        return f"its grid has at most {MAX_GRID_EXTENT} tiles along N"
    return None


def _what_is_missing(problem: "SparseProduct", gpu: Gpu, options: Options) -> str:
    device = f"the {gpu.name} (sm_{gpu.arch})"
    if not runs_on(ARCH, gpu):
        return (
            f"there is no kernel for 2:4 sparsity on {device}; use an sm_{ARCH} GPU, or gemm on "
            "what decompress_2to4 returns"
        )
    if options.family == "dsl":
        return f"there is no dsl kernel for 2:4 sparsity on {device}; leave the family option unset"
    if problem.values.dtype.name == "f32" and not options.allow_tf32:
        return (
            "the sparse tensor cores round float32 to TF32, which takes "
            'torch.set_float32_matmul_precision("high")'
        )
    shipped = list(sparse.shipped(ARCH))
    buildable = chain(shipped, sparse.space(ARCH, Level.parse("0")))
    spec = next(spec for spec in buildable if not _why_not(spec, problem, gpu, options))
    only = "" if spec in shipped else f" --level 0 --include {spec.name}"
    types = "{} values, a {} b and a {} result".format(*(x.torch_name for x in problem.dtypes))
    return (
        f"no kernel for {types} is built for {device}; "
        f"run `torch-cutlass build --arch {ARCH} --op {OP}{only}`"
    )
