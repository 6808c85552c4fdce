"""Runs every op in green contexts, and between them on the whole GPU: `green_contexts.py WAY`.

The first use of the GPU's description and of half the kernels is inside one, and of the other
half outside.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch
from cuda.bindings import driver
from torch.cuda.green_contexts import GreenContext

from tests.support.capabilities import NO_SUCH_KERNEL, built_kernels, this_gpu
from tests.support.cases import integers
from tests.support.op_table import DECODE, OPS
from torch_cutlass import explain, linear, options
from torch_cutlass.runtime import devices
from torch_cutlass.runtime.dispatch import record_plans
from torch_cutlass.testing.cases import Size

# PyTorch destroys a green context under the streams that the allocator still knows.
KEPT = []


def current_context():
    return int(driver.cuCtxGetCurrent()[1])


@contextmanager
def partition(way, sms):
    KEPT.append(green := GreenContext.create(num_sms=sms, device_id=0))
    torch.cuda.synchronize()
    if way == "context":
        green.set_context()
    before = current_context()
    with torch.cuda.stream(green.Stream()) if way == "stream" else nullcontext():
        yield
        torch.cuda.current_stream().synchronize()
    assert current_context() == before, "the current context was replaced"
    if way == "context":
        green.pop_context()


def check_op(op, family, sizes):
    try:
        with options(family=family):
            op.check(op.tensors(sizes))
    except Exception as error:
        # Only Hopper has a kernel for every op.
        if devices.has_run(this_gpu()) or not NO_SUCH_KERNEL.search(str(error)):
            raise AssertionError(f"{op} at {sizes} with family={family}") from error


def check(ops):
    for op in ops:
        for family in (None, "cutlass") if op.has_families else (None,):
            for sizes in (DECODE, Size(136, 136, 1024)):
                check_op(op, family, sizes)


def check_grid(calls, x, sms):
    """Each context gets a plan of its own, whose grid fills it."""
    count = len(calls)
    assert torch.equal(linear(x, x).cpu().float(), x.cpu().float() @ x.cpu().float().T)
    (call,) = calls[count:]
    (step,) = (step for step in call.plan.steps if step.entry == call.plan.kernel)
    assert explain("linear", x, x).kernel == call.plan.kernel
    print(sms, "SMs hold", devices.partition(0), "and run", call.plan.kernel)
    if devices.has_run(this_gpu()):
        assert sms // 2 < step.arguments.schedule.workers * call.plan.spec.cluster_size <= sms


def check_capture(x):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=stream):
        out = linear(x[:1000], x)
    graph.replay()
    assert torch.equal(out, linear(x[:1000], x))


def main(way):
    torch.set_num_threads(1)
    ops = [op.on("cuda") for op in OPS if op.is_built(built_kernels())]
    x, whole = integers(2048, 32, device="cuda"), this_gpu().sms

    def on_a_new_thread(calls):
        torch.cuda.set_device(0)
        with partition(way, 16):
            check_grid(calls, x, 16)

    # PyTorch's own threads would run a backward pass outside the current context.
    with torch.autograd.set_multithreading_enabled(False), record_plans() as calls:
        with partition(way, 8):
            check_grid(calls, x, 8)
            with options(sm_margin=16):
                check_grid(calls, x, 8)
            check(ops[::2])
        check_grid(calls, x, whole)
        check(ops)
        with partition(way, 32):
            check_grid(calls, x, 32)
            check(ops)
            if way == "stream":
                check_capture(x)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(on_a_new_thread, calls).result()
    print("done", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
