"""Plans for drawn views, run from their launch arguments, give torch.matmul's values."""

from itertools import product

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.support.cases import integers
from tests.support.emulator.steps import extent, run_plan, view_of
from tests.support.plan_cases import A100, H100, SHIPPED, Case, kernel
from tests.support.reference import ACTIVATIONS
from torch_cutlass.catalog.manifest import PACKS
from torch_cutlass.planner.launcher.realignment import Realignment
from torch_cutlass.planner.planning import candidate_plans, make_plan
from torch_cutlass.planner.problem import Options

# Those of the loss take other operands, and are in test_loss.py.
OWN_PLANS = ("softmax_gemm", "limited_gemm", "heads_gemm")
OPERATIONS = [op for op in PACKS["gemm"] if not op.endswith(OWN_PLANS)]
HALVES = (torch.bfloat16, torch.float16)
DTYPES = (*HALVES, torch.float32, torch.float64, torch.int8, torch.uint8)
SIZES = st.sampled_from([8, 16, 1, 2, 3, 5, 17, 24] * 3 + [1, 0])
drawn = settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@st.composite
def tensors(draw, shape, dtype, writable=False):
    """Small integers in any layout, with NaN in the gaps between them."""
    order = list(range(len(shape)))
    style = draw(st.sampled_from(["packed", "transposed", "padded", "permuted", "wild"]))
    if style == "transposed" or (style == "padded" and draw(st.booleans())):
        order[-2:] = order[-2:][::-1]
    elif style in ("permuted", "wild"):
        order = draw(st.permutations(order))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 2])) if style == "wild" else 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
        if style == "padded":
            step += -step % 16
        elif style == "wild":
            step += draw(st.sampled_from([0, 0, 1, 16]))
            if not writable:
                strides[axis] = draw(st.sampled_from([strides[axis]] * 3 + [0, 1]))
        if shape[axis] == 1:
            strides[axis] = draw(st.sampled_from([strides[axis], 0, 1, 7]))
    offset = draw(st.sampled_from([16, 16, 16, 17, 20]))
    poison = torch.nan if dtype.is_floating_point else 99
    storage = torch.full((offset + extent(shape, strides) + 16,), poison, dtype=dtype)
    where = torch.arange(len(storage)).as_strided(shape, strides, offset)
    storage[where] = integers(*shape, dtype=dtype)
    return storage.as_strided(shape, strides, offset)


