"""`torch.export` and AOTInductor, with dynamic shapes."""

import pytest
import torch
import torch._inductor.config
from torch._inductor import extern_node_serializer
from torch.export import Dim
from torch.testing import assert_close

from tests.support.cases import assert_exact, normal, run_python
from tests.support.every_op import QUANTIZED, SAMPLES
from torch_cutlass import compat, gemm, gemm_, nn, quantize, scaled_gemm
from torch_cutlass.ops.dispatch import aot_inductor

QUICK_BUILD = {
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
}


class EveryOp(torch.nn.Module):
    def __init__(self, samples=SAMPLES):
        super().__init__()
        self.calls = [sample.ours for sample in samples]

    def forward(self, inputs):
        return [call(*tensors) for call, tensors in zip(self.calls, inputs, strict=True)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Linear(16, 24, activation="gelu"), nn.MLP(24, 40), nn.GatedMLP(24, 40)
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, x):
        hidden = self.layers(x).detach()
        scores = gemm(hidden, hidden.mT, alpha=0.5, out_dtype=torch.float32)
        return gemm_(scores, x, x.mT, beta=2)


def _input(batch, length, device):
    return normal(batch, length, 16, device=device)


def _exported(model, device):
    dynamic = ({0: Dim("batch"), 1: Dim("length")},)
    return torch.export.export(model, (_input(3, 5, device),), dynamic_shapes=dynamic)


def _saved_and_loaded(program, tmp_path):
    torch.export.save(program, tmp_path / "program.pt2")
    return torch.export.load(tmp_path / "program.pt2")


def test_every_op_is_saved_and_loaded(device, tmp_path):
    examples, inputs = ([sample.inputs(device) for sample in SAMPLES] for _ in range(2))
    program = _saved_and_loaded(torch.export.export(EveryOp(), (examples,)), tmp_path)
    expected = [sample.theirs(*xs) for sample, xs in zip(SAMPLES, inputs, strict=True)]
    assert_close(program.module()(inputs), expected)


def test_every_quantized_op_is_saved_and_loaded(device, tmp_path):
    examples, inputs = ([sample.inputs(device) for sample in QUANTIZED] for _ in range(2))
    program = _saved_and_loaded(torch.export.export(EveryOp(QUANTIZED), (examples,)), tmp_path)
    for sample, xs, (out,) in zip(QUANTIZED, inputs, program.module()(inputs), strict=True):
        assert_exact(out, *sample.theirs(*xs))


@pytest.mark.parametrize("decomposes", [False, True])
def test_a_loaded_program_takes_any_batch_and_length(decomposes, device, tmp_path):
    model = Model().to(device, torch.bfloat16)
    program = _exported(model, device)
    program = _saved_and_loaded(program.run_decompositions() if decomposes else program, tmp_path)
    assert "aten.mm" not in str(program.graph)
    for x in (_input(2, 17, device), _input(1, 8, device)):
        with torch.no_grad():
            assert_close(program.module()(x), model(x), rtol=0, atol=0)


class WithDtypes(Model):
    """Passes a dtype by position and by keyword, to ops with one result and with several."""

    def forward(self, x):
        rows = x.flatten(0, 1)
        codes, scales = quantize(rows, torch.float8_e4m3fn, (1, -1))
        scaled = scaled_gemm(codes, codes.T, scales, scales.T, out_dtype=torch.float16)
        return super().forward(x), scaled, gemm(rows, rows.T, out_dtype=torch.bfloat16)


def test_aot_inductor_runs_in_a_process_that_imports_the_ops(device, tmp_path, monkeypatch):
    # Each process would otherwise compile a probe for every vector instruction set.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    # What torch 2.11 needs must work on every torch, which may load its packages.
    if torch.__version__ >= "2.13":
        serialize = extern_node_serializer.extern_node_json_serializer
        monkeypatch.setattr(extern_node_serializer, serialize.__name__, serialize)
        compat.edit_aot_calls(aot_inductor.call_twins)
    model, x = WithDtypes().to(device, torch.bfloat16), _input(2, 17, device)
    package, data = str(tmp_path / "model.pt2"), str(tmp_path / "data.pt")
    with torch.no_grad(), torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
        torch._inductor.aoti_compile_and_package(
            _exported(model, device), package_path=package, inductor_configs=QUICK_BUILD
        )
        torch.save((x, model(x)), data)
    script = (
        "import sys, torch, torch_cutlass;"
        "x, expected = torch.load(sys.argv[2]);"
        "actual = torch._inductor.aoti_load_package(sys.argv[1])(x);"
        "print([y.dtype == z.dtype and torch.equal(y, z) for y, z in zip(actual, expected)])"
    )
    assert run_python("-c", script, package, data).strip() == "[True, True, True]"
