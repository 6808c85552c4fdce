"""The changes that CONTRIBUTING.md shows, made to a copy of the package."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

DIFFS = re.findall(r"```diff\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)

CHECK = """
import pytest, torch, torch_cutlass
from tests.support.emulator.epilogue_op import EmulatedEpilogues
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.compiler.algebra import call, forms, variable
from torch_cutlass.catalog.epilogues.definitions.linear import LINEAR

a, b = (torch.empty(x, 4096, dtype=torch.bfloat16, device="meta") for x in (1024, 3328))
assert "128x208" in torch_cutlass.explain("gemm", a, b.T, gpu="H100").kernel

x, eye = torch.tensor([[-2.0, 3.0]], requires_grad=True), torch.eye(2)
y = torch_cutlass.gemm(x, eye, activation="relu3")
assert y.tolist() == [[0, 27]]
assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[0, 27]]
relu = call("relu", variable(0))
assert forms(LINEAR, "out", (0,))[relu * relu * relu] == "relu3"

x = torch.full((2, 3), 300, dtype=torch.int16)
assert torch_cutlass.gemm(x, x.T).tolist() == [[270000] * 2] * 2
assert {x.dtype_out for x in Manifest(level="0", include=["*_s16_*"])} == {"s32"}

def trained(function, dtype):
    torch.manual_seed(0)
    a, weight, scale = (torch.randint(-1, 2, x) for x in ((200, 16), (136, 16), (200, 1)))
    leaves = [x.requires_grad_() for x in (a.to(dtype), weight.to(dtype).T, scale.float())]
    out = function(*leaves).to(dtype)
    return out, *torch.autograd.grad(out, leaves, torch.randint(-1, 2, out.shape).to(dtype))

op = torch.ops.cutlass.relu2_gemm
exact = trained(lambda a, b, scale: (a @ b).relu() ** 2 * scale, torch.float64)
emulated = EmulatedEpilogues(pytest.MonkeyPatch(), Manifest(ops=["gemm", "relu2_gemm"]))
results = trained(op, torch.bfloat16)
with emulated:
    results += trained(op, torch.bfloat16)
for got, wanted in zip(results, 2 * exact, strict=True):
    assert torch.equal(got, wanted.to(got.dtype))
assert [step.entry for step in emulated.plans[1].steps] == ["finish", "finish"]

x, scales = torch.randint(-1, 2, (3, 4, 4)).float(), torch.full((4, 1), 1 + 2.0**-12)
with torch.autocast("cpu"):
    for run in (op, torch.vmap(op, (0, None, None))):
        assert torch.equal(run(x, x[0], scales), (x @ x[0]).relu() ** 2)

a, weight = (torch.empty(x, 1024, dtype=torch.bfloat16, device="meta") for x in (8192, 4096))
scale = torch.empty(8192, 1, device="meta")
plan = torch_cutlass.explain("relu2_gemm", a, weight.T, scale, gpu="H100")
assert (plan.spec.op, len(plan.steps)) == ("relu2_gemm", 1)
"""


def edits(diff):
    """Each is a file, its lines before, and those after."""
    for part in re.split(r"^--- ", diff, flags=re.MULTILINE)[1:]:
        name, *lines = part.splitlines(keepends=True)
        before, after = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
        yield name.strip(), before, after


def changed_copy(folder):
    for name in ("torch_cutlass", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("_lib"))
    for name, before, after in (edit for diff in DIFFS for edit in edits(diff)):
        text = (folder / name).read_text() if before else ""
        assert text.count(before) == 1, (name, before)
        (folder / name).write_text(text.replace(before, after))


@pytest.mark.parametrize(("index", "files"), [(0, 1), (1, 1), (2, 2), (3, 2)])
def test_a_change_touches_one_or_two_files(index, files):
    assert len({name for name, _, _ in edits(DIFFS[index])}) == files


def test_the_changes_work(tmp_path):
    changed_copy(tmp_path)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    done = subprocess.run(
        [sys.executable, "-c", CHECK], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
