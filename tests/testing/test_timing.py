"""The timer's logic, on a make-believe GPU whose clock moves by what each call is said to take."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from torch_cutlass.testing import timing

L2_BYTES = 4096


class Clock:
    def __init__(self):
        self.now = 0.0
        self.capturing = None
        self.replayed = []

    def launch(self, seconds, address):
        if self.capturing:
            self.capturing.calls.append((seconds, address))
        else:
            # Outside a graph, the host is in the way.
            self.now += seconds + 20e-6


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()

    class Graph:
        def capture_begin(self, pool):
            self.calls, clock.capturing = [], self

        def capture_end(self):
            clock.capturing = None

        def replay(self):
            clock.now += sum(seconds for seconds, _ in self.calls)
            clock.replayed.append(self)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = clock.now

        def synchronize(self):
            assert not clock.capturing

        def elapsed_time(self, end):
            return (end.time - self.time) * 1e3

    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        Event=Event,
        get_device_properties=lambda device: SimpleNamespace(L2_cache_size=L2_BYTES),
        graph_pool_handle=object,
        stream=nullcontext,
        synchronize=lambda device: None,
    )
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(timing, "_side_stream", lambda device: None)
    return clock


@pytest.mark.parametrize("seconds", [(5e-6, 8e-6), (2e-4, 3e-4, 1e-4)])
def test_each_contender_gets_its_own_time_from_graphs_over_all_copies(clock, seconds):
    timer = timing.Timer([torch.ones(256)])
    graphs = [timer.capture(lambda x, s=s: clock.launch(s, x.data_ptr())) for s in seconds]
    assert timer.seconds_per_call(graphs) == pytest.approx(seconds)
    for graph in set(clock.replayed):
        addresses = [address for _, address in graph.calls]
        assert len(set(addresses)) == 3 * L2_BYTES // 1024
        assert addresses == addresses[:12] * (len(addresses) // 12)
    assert clock.now < 0.1 * len(seconds)


def test_the_order_rotates():
    assert list(timing.turns(3, 4)) == [0, 1, 2, 1, 2, 0, 2, 0, 1, 0, 1, 2]


def test_copies_keep_values_strides_and_offsets():
    view = torch.randn(16, 16)[1:, 3:9].T
    copies = [copy for (copy,) in timing.operand_copies([view], L2_BYTES)]
    assert len({copy.data_ptr() for copy in copies}) * view.nbytes >= 3 * L2_BYTES
    for copy in copies:
        assert torch.equal(copy, view)
        assert (copy.stride(), copy.storage_offset()) == ((1, 16), 19)


def test_large_operands_are_not_copied():
    assert len(timing.operand_copies([torch.ones(L2_BYTES)], L2_BYTES)) == 1
