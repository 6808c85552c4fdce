"""The grouped ops under autograd, `torch.func`, autocast, checkpointing, export and compile."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from tests.support.cases import HALF_DTYPES, Calls, assert_exact, integers
from tests.support.every_op import GROUPED, loss_of, results_and_loss_gradients
from tests.support.grouped_op_cases import (
    FORMS,
    Grouped,
    ScaledGrouped,
    exact_case,
    widened,
    with_gradients,
)
from torch_cutlass import MATMUL_OPS, explain, grouped_gemm

each_sample = pytest.mark.parametrize("sample", GROUPED, ids=str)


@each_sample
def test_derivatives_of_each_input_and_of_all_match_finite_differences(sample):
    function, _, inputs = sample.of_floats()

    def ours(*tensors):  # gradcheck's fast mode fails if only some results have a gradient.
        return torch.cat([x.flatten() for x in function(*tensors)])

    for trained in [*([x] for x in inputs), inputs]:
        for x in inputs:
            x.requires_grad_(any(x is y for y in trained))
        assert gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, fast_mode=True)


@each_sample
def test_transforms_match_pytorch(sample):
    ours, theirs, inputs = sample.of_floats()
    every, first_only = tuple(range(len(inputs))), (0, *[None] * (len(inputs) - 1))
    twice = [torch.stack([x, x.cos()]) for x in inputs]

    def transformed(f):
        return (
            jvp(f, tuple(inputs), tuple(x.cos() for x in inputs)),
            hessian(loss_of(f))(*inputs),
            vmap(vmap(f, first_only), (None, *[0] * len(every[1:])))(*twice),
            vmap(grad(loss_of(f), every), first_only)(twice[0], *inputs[1:]),
        )

    assert_close(transformed(ours), transformed(theirs))


def test_vmap_gives_each_sample_its_own_routing(device):
    case = Grouped(sizes=(2, 0, 3), n=8, k=8)
    a, b, offs = case.tensors(device).values()
    routings = torch.stack([offs, offs * 2])
    expected = [case.theirs(a=a.double(), b=b.double(), offs=x).cpu() for x in routings]
    assert_exact(vmap(partial(grouped_gemm, a, b))(routings), torch.stack(expected))


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("form", FORMS)
def test_backward_is_two_products_on_views_in_the_operands_layouts(form, layout):
    a, b, offs = Grouped(form, layouts=(layout, layout), spare=4).tensors("cpu").values()
    out = grouped_gemm(a.requires_grad_(), b.requires_grad_(), offs)
    with Calls() as calls:
        gradients = torch.autograd.grad(out, (a, b), out.detach())
    assert calls.names == ["grouped_gemm"] * 2
    assert [x.stride() for x in gradients] == [a.stride(), b.stride()]


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_no_product_of_a_layer_of_experts_copies_an_operand(layout):
    case = Grouped(extras="bias index", layouts=("rows", layout), spare=5)
    tensors = case.tensors("cpu")
    tensors["bias"] = tensors["bias"].contiguous()
    with Calls() as calls:
        with_gradients(case.ours, tensors)
    products = [x for x, name in zip(calls.arguments, calls.names, strict=True) if "gemm" in name]
    copies = [list(explain("grouped_gemm", *x, gpu="H100").copies) for x in products]
    assert copies == [[]] * 4


def test_frozen_experts_do_not_keep_their_input_alive():
    (a, b, offs), saved = Grouped().tensors("cpu").values(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        grouped_gemm(a.requires_grad_(), b, offs)
    assert [x.shape for x in saved] == [offs.shape, b.shape]


def test_offs_that_change_before_the_backward_pass_are_noticed():
    a, b, offs = Grouped().tensors("cpu").values()
    out = grouped_gemm(a.requires_grad_(), b, offs)
    offs.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_fp8_refuses_every_derivative():
    tensors = ScaledGrouped(extras="bias", n=8, k=8).tensors("cpu")
    bias = tensors.pop("bias")
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="bias has no gradient"):
        grouped_gemm(**tensors, bias=forward_ad.make_dual(bias, bias))
    tensors["scale_b"].requires_grad_()
    out = grouped_gemm(**tensors)
    with pytest.raises(RuntimeError, match="grouped_gemm: scale_b has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_autocast_casts_all_but_fp8_and_its_scales(dtype, device):
    case = Grouped(extras="bias index", dtype=torch.float32, n=8)
    tensors, scaled = case.tensors(device), ScaledGrouped(n=16, k=16)
    narrow = scaled.tensors(device)
    narrow["scale_b"] *= 1 + 2**-12
    with torch.autocast(device, dtype):
        actual = with_gradients(case.ours, tensors)
        assert_exact(grouped_gemm(**narrow, out_dtype=torch.float32), scaled.theirs(**narrow))
    assert [x.dtype for x in actual] == [dtype, *3 * [torch.float32]]
    for ours, exact in zip(actual, with_gradients(case.theirs, widened(tensors)), strict=True):
        assert_exact(ours, exact.cpu())


def flops(function, *args):
    with FlopCounterMode(display=False) as counter:
        results = function(*args)
    return counter.get_total_flops(), results


@each_sample
def test_flops_are_pytorchs_with_every_row_in_a_group(sample):
    tensors = sample.tensors()
    if tensors["offs"] is not None:
        tensors["offs"][-1] += sample.case.spare
    ours, theirs = (flops(partial(f, **tensors))[0] for f in (sample.ours, sample.theirs))
    assert ours == theirs > 0


@each_sample
def test_checkpointing_keeps_the_gradients_and_a_policy_keeps_the_products(sample):
    ours, _, inputs = sample.of_floats()
    least, expected = flops(results_and_loss_gradients, ours, inputs)
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, MATMUL_OPS)}
    for options, work in [({}, least + flops(ours, *inputs)[0]), (selective, least)]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        with FlopCounterMode(display=False) as counter:
            checkpoint(loss_of(ours), *leaves, use_reentrant=False, **options).backward()
        assert_close([x.grad for x in leaves], expected[-len(leaves) :])
        assert counter.get_total_flops() == work


@pytest.mark.parametrize("sample", GROUPED[1::3], ids=str)
def test_opcheck(sample):
    tensors = sample.tensors(torch.bfloat16)
    op = getattr(torch.ops.cutlass, sample.op).default
    arguments = [tensors.get(x.name) for x in op._schema.arguments if not x.kwarg_only]
    arguments[0].requires_grad_(not sample.op.endswith("_grad"))
    outcome = torch.library.opcheck(op, arguments, {"activation": sample.case.activation})
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("form", "extras"), [("m", "bias index"), ("m", "gate"), ("n", ""), ("k", "")]
)
def test_one_pair_of_graphs_serves_every_row_count(form, extras):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(grouped_gemm, backend=counter, fullgraph=True, dynamic=True)
    for sizes in [(5, 0, 2), (0, 16, 0), (300, 1, 210)]:
        case = exact_case(form, extras, sizes=sizes, spare=1, n=24)
        tensors = case.tensors("cpu")
        actual = with_gradients(partial(compiled, **case.keywords), tensors)
        for ours, exact in zip(actual, with_gradients(case.theirs, widened(tensors)), strict=True):
            assert_exact(ours, exact.cpu())
    assert counter.frame_count == 1


def test_one_graph_of_fp8_serves_every_row_count():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(grouped_gemm, backend=counter, fullgraph=True, dynamic=True)
    for sizes in [(5, 0, 2, 0, 0), (300, 1, 210, 0, 1)]:
        case = ScaledGrouped(sizes=sizes, spare=1)
        tensors = case.tensors("cpu")
        assert_exact(compiled(**tensors), case.theirs(**tensors))
    assert counter.frame_count == 1


def test_the_row_count_may_depend_on_the_data():
    def chosen_rows(a, b, offs, mask):
        return grouped_gemm(a, b, offs, index=mask.nonzero()[:, 0])

    case = Grouped(n=8)
    tensors, mask = case.tensors("cpu"), integers(case.extents[0]) >= 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(chosen_rows, backend="aot_eager", fullgraph=True)
        actual = with_gradients(compiled, tensors | {"mask": mask})
    exact = with_gradients(case.theirs, widened(tensors) | {"index": mask.nonzero()[:, 0]})
    for pair in zip(actual, exact, strict=True):
        assert_exact(*pair)


def test_a_saved_program_takes_any_row_count(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, a, b, offs, index, b_up):
            return grouped_gemm(a, b, offs, index=index, b_up=b_up, activation="relu")

    small, large = (exact_case("m", "gate index", sizes=x) for x in [(2, 0, 3), (9, 40, 0)])
    dynamic = [{0: torch.export.Dim("tokens")}, None, None, {0: torch.export.Dim("rows")}, None]
    program = torch.export.export(
        Layer(), (*small.tensors("cpu").values(),), dynamic_shapes=dynamic
    )
    torch.export.save(program, tmp_path / "program.pt2")
    tensors = large.tensors("cpu")
    out = torch.export.load(tmp_path / "program.pt2").module()(*tensors.values())
    assert_exact(out, large.theirs(**widened(tensors)))
