"""`options` blocks that overlap, end out of order, or share an object."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from torch_cutlass import options
from torch_cutlass.planner.problem import Options
from torch_cutlass.runtime import options as options_module
from torch_cutlass.runtime.options import current_options, is_batch_invariant

BLOCKS = ({"family": "dsl", "sm_margin": 4}, {"batch_invariant": True}, {"sm_margin": 8})


@pytest.fixture(autouse=True)
def _restored_options():
    with options():
        yield
    assert current_options() == Options()


@pytest.fixture(name="threads")
def threads_fixture():
    """Each runs a function on a thread of its own, and waits for it."""
    pools = [ThreadPoolExecutor(1) for _ in BLOCKS]
    yield [lambda *call, pool=pool: pool.submit(*call).result() for pool in pools]
    for pool in pools:
        pool.shutdown()


def held(changes):
    with options(**changes):
        yield


def merged(blocks):
    return Options(**{name: x for block in blocks for name, x in block.items()})


@pytest.mark.parametrize("order", list(permutations(range(len(BLOCKS)))), ids=str)
@pytest.mark.parametrize("place", ["one thread", "own threads", "ended by another"])
def test_a_block_takes_away_only_its_own_options(order, place, threads):
    starters = [threads[0]] * len(BLOCKS) if place == "one thread" else threads
    enders = starters[1:] + starters[:1] if place == "ended by another" else starters
    generators, still_open = [held(block) for block in BLOCKS], dict(enumerate(BLOCKS))
    for start, generator in zip(starters, generators, strict=True):
        start(next, generator)
    for index in order:
        assert current_options() == merged(still_open.values())
        assert is_batch_invariant() == (1 in still_open)
        enders[index](generators[index].close)
        del still_open[index]
    assert current_options() == Options()


def test_tasks_that_overlap():
    async def block(changes, steps):
        with options(**changes):
            for _ in range(steps):
                await asyncio.sleep(0)
            return current_options()

    async def all_blocks():
        return await asyncio.gather(*(block(x, 1 + 2 * i) for i, x in enumerate(BLOCKS)))

    assert asyncio.run(all_blocks()) == [merged(BLOCKS[i:]) for i in range(len(BLOCKS))]
    assert current_options() == Options()


def test_a_generator_that_is_dropped_ends_its_block():
    cycle = [held({"sm_margin": 4})]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    with options(family="dsl"):
        gc.collect()
        assert current_options() == Options(family="dsl")


def test_an_object_may_be_entered_again_and_inside_itself():
    margin = options(sm_margin=4)
    assert current_options() == Options(sm_margin=4)
    for family in ("dsl", "cutlass"):
        with options(family=family):
            with margin:
                with options(sm_margin=8):
                    with margin:
                        assert current_options() == Options(family=family, sm_margin=4)
                    assert current_options() == Options(family=family, sm_margin=8)
                assert current_options() == Options(family=family, sm_margin=4)
            assert current_options() == Options(family=family)
    assert current_options() == Options()


def test_threads_may_share_an_object(threads):
    shared = options(batch_invariant=True)
    for thread in threads:
        thread(shared.__enter__)
    for thread in threads:
        assert is_batch_invariant()
        thread(shared.__exit__, None, None, None)
    assert not is_batch_invariant()


def test_a_plain_call_ends_only_with_its_own_threads_block(threads):
    other = held({"family": "dsl", "sm_margin": 8})
    threads[0](next, other)
    options(sm_margin=4)
    with options(family="cutlass"):
        options(batch_invariant=True, sm_margin=2)
        assert current_options() == Options("cutlass", batch_invariant=True, sm_margin=2)
    assert current_options() == Options("dsl", sm_margin=4)
    threads[0](other.close)
    assert current_options() == Options(sm_margin=4)


def test_plain_calls_do_not_pile_up():
    options(family="dsl")
    for margin in range(200):
        options(sm_margin=margin)
    assert len(options_module._LAYERS._layers) < 10
    with options(sm_margin=0, family=None):
        pass
    assert current_options() == Options("dsl", sm_margin=199)


def test_racing_threads_always_see_what_they_asked_for():
    def sees_its_own(changes):
        for _ in range(300):
            with options(**changes):
                if not changes.items() <= vars(current_options()).items():
                    return False
        return True

    wishes = [{"family": "dsl"}, {"batch_invariant": True}, {"sm_margin": 8}] * 2
    with ThreadPoolExecutor(len(wishes)) as pool:
        assert all(pool.map(sees_its_own, wishes))
