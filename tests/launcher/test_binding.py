"""A new number of tokens is bound in the launcher, to just what the planner would make of it."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch

from tests.support.emulator.launcher import GPU, SPECS, Entry, launcher_fixture  # noqa: F401
from tests.support.reference import as_tuple
from tests.support.token_cases import empty, token_cases
from torch_cutlass import options
from torch_cutlass.catalog import abi
from torch_cutlass.planner.planning import candidate_plans, tuning_key
from torch_cutlass.planner.problem import Options
from torch_cutlass.runtime import choice_tables, dispatch, tuning
from torch_cutlass.runtime.explain import _bind, plan_of
from torch_cutlass.runtime.operators import OPERATORS

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

CASES = token_cases(1536, 2304)
# These cannot tell from one call which size counts tokens, so they are swept later.
UNCLEAR = ("fp8 weight gradient", "scores", "attention", "cached scores")


@pytest.fixture(autouse=True)
def sweeps(monkeypatch):
    monkeypatch.setattr(choice_tables, "SWEEP_SECONDS", 1e9)


@pytest.fixture
def misses():
    """Counts the calls that reach Python."""
    with patch.object(dispatch.TEACHER, "bind", wraps=dispatch.TEACHER.bind) as bind:
        yield bind


@pytest.fixture
def launches(launcher, monkeypatch):
    """Each launch's entry and arguments. No kernel runs."""
    seen = []

    def enter(name, address):
        seen.append((name, ctypes.string_at(address, abi.Header.from_address(address).size)))
        return 0

    monkeypatch.setattr(launcher, "callback", cache(lambda name: Entry(partial(enter, name))))
    return seen


def word(data, position):
    return int.from_bytes(data[position : position + 8], "little", signed=True)


def assert_planned(name, op, launches, *args, **keywords):
    """The launches have the bytes of the call's own plan, but for addresses."""
    launches.clear()
    results = as_tuple(() if (out := op(*args, **keywords)) is None else out)
    operator = OPERATORS[name]
    arguments = _bind(operator, args, keywords)
    plan = plan_of(operator, arguments, GPU.name)
    assert [(x.shape, x.stride()) for x in results] == [(x.shape, x.strides) for x in plan.results]
    assert [entry for entry, _ in launches] == [step.entry for step in plan.steps]

    tensors = [*zip(arguments, args, strict=False)]
    tensors += zip((x.name for x in plan.results), results, strict=True)
    bases = {source: x.data_ptr() for source, x in tensors if isinstance(x, torch.Tensor)}
    for (_, launched), step in zip(launches, plan.steps, strict=True):
        step.arguments.header.device = -1
        wanted = bytearray(step.arguments)
        for position, source in step.relocations:
            if not isinstance(arguments.get(source), int | float):
                base = word(launched, position) - word(wanted, position)
                assert bases.setdefault(source, base) == base
            wanted[position : position + 8] = launched[position : position + 8]
        assert launched == wanted
    return plan


def sizes(seed, count, largest=6000):
    rng = random.Random(seed)
    return [round(largest ** rng.random()) for _ in range(count)]


@pytest.mark.parametrize("case", CASES)
def test_new_sizes_get_their_own_plans_without_python(launcher, launches, misses, case):
    name, keywords, arguments = CASES[case]
    op = launcher.twin(name)
    for tokens in (300, *sizes(case, 25, 2000 if case in UNCLEAR else 6000)):
        assert_planned(name, op, launches, *arguments(tokens), **keywords)
    assert misses.call_count == 1 or case in UNCLEAR


@pytest.mark.parametrize(
    "chosen", [{"batch_invariant": True}, {"sm_margin": 20}, {"family": "cutlass"}], ids=str
)
@pytest.mark.parametrize("case", ["linear, gelu", "accumulation"])
def test_under_options(launcher, launches, case, chosen):
    name, keywords, arguments = CASES[case]
    op = launcher.twin(name)
    with options(**chosen):
        for tokens in sizes(case, 15):
            assert_planned(name, op, launches, *arguments(tokens), **keywords)


def test_long_sums_and_many_tokens(launcher, launches):
    op, out = launcher.twin("gemm_"), empty(64, 128, dtype=torch.float32)
    for tokens in sizes(0, 40, 1 << 21):
        assert_planned("gemm_", op, launches, out, empty(tokens, 64).T, empty(tokens, 128))


@pytest.mark.parametrize(
    ("case", "n", "k"), [("linear", 16, 32), ("linear", 16, 512), ("weight gradient", 8, 8)]
)
def test_a_small_weight_changes_kernels_without_python(launcher, launches, misses, case, n, k):
    name, _, arguments = token_cases(n, k)[case]
    op, counts = launcher.twin(name), (300, *sizes(2, 25, 1 << 17), 400_001)
    plans = [assert_planned(name, op, launches, *arguments(tokens)) for tokens in counts]
    assert len({plan.spec.schedule for plan in plans}) > 1
    assert misses.call_count == 1


