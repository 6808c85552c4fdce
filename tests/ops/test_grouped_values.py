"""`grouped_gemm` and its gradients against a loop over the groups."""

from dataclasses import replace
from functools import partial
from itertools import cycle, product

import pytest
import torch

from tests.support.cases import LAYOUTS, assert_as_accurate, assert_exact, integers, normal
from tests.support.grouped_op_cases import (
    EXTRAS,
    FORMS,
    Grouped,
    ScaledGrouped,
    ends_of,
    exact_case,
    of_floats,
    widened,
    with_gradients,
)
from tests.support.quantized_cases import A_BLOCKS, B_BLOCKS, E4M3, E5M2, RESULT_DTYPES
from tests.support.reference import ACTIVATIONS
from tests.support.reference import grouped_gemm as looped
from torch_cutlass import grouped_gemm, quantize

ops = torch.ops.cutlass
DECODE = {"sizes": (2, 0, 0, 1, 5, 0, 9, 1), "spare": 3, "n": 136, "k": 264}
INT32 = torch.iinfo(torch.int32)


@pytest.mark.parametrize("form", FORMS)
def test_every_fusion_is_exact_in_each_family(form, family_device):
    # Only the DSL's grouped kernels write FP32.
    narrow = [extras for extras in EXTRAS[form] if "wide" not in extras]
    for extras, b_layout in product(narrow, ("rows", "columns")):
        case = exact_case(form, extras, layouts=("rows", b_layout))
        case.assert_right(case.tensors(family_device))


@pytest.mark.parametrize("form", FORMS)
def test_a_result_in_fp32(form, device):
    for extras in EXTRAS[form][:2]:
        case = exact_case(form, f"{extras} wide", sizes=(9, 0, 130))
        case.assert_right(case.tensors(device))


@pytest.mark.parametrize("form", FORMS)
def test_any_strides_and_alignment(form, device):
    extras, b_layouts = cycle(EXTRAS[form]), [*LAYOUTS][2:] + [*LAYOUTS][:2]
    for layouts, (n, k) in zip(zip(LAYOUTS, b_layouts, strict=True), cycle([(40, 72), (93, 67)])):
        case = exact_case(form, next(extras), n=n, k=k, layouts=layouts, dtype=torch.float16)
        tensors = case.tensors(device)
        for name in ("offs", "index"):
            if tensors.get(name) is not None:
                tensors[name] = LAYOUTS["strided"](tensors[name])
        case.assert_right(tensors)


@pytest.mark.parametrize("b_layout", ["rows", "columns"])
def test_a_few_rows_for_each_expert(b_layout, device):
    for extras in EXTRAS["m"]:
        case = exact_case("m", extras, **DECODE, layouts=("rows", b_layout), dtype=torch.float16)
        case.assert_right(case.tensors(device))


@pytest.mark.parametrize("form", FORMS)
def test_empty_axes(form, device):
    empty = [{"m": 0}, {"n": 0}, {"k": 0}, {"sizes": (0, 0), "spare": 0}, {"sizes": (0, 0, 0)}]
    for fields, extras in product(empty, EXTRAS[form][:3]):
        case = exact_case(form, extras, **{"sizes": (3, 0, 5), "m": 8, "n": 16, "k": 8} | fields)
        case.assert_right(case.tensors(device))


def test_no_groups_at_all(device):
    a, b, offs = (
        integers(5, 8, device=device),
        integers(0, 8, 16, device=device),
        ends_of((), device),
    )
    assert_exact(grouped_gemm(a, b, offs), torch.zeros(5, 16))
    assert grouped_gemm(a.T, a, offs).shape == (0, 8, 8)


@pytest.mark.parametrize("form", "mnk")
def test_1024_groups(form, device):
    case = Grouped(form, tuple(i * i % 7 for i in range(1024)), m=8, n=16, k=8)
    tensors = case.tensors(device)
    assert_exact(case.ours(**tensors), case.theirs(**widened(tensors)).cpu())


