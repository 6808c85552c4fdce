"""What a user does with an installed copy: `python main_job.py FOLDER PART...`.

It runs on the GPU if there is one, and checks that the package came from FOLDER, that the values
are right, and that nothing is compiled. `compile` must come first, as it tests the entry point.
`real` needs transformers, this file's neighbours, and in TORCH_CUTLASS_REAL_BLOCKS the file that
`real_blocks.py` saves.
"""

import copy
import os
import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
OUR_COMPILERS = r"\b(nvcc|cicc|dsl_export)\b"
# Inductor starts these for its own code.
OTHER_COMPILERS = r"\b(ptxas|gcc|cc|clang|ld)\b|[gc]\+\+"
commands = []


def log_commands(event, arguments):
    if event in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"):
        command = repr(arguments[:2])
        # On a GPU, Inductor notes nvcc's version for its bug reports.
        if "--version" not in command:
            commands.append(command)


def integers(*shape, dtype=torch.bfloat16):
    """Their products are exact."""
    return torch.randint(-2, 3, shape).to(DEVICE, dtype)


def wide(tensor):
    return tensor.detach().cpu().double()


def assert_exact(result, reference):
    assert torch.equal(result.cpu(), reference.to(result.dtype))


def check_training(prepare):
    """The error against FP64 is at most twice PyTorch's own, in the result and each gradient."""
    layers = (torch.nn.Linear(128, 256), torch.nn.GELU(), torch.nn.Linear(256, 128))
    model = torch.nn.Sequential(*layers).to(DEVICE, torch.bfloat16)
    x, grad = torch.randn(2, 192, 128).to(DEVICE, torch.bfloat16)

    def step(module, x, grad):
        out = module(x)
        return map(wide, (out, *torch.autograd.grad(out, list(module.parameters()), grad)))

    references = step(copy.deepcopy(model).cpu().double(), wide(x), wide(grad))
    theirs = step(model, x, grad)
    prepared = prepare(model)
    for ours, their, reference in zip(step(prepared, x, grad), theirs, references, strict=True):
        assert (ours - reference).norm() <= 2 * (their - reference).norm()
    return prepared


def run_compile():
    assert "torch_cutlass" not in sys.modules
    options = {"cutlass.replace_all": not ON_GPU}
    check_training(lambda model: torch.compile(model, backend="cutlass", options=options))
    report = sys.modules["torch_cutlass"].compile_report()
    assert (len(report.replaced), report.left) == (5, []), report


def run_convert():
    import torch_cutlass

    model = check_training(lambda model: torch_cutlass.convert(model, replace_all=not ON_GPU))
    report = torch_cutlass.conversion_report(model)
    assert report.names("replaced") == ["0", "2"], report


def run_dense():
    import torch_cutlass

    weight, gate, bias = integers(264, 128), integers(264, 128), integers(264)
    for family in ("dsl", "cutlass") if ON_GPU else (None,):
        for x in (integers(8, 128), integers(300, 128)):
            with torch_cutlass.options(family=family):
                out = torch_cutlass.linear(x, weight, bias, activation="relu")
            assert_exact(out, F.linear(wide(x), wide(weight), wide(bias)).relu())
    x = integers(300, 128)
    out = torch_cutlass.gated_gemm(x, gate.T, weight.T, activation="relu")
    assert_exact(out, (wide(x) @ wide(gate).T).relu() * (wide(x) @ wide(weight).T))


def run_narrow():
    import torch_cutlass

    x, weight = (integers(rows, 256, dtype=torch.float8_e4m3fn) for rows in (200, 128))
    half = torch.tensor(0.5, device=DEVICE)
    assert_exact(torch_cutlass.scaled_gemm(x, weight.T, half, half), wide(x) @ wide(weight).T / 4)
    x, q = integers(16, 256), integers(256, 128, dtype=torch.int8)
    scales = torch.ones(2, 128, dtype=x.dtype, device=DEVICE)
    packed = torch_cutlass.pack_weight((q + 8).to(torch.uint8), scales)
    assert_exact(torch_cutlass.mixed_gemm(x, *packed), wide(x) @ wide(q))


def run_grouped():
    import torch_cutlass

    x, weights = integers(200, 128), integers(2, 256, 128).mT
    offs = torch.tensor([72, 200], dtype=torch.int32, device=DEVICE)
    parts = (wide(x[:72]) @ wide(weights[0]), wide(x[72:]) @ wide(weights[1]))
    assert_exact(torch_cutlass.grouped_gemm(x, weights, offs), torch.cat(parts))


def run_real():
    import precisions
    import real_blocks

    for block in real_blocks.load(os.environ["TORCH_CUTLASS_REAL_BLOCKS"]):
        precisions.check(block, DEVICE)


PARTS = {
    "compile": run_compile,
    "convert": run_convert,
    "dense": run_dense,
    "narrow": run_narrow,
    "grouped": run_grouped,
    "real": run_real,
}


def main(folder, *parts):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sys.addaudithook(log_commands)
    for part in parts:
        PARTS[part]()
        forbidden = OUR_COMPILERS if part == "compile" else f"{OUR_COMPILERS}|{OTHER_COMPILERS}"
        assert not [command for command in commands if re.search(forbidden, command)], commands
        commands.clear()
    package = sys.modules["torch_cutlass"]
    assert Path(package.__file__).is_relative_to(folder), package.__file__
    assert not {"cutlass", "cutlass_library", "torch_cutlass.codegen"} & set(sys.modules)
    versions = f"Python {sys.version.split()[0]}, torch {torch.__version__}"
    print(f"passed {' '.join(parts)} on {DEVICE}: {versions}, {len(package.kernels())} kernels")


if __name__ == "__main__":
    main(*sys.argv[1:])
