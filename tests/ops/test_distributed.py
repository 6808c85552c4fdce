"""DTensor, FSDP2 and DDP. The scenarios in support/distributed share one start of the ranks."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cases import run_python


@pytest.mark.parametrize(
    ("device", "size"),
    [("cpu", 2), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (1, 2))],
)
def test_ranks_agree_with_one_process(device, size, tmp_path, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")

    def run(rank):
        output = run_python("ranks.py", device, str(tmp_path / "store"), str(rank), str(size))
        return json.loads(next(line for line in output.splitlines() if line.startswith("{")))

    with ThreadPoolExecutor(size) as pool:
        ranks = list(pool.map(run, range(size)))
    assert all(ranks)
    failures = {name: trace for outcomes in ranks for name, trace in outcomes.items() if trace}
    assert not failures, "\n".join(f"{name}: {trace}" for name, trace in failures.items())
