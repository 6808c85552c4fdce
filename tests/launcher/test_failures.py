"""Calls that end before their launch: freed storages, interrupts, and memory that runs out."""

import gc
import signal
import sys
import weakref
from itertools import count
from unittest.mock import patch

import pytest
import torch

from tests.support.emulator.launcher import launcher_fixture  # noqa: F401
from torch_cutlass.runtime import dispatch
from torch_cutlass.runtime import options as options_module
from torch_cutlass.runtime.settings import forget_plans

# This is how pytest reports an "Exception ignored".
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


class DeadlineError(RuntimeError):
    pass


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def assert_works(gemm, dtype=torch.bfloat16):
    assert gemm(ones(8, 16, dtype=dtype), ones(16, 8, dtype=dtype)).eq(16).all()


@pytest.fixture
def gemm(launcher):
    return launcher.twin("gemm")


@pytest.mark.parametrize("offset", [0, 64])
@pytest.mark.parametrize("lost", ["all", "one element"])
@pytest.mark.parametrize(
    ("op", "name"),
    [*(("gemm", name) for name in ("a", "b", "bias", "c")), ("gemm_", "out")],
)
def test_a_freed_storage_is_refused_even_if_its_plan_is_cached(launcher, op, name, lost, offset):
    twin = launcher.twin(op)
    tensors = {"a": ones(8, 16), "b": ones(16, 8)}
    tensors |= {"out": ones(8, 8)} if op == "gemm_" else {"bias": ones(8), "c": ones(8, 8)}
    whole = tensors[name]
    view = ones(offset + whole.numel())[offset:].view(whole.shape)
    twin(**tensors | {name: view})
    storage = view.untyped_storage()
    storage.resize_(0 if lost == "all" else storage.nbytes() - view.element_size())
    launcher.reset()
    with pytest.raises(RuntimeError, match=f"{op}: the storage of {name} was freed or shrunk"):
        twin(**tensors | {name: view})
    assert launcher.launched == []
    result = twin(**tensors)
    assert (whole.eq(17) if result is None else result.eq(18)).all()


def test_a_storage_need_hold_only_what_the_tensor_spans(gemm):
    window, repeated = ones(16, 32)[:8, :16], ones(16, 8)[:1, :1].expand(16, 8)
    window.untyped_storage().resize_(2 * (7 * 32 + 16))
    repeated.untyped_storage().resize_(2)
    assert gemm(window, repeated).eq(16).all()
    empty = ones(16, 8)[16:]
    empty.untyped_storage().resize_(0)
    assert gemm(ones(8, 0), empty).eq(0).all()


def test_a_storage_that_is_restored_works_again(gemm):
    a, b = ones(8, 16), ones(16, 8)
    b.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="lacks 256 bytes"):
        gemm(a, b)
    b.untyped_storage().resize_(256)
    assert gemm(a, b.fill_(2)).eq(32).all()


def in_backward(gemm):
    x = ones(8, 8).requires_grad_()

    class Product(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: gemm(grad, grad))

    return lambda: Product.apply(x).backward(ones(8, 8))


def compiled(gemm):
    torch.library.register_fake(gemm)(lambda a, b, *_, **__: a.new_empty(len(a), b.shape[1]))
    function = torch.compile(lambda x: gemm(x, x), backend="aot_eager", fullgraph=True)
    return lambda: function(ones(8, 8))


WAYS = {
    "overload": lambda gemm: lambda: gemm(ones(8, 8), ones(8, 8)),
    "packet": lambda gemm: lambda: gemm.overloadpacket(ones(8, 8), ones(8, 8)),
    "inference": lambda gemm: torch.inference_mode()(lambda: gemm(ones(8, 8), ones(8, 8))),
    "backward": in_backward,
    "compiled": compiled,
}


@pytest.mark.parametrize("way", WAYS)
def test_an_exception_in_the_planner_arrives_as_itself(launcher, gemm, way, capfd):
    call = WAYS[way](gemm)
    call()
    for kind in (KeyboardInterrupt, SystemExit, MemoryError, ValueError, DeadlineError):
        error = kind(3)

        def interrupted(*_, error=error):
            raise error

        forget_plans()
        launcher.reset()
        with patch.object(dispatch, "_plan", interrupted), pytest.raises(kind) as caught:
            call()
        assert caught.value is error
        assert "interrupted" in [entry.name for entry in caught.traceback]
        assert launcher.launched == []
        call()
        assert launcher.launched
    assert capfd.readouterr().err == ""


def test_ctrl_c_while_the_tf32_switch_is_read(gemm):
    def ctrl_c():
        signal.raise_signal(signal.SIGINT)

    assert_works(gemm, torch.float32)
    # A job in the background starts with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        reading = patch.object(options_module, "matmul_precision", ctrl_c)
        with reading, pytest.raises(KeyboardInterrupt):
            assert_works(gemm, torch.float32)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_works(gemm, torch.float32)


def test_an_interrupt_at_the_start_of_any_function_harms_nothing(launcher):
    """The first is the callback itself, before its `try`. Each later one meets warmer caches."""
    realign, x = launcher.twin("_realign"), ones(3, 5)
    launcher.status = 0

    def is_interrupted_at(wanted):
        entries = count(-1)  # The op's own `__call__` comes first.

        def interrupt(frame, event, _):
            # Python ignores an exception in a generator that is being dropped.
            is_ours = frame.f_globals["__name__"].startswith(("torch_cutlass", "torch._ops"))
            if is_ours and frame.f_code.co_name != "<genexpr>" and next(entries) == wanted:
                raise KeyboardInterrupt

        previous = sys.gettrace()
        sys.settrace(interrupt)
        try:
            realign(x)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
        return False

    assert next(place for place in count() if not is_interrupted_at(place)) > 20
    launcher.reset()
    assert torch.equal(realign(x), x)


def test_an_interrupted_call_keeps_no_tensor_alive(gemm, monkeypatch):
    monkeypatch.setattr(dispatch, "_plan", lambda *_: sys.exit())
    a = ones(8, 8)
    storage = weakref.ref(a.untyped_storage())
    gc.disable()
    try:
        try:  # noqa: SIM105 - `suppress` would see the traceback.
            gemm(a, a)
        except SystemExit:
            pass
        del a
        assert storage() is None
    finally:
        gc.enable()


def test_a_failed_allocation_prints_nothing(gemm, capfd):
    side = 1 << 24
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        gemm(ones(1, 1).expand(side, 8), ones(1, 1).expand(8, side))
    assert capfd.readouterr().err == ""
    assert_works(gemm)
