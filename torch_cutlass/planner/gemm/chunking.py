"""The splits of K that a plan may make round a kernel: for a long sum, or to fill the GPU."""

from ...catalog.abi import MAX_GROUPS
from ...catalog.geometry import MAX_CLUSTER, geometry
from ...catalog.spec import KernelSpec
from ..cost.sm80 import copies_that_fit
from ..gpus import Gpu
from ..matrices import ceil_div, padded_length, round_up
from ..problem import Options
from ..schedules import Workload, invariant_split, tile_grid
from .long_sums import CHAIN_STEP, MOST_TURNS, Sums, longest_chain
from .matmul import Matmul
from .requirements import requirements
from .sequence import Chunks
from .split_k import MAX_SPLIT_BYTES

# Chunks that only fill the GPU are multiples of this: long enough to fill a pipeline.
K_CHUNK_STEP = 256
# Below this K, a split inside a cluster is always faster than one that needs a finish.
LEAST_K_PAST_CLUSTERS = 1 << 15
# Lengths that are tried in search of a short last chunk.
LENGTHS_TRIED = 32


def chain_limit(spec: KernelSpec, matmul: Matmul, gpu: Gpu, options: Options) -> int:
    """The most of K that one accumulator may sum. Under batch_invariant, as for one row."""
    (batch, m, n), k, grouping = matmul.shape, matmul.k, matmul.grouping
    if options.batch_invariant:
        batch = m = 1
    if not grouping:
        return longest_chain(spec, Sums(batch, m, n, k, matmul.problem.out_dtype), gpu)
    # As for one group alone, which may have all of a ragged K. The terms of all must fit at once.
    is_ragged_k = grouping.ragged == "k"
    rows = m if is_ragged_k else ceil_div(m, grouping.count)
    longest = longest_chain(spec, Sums(1, rows, n, k, matmul.problem.out_dtype), gpu)
    most = min(_room_for_terms(spec, matmul), MAX_GROUPS // grouping.count if is_ragged_k else k)
    if options.batch_invariant or most < 2:
        return k
    return max(longest, round_up(ceil_div(k, most), CHAIN_STEP))


def writes_terms(spec: KernelSpec) -> bool:
    """Whether the kernel can store the unrounded product of a chunk of K."""
    return spec.dense_op == "gemm" and requirements(spec).results[-1] == spec.accumulator


def splits_alike(spec: KernelSpec, matmul: Matmul, gpu: Gpu, options: Options, parts: int) -> bool:
    """Whether the kernel's own split under batch_invariant has that many parts."""
    return (
        parts == 1 or invariant_split(spec, matmul.shape[2], matmul.k, gpu, options, parts) >= parts
    )


def chunkings(
    spec: KernelSpec, matmul: Matmul, gpu: Gpu, options: Options, longest: int
) -> list[Chunks | None]:
    """None leaves all of K to the kernel, whose schedule must then keep to `longest`."""
    k, is_dsl = matmul.k, spec.family == "dsl"
    if longest == k and (matmul.grouping or (is_dsl and k < LEAST_K_PAST_CLUSTERS)):
        return [None]
    if not writes_terms(spec):
        return [] if spec.ragged == "k" else [None]
    parts = ceil_div(k, longest)
    even = round_up(ceil_div(k, parts), CHAIN_STEP)
    if matmul.grouping:
        return [Chunks(even)] if spec.ragged == "k" else [None, Chunks(even)]
    if options.batch_invariant:
        return [None if splits_alike(spec, matmul, gpu, options, parts) else Chunks(even)]

    most, fitting = _room_for_terms(spec, matmul), _fitting(spec, matmul, gpu)
    lengths = set()
    if parts > 1:
        if parts > most and not fitting and parts <= MOST_TURNS and not spec.uses_tma:
            return [Chunks(even, in_turn=True)]
        lengths = {even, _with_short_rest(k, even, -CHAIN_STEP, even // 2)}
    # The chunks of a batch are launches in turn, and so fill the GPU no better.
    if (
        matmul.shape[0] == 1
        and not matmul.scaling
        and (not is_dsl or parts > 1 or fitting > MAX_CLUSTER)
    ):
        for count in {min(fitting, most), min(2 * fitting, most)} if fitting > 1 else ():
            length = round_up(ceil_div(k, max(1, count)), K_CHUNK_STEP)
            if is_dsl and length <= longest:
                length = _with_short_rest(k, length, CHAIN_STEP, min(longest, length * 9 // 8))
            lengths |= {length} if length <= longest else set()
    # One length for each number of chunks, since that number names the choice.
    by_count = {ceil_div(k, length): length for length in sorted(lengths, reverse=True)}
    chunked = [Chunks(length) for count, length in by_count.items() if count > 1]
    return [None, *chunked] if parts <= (MAX_CLUSTER if is_dsl else 1) else [*chunked]


def _room_for_terms(spec: KernelSpec, matmul: Matmul) -> int:
    (batch, m, n), dtype, products = matmul.shape, spec.accumulator, len(matmul.operands) - 1
    return (MAX_SPLIT_BYTES - 1) // (products * batch * m * padded_length(n, dtype) * dtype.bytes)


def _fitting(spec: KernelSpec, matmul: Matmul, gpu: Gpu) -> int:
    """How many times over the GPU has room for all the tiles."""
    batch, m, n = matmul.shape
    if spec.family != "dsl":
        return copies_that_fit(spec, m, n, gpu) // batch
    blocks = 1 if spec.is_blackwell else geometry(spec).resident_blocks
    tiles = tile_grid(spec, Workload(batch, m, n, matmul.k, epilogue_bytes=4)).tiles
    return blocks * gpu.workers(spec.cluster_size) // tiles


def _with_short_rest(k: int, length: int, step: int, last: int) -> int:
    """The length up to `last` that leaves least of K over, since the rest runs on few SMs."""
    lengths = range(length, last + (1 if step > 0 else -1), step)[:LENGTHS_TRIED]
    return min(lengths, key=lambda each: k % each)
