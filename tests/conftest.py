"""Markers, the devices that value tests run on, and a clean slate for each test."""

import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import torch_cutlass
from tests.support import TESTS
from tests.support.capabilities import NO_SUCH_KERNEL, needs_kernel, this_gpu
from torch_cutlass import cli
from torch_cutlass.runtime import choice_tables, devices, policy
from torch_cutlass.runtime.settings import forget_plans

NEEDS_GPU = "needs a GPU"
RECORD = "TORCH_CUTLASS_VERIFIED"

# The problems are small, and threads that wait for a core make them many times slower.
torch.set_num_threads(1)
# Few tests use a weight twice.
choice_tables.SWEEP_SECONDS = 1
pytest.register_assert_rewrite("tests.support.cases")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(TESTS / "gpu"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu"):
            item.user_properties.append((NEEDS_GPU, True))
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason=NEEDS_GPU))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Only Hopper has a kernel for every call that the tests make."""
    try:
        return (yield)
    except RuntimeError as error:
        missing = NO_SUCH_KERNEL.search(str(error))
        if missing and item.get_closest_marker("gpu") and not devices.has_run(this_gpu()):
            pytest.skip(missing[0])
        raise


def pytest_terminal_summary(terminalreporter):
    tests = {
        report.nodeid
        for outcome in ("passed", "failed", "error", "skipped")
        for report in terminalreporter.stats.get(outcome, ())
        if (NEEDS_GPU, True) in getattr(report, "user_properties", ())
    }
    fate = "" if torch.cuda.is_available() else ", and were skipped: this machine has none"
    terminalreporter.write_line(f"{len(tests)} tests needed a GPU{fate}")


@pytest.fixture(scope="session", autouse=True)
def fresh_compiler_caches(tmp_path_factory):
    """AOTAutograd's disk cache would keep an old backward graph after its formula changed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(scope="session", autouse=True)
def own_record(tmp_path_factory):
    """Keeps results and reports out of the user's cache. Parallel workers share the record."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(RECORD, os.environ.get(RECORD) or str(folder / "verified.json"))
        yield Path(os.environ[RECORD])


@pytest.fixture(scope="session")
def has_run(own_record):
    """Whether our kernels have run on this architecture. If not, `verify` admits them first."""
    if devices.has_run(this_gpu()):
        return True
    with FileLock(f"{own_record}.tests.lock"):
        if not own_record.exists():
            cli.main(["verify"])
    return False


@pytest.fixture(autouse=True)
def as_if_measured(request):
    """`convert` and the backend leave a GPU that we have never run on to PyTorch, by default."""
    if not request.node.get_closest_marker("gpu") or request.getfixturevalue("has_run"):
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "has_run", lambda gpu: True)
        forget_plans()
        yield
    forget_plans()


@pytest.fixture(autouse=True)
def clean_slate(request):
    """Seeds PyTorch, and fills free GPU memory with NaN so that an unwritten element shows."""
    torch.default_generator.manual_seed(0)
    if request.node.get_closest_marker("gpu"):
        torch.cuda.manual_seed(0)
        torch.cuda.empty_cache()
        # The allocator keeps blocks of up to 1 MiB apart from larger ones.
        sizes = [1 << 20] * 8 + [1 << 27]
        blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in sizes]
        blocks.clear()


def _on_gpu(*names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


@pytest.fixture(params=["cpu", *_on_gpu("cuda")])
def device(request):
    """The CPU reference, then the GPU with its default choice of kernels."""
    return request.param


def _forced(family):
    if family == "dsl":
        needs_kernel("our own kernels", family=family)
    return torch_cutlass.options(family=family)


@pytest.fixture(params=["cpu", *_on_gpu("dsl", "cutlass")])
def family_device(request):
    """The CPU reference, then the GPU with each family forced. For 16-bit operands."""
    on_cpu = request.param == "cpu"
    with _forced(None if on_cpu else request.param):
        yield "cpu" if on_cpu else "cuda"


@pytest.fixture(params=_on_gpu("dsl", "cutlass"))
def each_family(request):
    with _forced(request.param):
        yield request.param
