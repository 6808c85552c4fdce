"""The splits of K that a plan may make round a kernel: for a long sum, or to fill the GPU."""

from ...catalog.abi import MAX_GROUPS
from ...catalog.geometry import MAX_CLUSTER, geometry
from ...catalog.spec import KernelSpec
from ..cost.sm80 import copies_that_fit
from ..gpus import Gpu
from ..matrices import ceil_div, padded_length, round_up
from ..problem import Options
from ..schedules import Workload, invariant_split, tile_grid
from ..tracing import least, most
from .long_sums import CHAIN_STEP, MOST_TURNS, Sums, longest_chain
from .matmul import Matmul
from .requirements import requirements
from .sequence import IN_TURN, Chunks
from .split_k import MAX_SPLIT_BYTES

# The rules that give a chunk's length: as long as accuracy allows, a little shorter so that little
# of K is left over, or so that the chunks fill the GPU so many times.
UNSPLIT, EVEN, SHORT_REST = "unsplit", "even", "short rest"
FILLING = {"one wave": 1, "two waves": 2}
RULES = (UNSPLIT, EVEN, SHORT_REST, *FILLING, IN_TURN)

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
    parts = least(_room_for_terms(spec, matmul), MAX_GROUPS // grouping.count if is_ragged_k else k)
    if options.batch_invariant or parts < 2:
        return k
    return most(longest, round_up(ceil_div(k, parts), CHAIN_STEP))


def writes_terms(spec: KernelSpec) -> bool:
    """Whether the kernel can store the unrounded product of a chunk of K."""
    is_plain = spec.dense_op == "gemm" and not spec.is_extended
    return is_plain and requirements(spec).results[-1] == spec.accumulator


def splits_alike(spec: KernelSpec, matmul: Matmul, gpu: Gpu, options: Options, parts: int) -> bool:
    """Whether the kernel's own split under batch_invariant has that many parts."""
    return (
        parts == 1 or invariant_split(spec, matmul.shape[2], matmul.k, gpu, options, parts) >= parts
    )


def chunkings(
    spec: KernelSpec,
    matmul: Matmul,
    gpu: Gpu,
    options: Options,
    longest: int,
    rules: tuple[str, ...] = RULES,
) -> list[Chunks | None]:
    """By these rules. None leaves all of K to the kernel, whose schedule must keep to `longest`."""
    k, is_dsl = matmul.k, spec.family == "dsl"
    unsplit: list[Chunks | None] = [None] if UNSPLIT in rules else []
    # A rule that is asked for alone was best for the size class, whose K may be longer.
    is_short = is_dsl and len(rules) > 1 and k < LEAST_K_PAST_CLUSTERS
    if longest == k and (matmul.grouping or is_short or rules == (UNSPLIT,)):
        return unsplit
    if not writes_terms(spec):
        return [] if spec.ragged == "k" else unsplit
    parts = ceil_div(k, longest)
    even = round_up(ceil_div(k, parts), CHAIN_STEP)
    evenly: list[Chunks | None] = [Chunks(even, EVEN)] if EVEN in rules else []
    if matmul.grouping:
        return evenly if spec.ragged == "k" else unsplit + evenly
    if options.batch_invariant:
        return unsplit if splits_alike(spec, matmul, gpu, options, parts) else evenly

    room, fitting = _room_for_terms(spec, matmul), _fitting(spec, matmul, gpu)
    if not spec.uses_tma and parts > 1 and parts > room and not fitting and parts <= MOST_TURNS:
        return [Chunks(even, IN_TURN)] if IN_TURN in rules else []
    lengths = {EVEN: even} if EVEN in rules and parts > 1 else {}
    if SHORT_REST in rules and parts > 1:
        lengths[SHORT_REST] = _with_short_rest(k, even, -CHAIN_STEP, even // 2)
    # The chunks of a batch are launches in turn, and so fill the GPU no better.
    can_fill = matmul.shape[0] == 1 and not matmul.scaling
    # A second wave would only shorten the small kernel's blocks.
    for rule, waves in list(FILLING.items())[: 1 if spec.schedule == "small" else None]:
        if rule in rules and can_fill and fitting > (MAX_CLUSTER if is_dsl and parts == 1 else 1):
            lengths[rule] = _filling(spec, k, least(waves * fitting, room), longest)
    found = [Chunks(length, rule) for rule, length in lengths.items() if 0 < length < k]
    if len(found) > 1:
        # The shortest for each number of chunks, since that number names the config.
        found = [*{ceil_div(k, x.length): x for x in sorted(found, reverse=True)}.values()]
    return [*(unsplit if parts <= (MAX_CLUSTER if is_dsl else 1) else ()), *found]


def _filling(spec: KernelSpec, k: int, count: int, longest: int) -> int:
    """The length that makes about so many chunks, or 0 if that is too long."""
    length = round_up(ceil_div(k, most(1, count)), K_CHUNK_STEP)
    if length > longest:
        return 0
    last = least(longest, length * 9 // 8)
    if spec.schedule == "small":  # It has no tile along K, so chunks need only start aligned.
        return _with_short_rest(k, length, spec.operand.tma_alignment, last)
    return _with_short_rest(k, length, CHAIN_STEP, last) if spec.family == "dsl" else length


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
    steps = (last - length) // step
    # Each is what is left, and then the number of steps.
    tries = (
        k % (length + least(i, steps) * step) * LENGTHS_TRIED + i for i in range(LENGTHS_TRIED)
    )
    return length + least(*tries) % LENGTHS_TRIED * step
