"""The kernels' own index arithmetic, run on Python's ints."""

from collections import defaultdict
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.dsl.scheduler import Raster, StreamKSplit, TileScheduler, Triangle
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.problem import Options
from torch_cutlass.planner.schedules import Workload, schedules, tile_grid

COOPERATIVE = list(Manifest(include=["dsl*_bf16_*cooperative*"], exclude=["*grouped*"]))


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20), st.booleans(), st.integers(1, 25))
def test_the_raster_visits_each_tile_once(batch, tiles_m, tiles_n, along_m, swizzle):
    raster = Raster(tiles_m, tiles_n, along_m, swizzle)
    places = [raster.place(tile) for tile in range(batch * tiles_m * tiles_n)]
    assert sorted(places) == list(product(range(batch), range(tiles_m), range(tiles_n)))


def test_a_band_sweeps_out_and_the_next_sweeps_back():
    raster = Raster(tiles_m=2, tiles_n=3, along_m=True, swizzle=2)
    places = [raster.place(tile)[1:] for tile in range(6)]
    assert places == [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (0, 2)]


@given(st.integers(1, 40))
def test_a_triangle_has_each_tile_on_or_below_the_diagonal_once(side):
    triangle = Triangle(side)
    places = [triangle.place(*cell) for cell in product(*map(range, triangle.rectangle))]
    assert sorted(places) == [(row, column) for row in range(side) for column in range(row + 1)]


def check_coverage(split):
    """Returns the workspace slots in use."""
    parts = defaultdict(list)
    for worker in range(split.workers):
        scheduler = TileScheduler(split, worker)
        assert scheduler.work_tile(scheduler.length).steps == 0
        for work in map(scheduler.work_tile, range(scheduler.length)):
            assert work.steps > 0
            parts[work.tile].append((worker, work.first_step, work.steps))

    assert sorted(parts) == list(range(split.tiles))
    slots = []
    for tile, shares in parts.items():
        steps = [step for _, first, count in shares for step in range(first, first + count)]
        assert steps == list(range(split.k_steps))
        if len(shares) > 1:
            first, last = split.contributors(tile)
            assert [worker for worker, _, _ in shares] == list(range(first, last + 1))
            slots += [split.slot(worker, tile) for worker, _, _ in shares]
    assert len(set(slots)) == len(slots)
    return slots


@given(st.data(), st.integers(1, 40), st.integers(1, 30), st.integers(0, 90))
def test_workers_cover_each_k_step_of_each_tile_once(data, workers, k_steps, whole):
    shared = data.draw(st.integers(0 if whole else 1, workers))
    stream_k_workers = data.draw(st.integers(shared, min(workers, shared * k_steps)))
    check_coverage(StreamKSplit(whole + shared, k_steps, workers, whole, stream_k_workers))


@given(
    st.sampled_from(COOPERATIVE),
    st.integers(1, 3),
    *[st.integers(1, 6000)] * 3,
    st.sampled_from([0, 20, 131]),
)
def test_the_planners_schedules_cover_the_product_within_their_workspace(spec, b, m, n, k, margin):
    work = Workload(b, m, n, k, epilogue_bytes=2)
    grid = tile_grid(spec, work)
    slot_floats = spec.cluster_size * spec.tile[0] * spec.tile[1]
    for each in schedules(spec, work, GPUS["H100"], Options(sm_margin=margin)):
        if each.cluster_split > 1:
            assert each.workers == grid.tiles
            check_coverage(StreamKSplit(1, grid.k_steps, each.cluster_split, 0, each.cluster_split))
            continue
        split = StreamKSplit(
            grid.tiles, grid.k_steps, each.workers, each.whole_tiles, each.stream_k_workers
        )
        slots = check_coverage(split)
        assert (max(slots, default=-1) + 1) * slot_floats <= each.partial_floats < (64 << 20) // 4
        assert each.workers * spec.cluster_size <= 132 - margin
