"""Options, `explain`, and the test for shared memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_cutlass import explain, options
from torch_cutlass.planner.problem import Options
from torch_cutlass.runtime import dispatch
from torch_cutlass.runtime.calls import Call, Operand, signature_of
from torch_cutlass.runtime.operators import OPERATORS
from torch_cutlass.runtime.options import current_options
from torch_cutlass.runtime.overlap import overlap, overlaps_itself


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture(autouse=True)
def _restored_options():
    with options():
        yield


def test_nested_options_keep_what_they_do_not_name():
    with options("dsl", sm_margin=8):
        with options(family=None, batch_invariant=True):
            assert current_options() == Options(batch_invariant=True, sm_margin=8)
        assert current_options() == Options(family="dsl", sm_margin=8)
    assert current_options() == Options()


def test_options_are_restored_after_an_error():
    with pytest.raises(KeyError), options(sm_margin=4):
        raise KeyError
    assert current_options() == Options()


def test_a_plain_call_sets_options_for_every_thread():
    options(sm_margin=4)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(current_options).result() == Options(sm_margin=4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("family", "cublas"),
        ("kernel", 3),
        ("batch_invariant", "yes"),
        ("sm_margin", -1),
        ("sm_margin", 1.5),
        ("sm_margin", True),
    ],
)
def test_bad_options_change_nothing(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*, not {value!r}"):
        options(**{name: value})
    assert current_options() == Options()


def test_options_in_compiled_code_are_obeyed_or_refused():
    @torch.library.custom_op("test_runtime::add_margin", mutates_args=())
    def add_margin(x: torch.Tensor) -> torch.Tensor:
        return x + current_options().sm_margin

    add_margin.register_fake(torch.empty_like)

    def scoped(x):
        with options(sm_margin=4):
            x = add_margin(x)
        return add_margin(x)

    def set_twice(x):
        options(sm_margin=4)
        x = add_margin(x)
        options(sm_margin=0)
        return add_margin(x)

    for function in (scoped, set_twice):
        with pytest.raises(Exception, match="set them outside the compiled code"):
            torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(()))
        torch.compiler.reset()
        compiled = torch.compile(function, backend="eager")
        assert [compiled(torch.zeros(())).item() for _ in range(2)] == [4, 4]
        assert current_options() == Options()
        torch.compiler.reset()


def test_explains_without_a_gpu():
    plan = explain("linear", meta(4096, 1024), weight=meta(2048, 1024), gpu="H100")
    assert plan.kernel.startswith(f"{plan.family}_sm90_gemm_bf16")
    assert plan.copies == ()
    assert plan.rejected
    assert "_sm80_" in explain("gemm", meta(64, 64), meta(64, 64), gpu="A100").kernel
    assert "_sm75_" in explain("gemm", meta(64, 64), meta(64, 64), gpu="T4").kernel


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_explain_sees_a_misaligned_address(device):
    flat = torch.empty(256 * 256 + 8, dtype=torch.bfloat16, device=device)
    aligned, misaligned = (flat[i : i + 256 * 256].view(256, 256) for i in (8, 1))
    with options(family="dsl"):
        assert explain("gemm", aligned, aligned, gpu="H100").copies == ()
        assert explain("gemm", aligned, misaligned, gpu="H100").copies == ("b",)


def test_explain_follows_options_and_the_tf32_switch(request):
    half, single = meta(2048, 2048), meta(2048, 2048, dtype=torch.float32)
    for family in ("dsl", "cutlass"):
        with options(family=family):
            assert explain("gemm", half, half, gpu="H100").family == family
    assert "tf32" not in explain("gemm", single, single, gpu="H100").kernel
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert "tf32" in explain("gemm", single, single, gpu="H100").kernel


@pytest.mark.parametrize(
    ("args", "keywords", "error", "message"),
    [
        (("matmul",), {}, ValueError, "op_name must be one of .*'gemm'"),
        (("gemm", meta(2, 2)), {}, TypeError, "missing a required argument: 'b'"),
        (("gemm", meta(2, 2), None), {}, TypeError, "b must be a tensor, not NoneType"),
        (("gemm", meta(2, 2), meta(2, 2)), {"alpha": 1j}, TypeError, "gemm: alpha must be a real"),
        (("gemm", meta(2, 2), meta(2, 2)), {"beta": None}, TypeError, "gemm: beta must be a real"),
        (("gemm", meta(2, 2), meta(3, 2)), {}, RuntimeError, r"b has shape \(3, 2\)"),
        (("gemm", meta(2, 2), meta(2, 2)), {"gpu": "H1"}, ValueError, "gpu must be one of .*H100"),
        (("gemm", meta(2, 2), meta(2, 2)), {}, ValueError, "no GPU, so pass gpu="),
    ],
)
def test_explain_refuses_bad_input(args, keywords, error, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(error, match=message):
        explain(*args, **keywords)


def test_signatures():
    assert signature_of(OPERATORS["gemm"].schema) == "TTttFFsd"
    assert signature_of(OPERATORS["gemm_"].schema) == "MTTFF"
    with pytest.raises(TypeError, match=r"x::f: .* not List\[int\]"):
        signature_of(torch._C.parse_schema("x::f(int[] sizes) -> ()"))


def test_tensors_must_share_a_device():
    a, b = (Operand(torch.device(x), torch.half, (2, 2), (2, 1), 0) for x in ("cuda:1", "cpu"))
    with pytest.raises(ValueError, match=r"cutlass\.gemm: b is on cpu and a on cuda:1"):
        dispatch._plan(OPERATORS["gemm"], Call({"a": a, "b": b}, {}, Options()))


@st.composite
def operands(draw):
    axes = draw(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 14)), max_size=3))
    dtype = draw(st.sampled_from([torch.int8, torch.half, torch.float]))
    shape, strides = (tuple(axis[i] for axis in axes) for i in range(2))
    return Operand(torch.device("cpu"), dtype, shape, strides, 0)


def bytes_of(x, start=0):
    width = x.dtype.itemsize
    strides = [stride * width for stride in x.strides]
    addresses = torch.arange(start, start + 1024).as_strided((*x.shape, width), (*strides, 1))
    return addresses.flatten().tolist()


@settings(max_examples=400, deadline=None)
@given(operands(), operands(), st.integers(-40, 40))
def test_overlap_is_exact(x, y, distance):
    own = bytes_of(x)
    assert overlaps_itself(x) == (len(set(own)) < len(own))
    assert overlap(x, y, distance) == bool(set(own) & set(bytes_of(y, distance)))


def test_overlap_of_windows_too_large_to_list():
    window = Operand.of(meta(1 << 30, 1 << 30)[:, : 1 << 20])
    assert not overlaps_itself(window)
    assert not overlap(window, window, 2 << 20)
    assert overlap(window, window, (2 << 20) - 2)