def test_leading_axes_are_rows(launcher, launches, misses):
    op, weight, bias = launcher.twin("linear"), empty(512, 256), empty(512)
    for leading in ((2, 8), (4, 4), (16,), (), (1, 1), (3, 1, 50), (1, 700), (2, 3, 4, 5)):
        assert_planned("linear", op, launches, empty(*leading, 256), weight, bias)
    assert_planned("linear", op, launches, empty(9, 7, 256)[:, -1:], weight, bias)
    assert misses.call_count == 1
    # These are no evenly spaced rows, or meet a bias that tells the axes apart.
    assert_planned("linear", op, launches, empty(9, 7, 256)[:, :3], weight, bias)
    assert_planned("linear", op, launches, empty(9, 7, 256), weight, empty(7, 512))
    assert_planned("linear", op, launches, empty(9, 0, 256), weight, bias)


def test_a_size_that_is_seen_to_change_is_swept(launcher, launches, misses):
    op, weight = launcher.twin("gemm"), empty(512, 256)
    for tokens in (8 * size for size in sizes(1, 60, 1000)):
        op(weight, empty(tokens, 256).T)
    assert misses.call_count == choice_tables.SIZES_THAT_CHANGE


def test_each_weight_of_a_model_needs_python_once(launcher, launches, misses):
    op = launcher.twin("linear")
    weights = [empty(n, k) for n, k in ((512, 512), (128, 512), (1408, 512), (512, 1408))]
    for tokens in (300, *sizes(4, 20)):
        for count, weight in enumerate(weights, 1):
            op(empty(tokens, weight.shape[1]), weight)
            assert misses.call_count == (count if tokens == 300 else len(weights))


def test_attention_over_new_lengths_seldom_needs_python(launcher, launches, misses):
    op = launcher.twin("gemm")
    for length in range(256, 1024):
        op(empty(2, length, 64), empty(2, length, 64).mT)
    assert misses.call_count <= 20


def test_a_bad_call_is_refused_after_good_ones(launcher, launches):
    op, weight = launcher.twin("gemm"), empty(64, 32)
    op(empty(2, 5, 64), weight, None, empty(32))
    op(empty(10, 64), weight, None, empty(10, 32))
    with pytest.raises(RuntimeError, match=r"a has shape \(2, 5, 65\)"):
        op(empty(2, 5, 65), weight, None, empty(32))
    with pytest.raises(RuntimeError, match=r"c has shape \(10, 32\)"):
        op(empty(11, 64), weight, None, empty(10, 32))
    with pytest.raises(RuntimeError, match=r"c has shape \(10, 32\)"):
        op(empty(2, 5, 64), weight, None, empty(10, 32))


def test_a_tuned_entry_holds_for_its_own_sizes(launcher, launches):
    op, weight, linear = launcher.twin("linear"), empty(512, 256), OPERATORS["linear"]
    problem = linear.pose(_bind(linear, (empty(300, 256), weight), {}))
    *_, (config, worst) = candidate_plans(problem, list(SPECS.values()), GPU, Options())
    with tuning.applied({tuning_key(problem, Options()): config}):
        for leading in ((299,), (300,), (301,), (3, 100), (298,)):
            plan = assert_planned("linear", op, launches, empty(*leading, 256), weight)
            assert (plan.kernel == worst.kernel) == (leading in ((300,), (3, 100)))


def test_tables_are_bounded_and_are_taught_again(launcher, launches, monkeypatch):
    monkeypatch.setattr(choice_tables, "MAX_TABLE_BYTES", 60_000)
    monkeypatch.setattr(choice_tables, "SWEEP_SECONDS", -1)
    op, weight = launcher.twin("linear"), empty(512, 256)
    for tokens in sizes(2, 40):
        assert_planned("linear", op, launches, empty(tokens, 256), weight)
        assert sum(table.bytes for table in dispatch.TEACHER._tables.values()) <= 60_000


def test_values_on_one_weight_as_sizes_and_layouts_change(launcher):
    op, rng = launcher.twin("gemm"), random.Random(3)
    weight = torch.randint(-2, 3, (40, 24)).bfloat16()

    def check(tokens, offset, padding, is_transposed):
        shape = (40, tokens + padding) if is_transposed else (tokens, 40 + padding)
        x = torch.randint(-2, 3, (offset + shape[0] * shape[1],)).bfloat16()[offset:].view(shape)
        x = (x.T if is_transposed else x)[:tokens, :40]
        assert torch.equal(op(x, weight).double(), x.double() @ weight.double())

    draws = [
        (tokens, rng.choice((0, 0, 1, 8)), rng.choice((0, 0, 3, 8)), rng.random() < 0.3)
        for tokens in sizes(3, 80, 600)
    ]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda draw: check(*draw), draws))