@st.composite
def broadcasting(draw, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[draw(st.sampled_from([0, 0, 1, len(shape)])) :]
    return [draw(st.sampled_from([size, size, 1])) for size in kept]


@st.composite
def cases(draw, operation, dtypes):
    torch.manual_seed(draw(st.integers(0, 1000)))
    dtype = draw(st.sampled_from(dtypes))
    m, n, k = draw(SIZES), draw(SIZES), draw(SIZES)
    batch = draw(st.lists(st.sampled_from([2, 3, 1] * 5 + [0]), max_size=3))
    a_shape = draw(st.sampled_from([[*draw(broadcasting(batch)), m, k]] * 5 + [[k]]))
    b_shape = [*draw(broadcasting(batch)), k, n]
    if operation == "gemm":
        b_shape = draw(st.sampled_from([b_shape] * 5 + [[k]]))
    found = {"a": draw(tensors(a_shape, dtype)), "b": draw(tensors(b_shape, dtype))}
    shape = list((torch.empty(a_shape) @ torch.empty(b_shape)).shape)
    case = Case(found, operation)

    if operation == "gemm":
        wide = torch.float32 if dtype in HALVES else dtype
        results = [dtype, wide] if dtype.is_floating_point else [torch.int32]
        case.out_dtype = draw(st.sampled_from(results))
        case.scalars = draw(st.sampled_from([{}, {"alpha": 2, "beta": -3}]))
        if draw(st.integers(0, 2)) == 0:
            found["out"] = draw(tensors(shape, case.out_dtype, writable=True))
            case.scalars = {"alpha": -2, "beta": draw(st.sampled_from([3, 0]))}
            return case
        addend_dtypes = st.sampled_from([dtype, case.out_dtype])
        if draw(st.booleans()):
            found["bias"] = draw(tensors([n if len(b_shape) > 1 else 1], draw(addend_dtypes)))
        if draw(st.booleans()):
            found["c"] = draw(tensors(draw(broadcasting(shape)), draw(addend_dtypes)))
    elif operation == "gated_gemm":
        found["b_up"] = draw(tensors(b_shape, dtype))
    else:
        for name in ("pre", "pre_up")[: 1 + operation.endswith("gate_grad")]:
            found[name] = draw(tensors(shape, dtype))
    case.saves_pre = operation in ("gemm", "gated_gemm") and draw(st.booleans())
    case.sums_rows = operation == "activation_grad" and draw(st.booleans())
    # A sum of rounded values is exact only if they are whole.
    is_whole = case.sums_rows or not dtype.is_floating_point or dtype == torch.float64
    case.activation = draw(st.sampled_from([None, "relu"] if is_whole else [None, *ACTIVATIONS]))
    return case


@pytest.mark.parametrize("operation", OPERATIONS)
@settings(drawn, max_examples=120)
@given(data=st.data())
def test_the_chosen_plan_is_exact(operation, data):
    case = data.draw(cases(operation, DTYPES if operation == "gemm" else DTYPES[:4]))
    dtype = case.tensors["a"].dtype
    gpu = data.draw(st.sampled_from([H100, H100, A100] if dtype.is_floating_point else [H100]))
    families = ["dsl"] if dtype in HALVES and gpu is H100 else []
    family = data.draw(st.sampled_from([None, "cutlass", *families]))
    flags = {name: data.draw(st.booleans()) for name in ("batch_invariant", "allow_tf32")}
    plan = case.plan(gpu=gpu, family=family, **flags)
    assert plan.family in (None, family or plan.family)
    case.check(plan)


KINDS = {
    **{f"dsl-{op}": (op, "dsl", op, "cooperative") for op in OPERATIONS},
    **{f"decode-{op}": (op, "dsl", op, "decode") for op in ("gemm", "gated_gemm")},
    "dsl-unfused": ("gated_gemm", "dsl", "gemm", "pingpong"),
    "cutlass": ("gemm", "cutlass", "gemm", "cooperative"),
}


@pytest.mark.parametrize(("operation", "family", "op", "schedule"), KINDS.values(), ids=KINDS)
@settings(drawn, max_examples=50)
@given(data=st.data())
def test_a_forced_kernel_takes_any_views(operation, family, op, schedule, data):
    case = data.draw(cases(operation, [torch.bfloat16]))
    assume(family == "dsl" or case.result_dtype == torch.bfloat16)
    layouts = ["rc", "rr"] if schedule == "decode" else ["rc", "rr", "cr", "cc"]
    spec = kernel(family, op, data.draw(st.sampled_from(layouts)), schedule)
    case.check(case.plan([spec], kernel=spec.name))


@pytest.mark.parametrize(("gpu", "family"), [(H100, "dsl"), (H100, "cutlass"), (A100, None)])
def test_every_mix_of_addends_and_result_types(gpu, family):
    for out_dtype, activation in product((torch.bfloat16, torch.float32), (None, "relu")):
        for dtypes in product(dict.fromkeys([None, torch.bfloat16, out_dtype]), repeat=2):
            found = {"a": integers(24, 16), "b": integers(16, 8)}
            for name, shape, dtype in zip(("bias", "c"), ([8], [24, 8]), dtypes, strict=True):
                found |= {name: integers(*shape, dtype=dtype)} if dtype else {}
            case = Case(found, "gemm", out_dtype, {"alpha": 2, "beta": -3}, activation)
            case.check(case.plan(gpu=gpu, family=family))


def test_every_shipped_kernel_can_be_forced_on_ragged_sizes():
    for spec in (spec for spec in SHIPPED if spec.op in OPERATIONS and not spec.is_extended):
        dtype, out_dtype = (getattr(torch, d.torch_name) for d in (spec.operand, spec.accumulator))
        # An SM80-style kernel takes multiples of its alignment.
        m, n, k = (size + -size % (spec.alignment or 1) for size in (19, 21, 37))
        shapes = {"a": (m, k), "b": (k, n), "b_up": (k, n), "pre": (m, n), "pre_up": (m, n)}
        extras = {
            "gated_gemm": ["b_up"],
            "activation_grad": ["pre"],
            "gate_grad": ["pre", "pre_up"],
            "recomputing_gate_grad": ["pre", "pre_up"],
        }
        names = ["a", "b", *extras.get(spec.op, [])]
        case = Case({name: integers(*shapes[name], dtype=dtype) for name in names}, spec.op)
        case.out_dtype = out_dtype if spec.operand.is_integer else dtype
        gpu = H100 if spec.arch == 90 else A100
        plan = case.plan([spec], gpu, kernel=spec.name, allow_tf32=True)
        assert plan.spec == spec
        case.check(plan)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int8])
