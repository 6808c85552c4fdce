"""What FSDP does to tensors: it frees their storage, and hooks results that are then added to."""

from functools import partial

import pytest
import torch

import torch_cutlass as ours
from tests.support.cases import integers
from tests.support.op_fixtures import each_op, op_fixture  # noqa: F401
from torch_cutlass.testing.cases import Size

SMALL = Size(24, 48, 32)
everywhere = partial(each_op, devices=("cpu", "cuda"))


def freed(x, keep=0):
    x = x.detach().clone()
    x.untyped_storage().resize_(keep)
    return x


def assert_each_is_refused(function, tensors):
    for name, x in tensors.items():
        for keep in (0, x.nbytes - 1):
            with pytest.raises(RuntimeError, match="storage"):
                function(**tensors | {name: freed(x, keep)})


@everywhere()
def test_a_freed_argument_is_refused(op):
    tensors = op.operands(SMALL)
    assert_each_is_refused(op.call, tensors)
    op.check(tensors)


def experts_tensors(device, weights=torch.float32):
    return {
        "tokens": integers(3, 2, 16, device=device).transpose(0, 1),
        "expert_ids": torch.randint(2, (2, 3, 2), device=device),
        "weights": integers(2, 3, 2, dtype=weights, device=device),
        "gate_up_proj": integers(2, 16, 16, device=device),
        "down_proj": integers(2, 16, 8, device=device),
    }


experts = partial(torch.ops.cutlass._experts, activation="relu")


def test_ops_that_run_pytorchs_kernels_refuse_a_freed_argument(device):
    q, scales = (
        torch.ones(128, 8, dtype=torch.uint8, device=device),
        torch.ones(1, 8, device=device),
    )
    x, z = torch.zeros(2, 8, 16, device=device), torch.ones(8, 8, device=device).cfloat()
    values, meta = ours.compress_2to4(x[0])
    for function, tensors in [
        (ours.pack_weight, {"q": q, "scales": scales, "zeros": scales}),
        (partial(ours.unpack_weight, k=128), {"weight": ours.pack_weight(q, scales)[0]}),
        (ours.compress_2to4, {"a": x[0]}),
        (partial(ours.decompress_2to4, k=16), {"values": values, "meta": meta}),
        (partial(ours.quantize, dtype=torch.int8, block=None), {"x": x.transpose(0, 1)}),
        (partial(ours.quantize, dtype=torch.float4_e2m1fn_x2, block=(1, 16)), {"x": x}),
        (partial(ours.gemm, z, z, alpha=1j, beta=1j), {"bias": z[0], "c": z}),
        (partial(ours.gemm_, a=z, b=z, beta=1j), {"out": z}),
        (partial(ours.syrk, z, beta=1j), {"c": z}),
        (experts, experts_tensors(device)),
        (experts, experts_tensors(device, torch.float16)),
    ]:
        assert_each_is_refused(function, tensors)


@pytest.mark.parametrize("name", ["linear", "sparse_gemm"])
def test_autocast_does_not_read_a_freed_argument(device, name):
    x = torch.zeros(8, 16, device=device)
    first = (x,) if name == "linear" else ours.compress_2to4(x.half())
    with torch.autocast(device, torch.bfloat16), pytest.raises(RuntimeError, match="storage"):
        getattr(ours, name)(*first, freed(x if name == "linear" else x.T))


@everywhere(lambda op: op.trained)
def test_an_operand_that_is_freed_before_the_backward_pass(op):
    """It is refused, unless no gradient needs it."""
    tensors = op.tensors(SMALL)
    grad = tensors.pop("grad")
    for name in tensors:
        own = {
            key: x.clone().requires_grad_(key in op.trained.split()) for key, x in tensors.items()
        }
        leaves = [own[key] for key in op.trained.split()]
        out, refusal = op.call(**own), "storage"
        own[name].untyped_storage().resize_(0)
        try:
            results = torch.autograd.grad(out, leaves, grad)
        except RuntimeError as error:
            refusal = str(error)
        else:
            op.assert_right([out, *results], tensors | {"grad": grad})
        assert "storage" in refusal


def assert_keeps_its_hook(out):
    fired = []
    out.register_hook(fired.append)
    out += 1
    out.backward(torch.ones_like(out))
    assert len(fired) == 1


@pytest.mark.parametrize("batch", [(), (2,)])
@everywhere(lambda op: op.trained and "conv" not in op.name)
def test_a_result_keeps_its_hook_through_an_add_in_place(op, batch):
    tensors = op.operands(SMALL._replace(batch=batch * op.has_batches))
    first = tensors[op.trained.split()[0]].requires_grad_()
    assert_keeps_its_hook(op.call(**tensors))
    assert first.grad.shape == first.shape


def test_so_does_a_result_with_other_leading_axes():
    x, weight = integers(4, 5, 5).requires_grad_(), integers(4, 4, 3, 3)
    assert_keeps_its_hook(ours.conv2d(x, weight))
    assert_keeps_its_hook(ours.conv2d(x[None], weight))
    assert_keeps_its_hook(ours.conv_transpose2d(x, weight, activation="relu"))
    assert_keeps_its_hook(ours.conv3d(x[:, None], weight[:, :, None]))
    assert_keeps_its_hook(ours.linear(x, x[0]))
    assert_keeps_its_hook(ours.gemm(x[0, 0], x))
    tensors = experts_tensors("cpu")
    for name in ("weights", "tokens"):
        tensors[name].requires_grad_()
        assert_keeps_its_hook(experts(**tensors))
