"""The values that the source of dsl/epilogue/ computes, when it is interpreted on the CPU."""

from functools import cache, partial

import pytest
import torch

from tests.support import plan_calls
from tests.support.emulator.steps import dtype_of, run_plan, view_of
from tests.support.epilogues.graphs import SEEDS, random_epilogue
from tests.support.epilogues.reference import HALVES
from tests.support.epilogues.samples import Sample, dtype_for, kernel, random_call
from tests.support.epilogues.warps import Warps
from torch_cutlass.catalog.epilogues.activations import CODES, FORMULAS
from torch_cutlass.catalog.epilogues.stages import stages
from torch_cutlass.catalog.geometry import geometry
from torch_cutlass.catalog.operations import OPERATIONS
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.planning import make_plan
from torch_cutlass.planner.problem import Options, Problem

# The schedule, the rows, and the columns of each product.
TILES = {
    "one strip of 32": ("cooperative", 128, 64),
    "one strip of 16": ("cooperative", 64, 48),
    "two strips of 32": ("pingpong", 128, 64),
    "two strips of 16": ("cooperative", 256, 16),
    "widest": ("cooperative", 128, 256),
    "decode": ("decode", 16, 64),
    "swapped": ("swapped", 48, 64),
    "swapped, two strips": ("swapped", 144, 256),
    "blackwell": ("1sm", 64, 64),
}
STAGED = list(TILES)[:4]
DIRECT = ("decode", "swapped", "swapped, two strips")
BARE = ("bias", "c", "pre")
SCALED = {"alpha": 0.5, "beta": -1.5}


@cache
def warps():
    return Warps()