def test_every_candidate_of_a_long_product_is_exact(dtype):
    out_dtype = {torch.bfloat16: torch.float32, torch.int8: torch.int32}.get(dtype, dtype)
    found = {"a": integers(5, 2049, dtype=dtype), "b": integers(7, 2049, dtype=dtype).T}
    found |= {"c": integers(5, 7, dtype=out_dtype), "bias": integers(7, dtype=dtype)}
    case = Case(found, out_dtype=out_dtype, scalars={"alpha": 2, "beta": 3}, activation="relu")
    candidates = list(candidate_plans(case.problem, SHIPPED, H100, Options(allow_tf32=True)))
    assert len({choice for choice, _ in candidates}) == len(candidates)
    assert any(choice.schedule.stream_k_workers > 1 for choice, _ in candidates)
    # Tiles make no difference to the emulator: one plan for each sequence of steps will do.
    distinct = {(plan.family, *map(str, plan.steps)): plan for _, plan in candidates}
    for plan in distinct.values():
        case.check(plan)


def test_a_gate_splits_both_of_its_products():
    shapes = {"a": (3, 1500), "b": (1500, 5), "b_up": (1500, 5)}
    found = {name: integers(*shape, dtype=torch.float64) for name, shape in shapes.items()}
    case = Case(found, "gated_gemm", activation="relu", saves_pre=True)
    plan = case.plan()
    assert plan.steps[-1].arguments.terms > 1
    case.check(plan)


def test_more_batches_than_one_grid_holds():
    found = {name: integers(70_000, 2, 2, dtype=torch.float64) for name in ("a", "b", "c")}
    case = Case(found)
    plan = case.plan()
    assert [step.arguments.batch for step in plan.steps] == [65_535, 4_465]
    case.check(plan)


def test_more_axes_than_one_copy_holds():
    a = integers(*[2] * 18).permute(*reversed(range(18)))
    case = Case({"a": a, "b": integers(2, 8)})
    plan = case.plan([kernel(layout="rr")])
    assert [step.entry for step in plan.steps] == ["copy"] * 4 + [plan.kernel]
    case.check(plan)


@settings(drawn, max_examples=60)
@given(st.lists(SIZES, max_size=4), st.sampled_from(DTYPES), st.data())
def test_realignment_pads_the_last_axis(shape, dtype, data):
    x = data.draw(tensors(shape, dtype))
    (result,) = run_plan(make_plan(Realignment(view_of("x", x)), [], H100, Options()), {"x": x})
    assert torch.equal(result, x)
    if shape and all(shape):
        row = shape[-1] + -shape[-1] % (16 // dtype.itemsize)
        assert result.stride() == torch.empty(*shape[:-1], row).stride()