def test_an_empty_group_and_rows_in_no_group_get_zeros(family_device):
    case = Grouped(sizes=(8, 0, 32), spare=24, extras="bias")
    ones = torch.ones(64, case.n, device=family_device)
    out, grad_a, grad_b, grad_bias = with_gradients(case.ours, case.tensors(family_device), ones)
    for zeros in (out[40:], grad_a[40:], grad_b[1]):
        assert not zeros.any()
    assert_exact(grad_bias, torch.tensor([[8], [0], [32]]).expand(3, case.n))


@pytest.mark.parametrize("form", "mnk")
def test_bad_offs_are_held_between_the_last_end_and_the_extent(form, family_device):
    case = exact_case(form, "" if form == "n" else "bias", sizes=(50, 50, 50, 50), spare=0)
    tensors = case.tensors(family_device)
    for ends in ([150, 20, 160, 0], [-5, 30, 900, 40], [INT32.min, 9, INT32.max, -1], [-1] * 4):
        tensors["offs"] = torch.tensor(ends, dtype=torch.int32, device=family_device)
        case.assert_right(tensors)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_bad_index_takes_a_row_of_zeros(dtype, family_device):
    limits = torch.iinfo(dtype)
    for extras, fields in product(["bias index", "gate index"], [{}, {"k": 67}, DECODE]):
        # The rows round `a` are NaN.
        case = exact_case("m", extras, **fields, layouts=("window", "columns"))
        tensors = case.tensors(family_device)
        bad = [-1, len(tensors["a"]), limits.min, limits.max, min(limits.max, (1 << 32) + 1)]
        tensors["index"] = tensors["index"].to(dtype)
        tensors["index"][1:11:2] = torch.tensor(bad, dtype=dtype)
        case.assert_right(tensors)


@pytest.mark.parametrize("extras", ["", "bias", "index", "gate"])
@pytest.mark.parametrize("spoilt", ["a", "b", "grad"])
def test_a_nan_stays_in_its_group(spoilt, extras, family_device):
    """It is in the group between the others, and in the rows that follow them."""
    case = exact_case("m", extras, sizes=(70, 5, 3, 0, 140, 9))
    tensors, rows = case.tensors(family_device), case.extents[0]
    if "index" in extras:
        tensors["a"] = integers(rows, case.k, device=family_device)
        tensors["index"] = torch.arange(rows, device=family_device)
    grad = integers(rows, case.n, device=family_device)
    expected = with_gradients(case.theirs, widened(tensors), grad)
    if spoilt == "b":
        tensors["b"][1] = tensors["b"][3] = torch.nan
    else:
        x = grad if spoilt == "grad" else tensors[spoilt]
        x[70:75] = x[-case.spare :] = torch.nan
    actual = with_gradients(case.ours, tensors, grad)
    assert any(x.isnan().any() for x in actual) or case.activation == "relu"
    for place, (ours, exact) in enumerate(zip(actual, expected, strict=True)):
        own_part = slice(70, 75) if place < 2 else 1
        ours[own_part] = exact[own_part] = 0
        assert_exact(ours, exact.cpu())


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("extras", ["bias index", "gate"])
def test_activations_are_as_accurate_as_pytorchs(extras, activation, device):
    case = Grouped(extras=extras, activation=activation)
    tensors = case.tensors(device, partial(normal, scale=0.4))
    ours, floats = of_floats(case.ours, tensors)

    def theirs(*xs):
        places = {name: x.to(xs[0].device) for name, x in tensors.items()}
        return of_floats(case.theirs, places)[0](*xs)

    assert_as_accurate(ours, theirs, floats)


def test_a_gate_is_silu_by_default(device):
    tensors = Grouped(extras="gate").tensors(device)
    assert torch.equal(grouped_gemm(**tensors), grouped_gemm(**tensors, activation="silu"))


def test_an_fp32_bias_gets_more_than_a_16_bit_gradient(device):
    case = Grouped(extras="bias wide")
    tensors = case.tensors(device)
    tensors["bias"] = tensors["bias"].float()
    grad = integers(case.extents[0], case.n, dtype=torch.float32, device=device) * (1 + 2**-11)
    expected = with_gradients(case.theirs, widened(tensors), grad)[-1]
    assert_exact(with_gradients(case.ours, tensors, grad)[-1], expected.cpu())