def run(op, tile, dtype="bf16", *, aligned=True, batch=(), interpreter=None, **call):
    """On two tiles side by side, with ragged edges. Returns the counts of what the warps did."""
    epilogue = OPERATIONS[op].epilogue if isinstance(op, str) else op
    schedule, rows, columns = TILES[tile]
    spec = kernel(op, schedule, f"{rows}x{columns * epilogue.products}", dtype)
    assert why_illegal(spec) is None
    n = 2 * columns - 16 * (columns > 16) if aligned else 2 * columns - 5 - epilogue.has_pairs
    shape = (*batch, rows - 11 if aligned else rows * 3 // 4 - 3, n)
    sample = Sample(epilogue, shape, dtype=HALVES[dtype], operation=spec.op, **call)
    plan = make_plan(
        sample.problem, [spec], GPUS["B200" if spec.is_blackwell else "H100"], Options()
    )
    with (interpreter := interpreter or warps()).in_the_emulator():
        sample.check_plan(plan)
    return interpreter.counts


def test_the_tiles_are_what_their_names_say():
    shapes = [geometry(kernel("gemm", x, f"{m}x{n}")) for x, m, n in TILES.values()]
    found = [(shape.mma_rows // 64, shape.chunk_columns) for shape in shapes[:4]]
    assert found == [(1, 32), (1, 16), (2, 32), (2, 16)]


@pytest.mark.parametrize("tile", TILES)
class TestLinear:
    @pytest.mark.parametrize("absent", [BARE, BARE[1:]])
    def test_a_plain_result_leaves_in_strips(self, tile, absent):
        counts = run("gemm", tile, absent=absent)
        assert not counts["deferred chunks"]
        assert bool(counts["global stores"]) == (tile in DIRECT)
        assert counts["boxes of 128 bytes"] or tile == "decode" or TILES[tile][2] < 64

    def test_an_activation_is_deferred_where_registers_allow(self, tile):
        counts = run("gemm", tile, "f16", absent=("c",), activation="gelu", scalars=SCALED)
        assert bool(counts["deferred chunks"]) == (TILES[tile][0] == "cooperative")

    @pytest.mark.parametrize("result", [None, torch.float32])
    @pytest.mark.parametrize("aligned", [True, False])
    def test_every_port(self, tile, result, aligned):
        call = {"activation": "relu", "scalars": SCALED, "result": result}
        counts = run("gemm", tile, aligned=aligned, **call)
        assert bool(counts["global stores"]) == (tile in DIRECT or not aligned)


def test_a_long_k_hides_a_plain_result():
    assert run("gemm", STAGED[0], absent=BARE, k=256)["deferred chunks"]


@pytest.mark.parametrize("activation", CODES)
@pytest.mark.parametrize("result", [torch.bfloat16, torch.float16, torch.float32])
def test_activations(activation, result):
    dtype = "f16" if result == torch.float16 else "bf16"
    run("gemm", "decode", dtype, absent=BARE, activation=activation, result=result, batch=(8,))


@pytest.mark.parametrize(
    "op", ["gated_gemm", "activation_grad", "gate_grad", "recomputing_gate_grad"]
)
@pytest.mark.parametrize(("index", "activation"), list(enumerate(FORMULAS)))
def test_gates_and_gradients(op, index, activation):
    optional = tuple(x.name for x in OPERATIONS[op].epilogue.outputs if x.is_optional)
    call = {"activation": activation, "absent": optional * (index == 2)}
    run(op, STAGED[index % 4], aligned=index % 2 == 0, **call)
    run(op, "decode", "f16", aligned=index % 2 == 1, batch=(2,), **call)
    run(op, "swapped", aligned=index % 2 == 1, batch=(2,), **call)


@pytest.mark.parametrize("tile", [STAGED[2], "swapped", "decode", "blackwell"])
@pytest.mark.parametrize("absent", [("bias",), ("bias_up",), ("bias", "bias_up")], ids=" ".join)
def test_a_gate_may_lack_either_bias(tile, absent):
    counts = run("gated_gemm", tile, activation="silu", absent=absent)
    assert bool(counts["boxes of 128 bytes"]) or tile != "swapped"


@pytest.mark.parametrize("op", ["activation_grad", "gate_grad"])
def test_inputs_arrive_for_a_tile_that_is_partly_deferred(op):
    counts = run(op, "widest", activation="silu")
    assert 0 < counts["deferred chunks"] < geometry(kernel(op, "cooperative", "128x256")).chunks


@pytest.mark.parametrize("tile", ["128x256", "128x192"])
def test_the_experts_gate_gradient_keeps_to_each_groups_rows(tile):
    call = plan_calls.gate_grad([21, 21, 170, 173], 180, 264, 16)
    with warps().in_the_emulator():
        call.check(call.plan([kernel("grouped_gate_grad", "cooperative", tile)]))


@pytest.mark.parametrize("out", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("schedule", ["cooperative", "decode"])
def test_quantized_products(schedule, out):
    call = plan_calls.scaled(21, 72, 32, bias=torch.float32, out_dtype=out)
    types = ("e4m3", "e4m3", "e4m3" if out.itemsize == 1 else "bf16")
    spec = kernel("scaled_gemm", schedule, "32x64" if schedule == "decode" else "64x64", types)
    with warps().in_the_emulator():
        call.check(call.plan([spec]))


@pytest.mark.parametrize("n", [72, 75])
def test_integer_sums_wrap(n):
    a, b = torch.randint(-128, 128, (2, n, 32), dtype=torch.int8)
    c, bias = (torch.randint(-(2**31), 2**31, x, dtype=torch.int32) for x in ((n, n), (n,)))
    tensors = {"a": a, "b": b.T, "c": c, "bias": bias}
    left, right, *addends = (view_of(*each) for each in tensors.items())
    inputs = {view.buffer: view for view in addends}
    problem = Problem("gemm", left, right, dtype_of(c.dtype), inputs=inputs, has_scalars=True)
    spec = kernel("gemm", "cooperative", "64x64", "s8")
    with warps().in_the_emulator():
        plan = make_plan(problem, [spec], GPUS["H100"], Options())
        (found,) = run_plan(plan, tensors, {"alpha": 3, "beta": -5})
    assert found.equal((3 * a.long() @ b.T.long() - 5 * c.long() + bias).int())


def run_random(seed, tile, **call):
    return run(random_epilogue(seed), tile, dtype_for(seed), **random_call(seed), **call)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_epilogues(seed):
    run_random(seed, STAGED[seed % 4])
    run_random(
        seed, STAGED[(seed + 1 + seed // 4 % 3) % 4], aligned=False, batch=(2,) * (seed % 7 == 0)
    )
    run_random(seed, DIRECT[seed // 2 % 2], aligned=seed % 2 == 0, batch=(2,))


@pytest.fixture
def wide_chunks(monkeypatch):
    """The random epilogues have too many ports for the registers, which do not count here."""
    monkeypatch.setattr(f"{geometry.__module__}._fits_wide_chunks", lambda spec, shape: True)
    monkeypatch.setattr(f"{geometry.__module__}._least_staging", lambda spec: 8192)
    geometry.cache_clear()
    yield
    geometry.cache_clear()


@pytest.mark.usefixtures("wide_chunks")
@pytest.mark.parametrize(
    "seed", [x for x in SEEDS if not stages(random_epilogue(x)).can_defer][:16]
)
def test_chunks_of_64_columns(seed):
    assert geometry(kernel(random_epilogue(seed), "pingpong", "64x128")).chunk_columns == 64
    run_random(seed, STAGED[seed % 2 * 2], aligned=seed % 3 > 0)


def smooth(result):
    return [
        partial(run, "gemm", "decode", absent=BARE, activation="gelu", result=result, batch=(8,))
    ]


def randoms(tile, **call):
    return [partial(run_random, seed, tile, **call) for seed in range(8)]


# The right text, the wrong one, and runs of which one must notice.
FAULTS = {
    "short fit": ("-4.600658417e-01", "-4.610658417e-01", smooth(None)),
    "long fit": ("-4.591388702e-01", "-4.591588702e-01", smooth(torch.float32)),
    "rows": ("[upper, upper, lower, lower]", "[upper, lower, upper, lower]", randoms(STAGED[2])),
    "swizzle": ("& (row_bytes - 16))", "& (row_bytes - 32))", randoms(STAGED[0])),
    "edge": ("rows_left > i // 2 % 2 * 8", "rows_left >= i // 2 % 2 * 8", randoms(STAGED[1])),
    "phase": ("(self._slots.bit_length() - 1)", "self._slots.bit_length()", randoms(STAGED[2])),
    "buffer": ("ptx.wait_for_stores(1)", "ptx.wait_for_stores(2)", randoms(STAGED[0])),
    "pairs": ("values[:: len(values) // 2]", "values[:2][::-1]", randoms("decode")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_seen(fault):
    right, wrong, runs = FAULTS[fault]
    faulty = Warps([(right, wrong)])
    with pytest.raises(AssertionError, match=r"are wrong|wrong phase"):
        [each(interpreter=faulty) for each in runs]


@pytest.mark.parametrize("op", ["softmax_gemm", "biased_softmax_gemm", "capped_softmax_gemm"])
def test_the_terms_of_a_softmax(op):
    call = {"result": torch.float32, "positive": ("scale",)}
    run(op, "two strips of 32", **call)
    run(op, "one strip of 32", aligned=False, absent=("out", "total"), **call)
