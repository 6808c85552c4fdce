"""Markers, the devices that value tests run on, and a clean slate for each test."""

import sys
from pathlib import Path

import pytest
import torch

import torch_cutlass

TESTS = Path(__file__).parent
NEEDS_GPU = "needs a GPU"

# The problems are small, and threads that wait for a core make them many times slower.
torch.set_num_threads(1)
sys.path.insert(0, str(TESTS))
pytest.register_assert_rewrite("cases")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(TESTS / "gpu"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu"):
            item.user_properties.append((NEEDS_GPU, True))
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason=NEEDS_GPU))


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


@pytest.fixture(params=["cpu", *_on_gpu("dsl", "cutlass")])
def family_device(request):
    """The CPU reference, then the GPU with each family forced. For 16-bit operands."""
    on_cpu = request.param == "cpu"
    with torch_cutlass.options(family=None if on_cpu else request.param):
        yield "cpu" if on_cpu else "cuda"


@pytest.fixture(params=_on_gpu("dsl", "cutlass"))
def each_family(request):
    with torch_cutlass.options(family=request.param):
        yield request.param