@pytest.mark.parametrize("fields", [{}, {"n": 93, "k": 67}, DECODE], ids=["tiles", "odd", "decode"])
def test_the_private_ops(fields, family_device):
    case = exact_case("m", "gate index", **fields)
    tensors = case.tensors(family_device)
    a, b, offs, index, b_up = tensors.values()
    gate, up = (looped(a.double(), x.double(), offs, index=index).cpu() for x in (b, b_up))
    results = ops._grouped_gated_gemm_saving(**tensors, activation="relu")
    results += ops._grouped_gemm_saving(a, b, offs, None, index, activation="relu")
    for pair in zip(results, (gate.relu() * up, gate, up, gate.relu(), gate), strict=True):
        assert_exact(*pair)

    grad, saved = integers(len(index), case.k, device=family_device), results[1:3]
    through = looped(grad.double(), b.double(), offs).cpu()
    for x in (grad, *saved):
        x[-case.spare :] = torch.nan
    weights = torch.tensor([0.5, 0, -2]).repeat(len(index))[: len(index)]
    flow, hidden = through * weights[:, None], gate.relu() * up
    tensors = grad, b, offs, *saved, weights.to(family_device)
    joined, dots, weighted = ops._grouped_gate_grad(*tensors, activation="relu")
    assert_exact(joined, torch.cat([flow * up * (gate > 0), flow * gate.relu()], 1))
    assert_exact(dots, (through * hidden).sum(1))
    assert_exact(weighted, hidden * weights[:, None])


@pytest.mark.parametrize("recipes", list(product(A_BLOCKS, B_BLOCKS)), ids="-".join)
def test_every_fp8_recipe_is_exact(recipes, device):
    plain = ScaledGrouped(recipes)
    odd = {"n": 203, "k": 300, "layouts": ("unaligned", "rows", "columns", "strided")}
    cases = [
        plain,
        replace(plain, sizes=DECODE["sizes"], extras="bias index"),
        replace(plain, **odd, extras="bias index", dtypes=(E5M2, E4M3)),
    ]
    for case, dtype in zip(cases, RESULT_DTYPES, strict=True):
        tensors, activation = case.tensors(device), "relu" if case.extras else None
        out = grouped_gemm(**tensors, activation=activation, out_dtype=dtype)
        assert out.dtype == dtype
        assert_exact(out, case.theirs(**tensors, activation=activation))


def test_fp8_scales_may_lack_their_axes_of_size_1(device):
    for recipe in ("row", "tensor"):
        case = ScaledGrouped((recipe, recipe))
        tensors = case.tensors(device)
        squeezed = {name: tensors[name].squeeze() for name in ("scale_a", "scale_b")}
        out = grouped_gemm(**tensors | squeezed)
        assert out.dtype == torch.bfloat16
        assert_exact(out, case.theirs(**tensors))
    one = tensors["scale_b"][0, 0, 0]
    expected = case.theirs(**tensors | {"scale_b": one.expand_as(tensors["scale_b"])})
    assert_exact(grouped_gemm(**tensors | {"scale_b": one}), expected)


def test_fp8_weights_are_quantized_as_one_matrix():
    # FP8's largest value, so that each block's scale is a power of two and nothing is rounded.
    tokens, weights = (integers(*x).sign() * 448 for x in ((40, 384), (3, 256, 384)))
    sizes = 2.0 ** torch.randint(-2, 2, (3, 2, 1, 3, 1))
    weights = (weights.reshape(3, 2, 128, 3, 128) * sizes).view(weights.shape)
    offs, index = ends_of((20, 0, 30)), torch.randint(40, (60,))
    a, scale_a = quantize(tokens, E4M3, (1, 128))
    stacked = quantize(weights.flatten(0, 1), E4M3, (128, 128))
    b, scale_b = (x.unflatten(0, (3, -1)).mT for x in stacked)
    out = grouped_gemm(a, b, offs, None, index, scale_a, scale_b, out_dtype=torch.float32)
    exact = looped(tokens.double(), weights.double().mT, offs, index=index)
    assert_exact(out, exact)
