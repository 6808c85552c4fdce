"""What `.build` leaves in the cache, and which calls find it. A stand-in does the compiling."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from torch_cutlass import epilogue
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.codegen.emit_epilogue import finish_source
from torch_cutlass.frontend import building, translation
from torch_cutlass.ops.fused import epilogue_op
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime import devices, epilogue_packs, explain, packs


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """An H100 whose packs are files of their kernels' names."""
    built, loaded = {}, list(Manifest(ops=["gemm"]))

    def build_pack(specs, path, finishes, finish_archs):
        path.write_text(" ".join([*(x.name for x in specs), *(str(x.id) for x in finishes)]))
        built[path.read_text()] = specs, finishes
        return path

    def add_pack(path):
        specs, finishes = built[path.read_text()]
        loaded.extend(specs)
        return SimpleNamespace(finishes=[x.id for x in finishes])

    monkeypatch.setenv("TORCH_CUTLASS_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(building, "build_pack", build_pack)
    monkeypatch.setattr(packs, "add_pack", add_pack)
    monkeypatch.setattr(packs, "kernels", lambda: loaded)
    monkeypatch.setattr(devices, "describe", lambda index: GPUS["H100"])
    monkeypatch.setattr(devices, "partition", lambda index: ())
    monkeypatch.setattr(explain, "_device_index", lambda arguments: 0)
    monkeypatch.setattr(epilogue_packs, "_loaded", {})
    monkeypatch.setattr(epilogue_packs, "_searched", set())
    yield built
    translation.forget_programs()


@epilogue
def fused(z, bias, scale, residual):
    return (F.gelu(z + bias) * scale + residual).bfloat16()


def meta(m=4096, n=4096, dtype=torch.bfloat16, layout="rc"):
    a, b = (torch.empty(x, dtype=dtype, device="meta") for x in ((m, 1024), (1024, n)))
    rest = (torch.empty(x, dtype=torch.bfloat16, device="meta") for x in ((n,), (m, 1), (m, n)))
    return a, b.T.contiguous().T if layout == "rc" else b, *rest


def test_explain_says_what_runs():
    before, promised = fused.explain(*meta()), fused.explain(*meta(), gpu="H100")
    assert (before.spec.op, before.ends_in_pytorch, before.is_built) == ("gemm", True, False)
    assert "PyTorch's ops" in str(before)
    assert (promised.spec.op, len(promised.steps), promised.is_built) == ("epilogue", 1, False)
    fused.build(*meta())
    after = fused.explain(*meta())
    assert (after.kernel, after.is_built) == (promised.kernel, True)
    assert fused.explain(*meta(), gpu="H100").is_built
    assert not fused.explain(*meta(), gpu="A100").is_built


@pytest.mark.parametrize("built", [(4096, 4096), (1, 4096), (1, 1)])
def test_any_size_finds_the_build(built):
    fused.build(*meta(*built))
    assert all(fused.explain(*meta(*x)).is_built for x in ((1, 64), (64, 1), (1, 1), (777, 64)))


def test_types_and_layouts_coexist():
    variants = [{}, {"dtype": torch.float16}, {"layout": "rr"}]
    assert len({fused.build(*meta(**variant)) for variant in variants}) == 3
    specs = [fused.explain(*meta(**variant)).spec for variant in variants]
    assert [(x.op, x.dtype_a, x.layout) for x in specs] == [
        ("epilogue", "bf16", "rc"),
        ("epilogue", "f16", "rc"),
        ("epilogue", "bf16", "rr"),
    ]


def test_another_constant_is_not_built():
    factor = 2.0
    scaled = epilogue(lambda z: z * factor)
    scaled.build(*meta()[:2])
    assert scaled.explain(*meta()[:2]).is_built
    factor = 3.0
    assert scaled.explain(*meta()[:2]).ends_in_pytorch


def test_a_damaged_pack_is_not_loaded_and_a_build_mends_it():
    path = fused.build(*meta())
    path.write_text(path.read_text().replace("128", "129"))
    with pytest.warns(UserWarning, match=r"is damaged.*\.build\(\)"):
        assert fused.explain(*meta()).ends_in_pytorch
    assert fused.build(*meta()) == path
    assert fused.explain(*meta()).is_built


def test_a_pack_of_another_release_is_not_loaded(monkeypatch):
    fused.build(*meta())
    monkeypatch.setattr(epilogue_packs, "_release", lambda: "next")
    with pytest.warns(UserWarning, match="another release"):
        assert fused.explain(*meta()).ends_in_pytorch


def test_racing_builders_leave_one_pack():
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: fused.build(*meta()), range(4)))
    assert list(path.parent.iterdir()) == [path]
    assert fused.explain(*meta()).is_built


def test_no_name_of_the_users_reaches_the_source(machine):
    def secret(z, secret_bias):
        return z + secret_bias

    epilogue(secret).build(*meta()[:3])
    ((_, finishes),) = machine.values()
    assert "secret" not in finish_source(finishes) + finishes[0].text


def test_the_unbuilt_cuda_kernel_gives_the_values():
    a, b, *tensors = (torch.randint(-1, 2, x.shape).to(x.dtype) for x in meta(5, 6))
    call, _ = fused._call(a, b, tensors, {}, prefers_built=True)
    (got,) = epilogue_op.on_cuda(a, b, tensors, call.epilogue.text)
    torch.testing.assert_close(got, fused.fn(a.double() @ b.double(), *tensors))


def test_fp64_is_not_built():
    with pytest.raises(RuntimeError, match="float64"):
        fused.build(*meta(dtype=torch.float64))
