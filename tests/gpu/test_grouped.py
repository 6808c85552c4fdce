"""`grouped_gemm` where only a GPU can go wrong: memory, bits and size."""

import pytest
import torch

from tests.support.capabilities import needs_kernel
from tests.support.cases import LAYOUTS, assert_exact, integers, normal, wide
from tests.support.grouped_op_cases import ScaledGrouped, ends_of, exact_case
from tests.support.reference import grouped_gemm as looped
from torch_cutlass import grouped_gemm, options

DECODE = {"sizes": (2, 0, 0, 1, 5, 0, 9, 1), "spare": 3, "n": 264, "k": 1024}
# More tiles than a GPU has SMs.
LARGE = {
    "sizes": (1500, 0, 1, 127, 2049, 700, 0, 3000),
    "spare": 300,
    "m": 520,
    "n": 1032,
    "k": 520,
}
TRAINED = [
    exact_case("m", "bias index"),
    exact_case("m", "gate index", **DECODE, dtype=torch.float16),
    exact_case("m", "bias", n=93, k=67),
    exact_case("n", ""),
    exact_case("k", "bias", layouts=("columns", "rows")),
]
PAST_32_BITS = (1 << 21) + 72  # Times 1,024.


@pytest.mark.parametrize(
    ("form", "extras"), [("m", "bias"), ("m", "bias index"), ("m", "gate"), ("n", ""), ("k", "")]
)
def test_many_waves_of_tiles_are_exact(form, extras):
    for b_layout in ("rows", "columns"):
        case = exact_case(form, extras, **LARGE, layouts=("rows", b_layout), dtype=torch.float16)
        case.assert_right(case.tensors("cuda"))


def test_many_waves_of_fp8_tiles_are_exact():
    for recipes in [("row", "row"), ("block", "block"), ("block", "group")]:
        case = ScaledGrouped(recipes, LARGE["sizes"], n=1040, k=528)
        tensors = case.tensors("cuda")
        assert_exact(grouped_gemm(**tensors), case.theirs(**tensors))


@pytest.mark.parametrize("case", TRAINED, ids=str)
def test_bad_offs_and_index_touch_nothing_outside(case):
    """Operands lie among NaN, and what the calls allocate among blocks that must not change."""
    tensors = {name: LAYOUTS["window"](x) for name, x in case.tensors("cuda").items()}
    tensors["offs"][::2] = torch.tensor([3, -(1 << 31), (1 << 31) - 1, 0])[
        : (len(case.sizes) + 1) // 2
    ]
    if "index" in tensors:
        tensors["index"][::3] *= -(1 << 40)
        tensors["index"][1::3] += len(tensors["a"])
    sizes = [512 << shift for shift in range(10) for _ in range(8)]
    blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in sizes]
    del blocks[::2]
    case.assert_right(tensors)
    assert (torch.cat(blocks) == 0xFF).all()


@pytest.mark.parametrize(("n", "k"), [(512, 2048), (203, 1152)], ids=["aligned", "ragged"])
def test_a_row_depends_on_nothing_but_its_expert(n, k):
    x, bias = normal(2048, k, device="cuda"), normal(4, n, device="cuda")
    b, b_up = (normal(4, n, k, device="cuda", scale=0.03).mT for _ in range(2))
    q, q_b = (y.to(torch.float8_e4m3fn) for y in (x, b * 32))
    scale_a = torch.rand(2048, k // 128, device="cuda") + 0.5
    scale_b = torch.rand(4, k // 128, -(-n // 128), device="cuda") + 0.5
    places = torch.arange(2048, device="cuda")
    layers = [
        lambda rows, offs: grouped_gemm(x[rows], b, offs, bias, activation="gelu"),
        lambda rows, offs: grouped_gemm(x, b, offs, index=places[rows], out_dtype=torch.float32),
        lambda rows, offs: grouped_gemm(x, b, offs, index=places[rows], b_up=b_up),
        lambda rows, offs: grouped_gemm(q[rows], q_b, offs, None, None, scale_a[rows], scale_b),
    ]
    offs = ends_of((700, 0, 3, 1345), "cuda")
    with options(batch_invariant=True):
        for number, layer in enumerate(layers):
            whole = layer(slice(None), offs)
            for m in (1, 8, 17, 65, 129, 1000):
                for start in (0, 699, 2048 - m):
                    rows = slice(start, start + m)
                    part = layer(rows, (offs - start).clamp(0, m))
                    assert torch.equal(part, whole[rows]), (number, m, start)


@pytest.mark.exclusive
@pytest.mark.parametrize(("k", "n"), [(1024, 136), (16, 1024)], ids=["a", "out"])
def test_rows_past_32_bits(k, n):
    m = PAST_32_BITS + 128
    a, b = integers(m, k, device="cuda"), integers(3, n, k, device="cuda").mT
    offs, last_ends = ends_of((m - 150, 100, 40), "cuda"), [50, 150, 190]
    expected = looped(wide(a[-200:]), wide(b), last_ends)
    out = grouped_gemm(a, b, offs)
    assert_exact(out[-200:], expected)
    weight_grads = looped(wide(a[-200:]).T, wide(out[-200:]), last_ends)
    assert_exact(grouped_gemm(a.T, out, offs)[1:], weight_grads[1:])
    index = torch.arange(m - 200, m, dtype=torch.int32, device="cuda")
    assert_exact(grouped_gemm(a, b, offs - (m - 200), index=index), expected)


@pytest.mark.exclusive
def test_weights_and_their_gradients_past_32_bits():
    groups, n, k = 1024, 2056, 1024
    weights = integers(groups, n, k, device="cuda")
    for rows in (4, 2000):
        a = integers(rows + 3, k, device="cuda")
        offs = ends_of((3, *(groups - 2) * (0,), rows), "cuda")
        out = grouped_gemm(a, weights.mT, offs)
        assert_exact(out[3:], (a[3:].double() @ weights[-1].double().T).cpu())
    del weights
    grads = grouped_gemm(out.sign().T, a, offs)
    assert_exact(grads[-1], (out[3:].sign().double().T @ a[3:].double()).cpu())
    assert not grads[-2].any()


@pytest.mark.parametrize("rows", [8, 200])
def test_tensors_at_the_start_of_an_allocation(rows):
    """TMA must touch nothing before a tensor, where there may be no memory."""
    offs = torch.tensor([3, rows], dtype=torch.int32, device="cuda")
    persistent = {"cluster": (1, 1, 1), "gathers": False, "dtype_a": "bf16", "layout": "rr"}
    spec = needs_kernel("our grouped kernel", family="dsl", op="grouped_gemm", **persistent)
    with options(family="dsl"):
        for width in (1 << 19, 3 << 18, 1 << 20):
            torch.cuda.empty_cache()
            x = torch.ones(rows, 8, dtype=torch.bfloat16, device="cuda")
            weight = torch.ones(2, 8, width, dtype=torch.bfloat16, device="cuda")
            with options(kernel=spec.name):
                out = grouped_gemm(x, weight, offs)
            assert (out == 8).all()
            sums = grouped_gemm(x.T, out, offs)
            assert [part.unique().item() for part in sums] == [8 * 3, 8 * (rows - 3)]
