import json
import os
import subprocess
import sys

import pytest
import torch

import torch_cutlass
from torch_cutlass.catalog.manifest import LAUNCHER_FILE, PACKS, Manifest
from torch_cutlass.catalog.spec import KernelSpec
from torch_cutlass.cli import build, main
from torch_cutlass.codegen.build import build_default
from torch_cutlass.codegen.toolchain import PACKAGE


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0a")
    monkeypatch.setenv("TORCH_CUTLASS_TUNING", str(tmp_path / "tuning.json"))
    monkeypatch.chdir(tmp_path)


def printed(capsys, command):
    assert main(command.split()) == 0
    out, err = capsys.readouterr()
    assert err == ""
    return out.splitlines()


@pytest.mark.parametrize(
    ("flags", "manifest"),
    [
        ("", Manifest()),
        ("--arch 80 --arch 120", Manifest([80, 120])),
        ("--op grouped_gemm", Manifest(ops=PACKS["grouped"])),
        ("--op gated_gemm --level 1", Manifest(ops=["gated_gemm"], level="1")),
        (
            "--include *_s8_* --include *_f64_* --exclude *_rr_*",
            Manifest(include=["*_s8_*", "*_f64_*"], exclude=["*_rr_*"]),
        ),
    ],
)
def test_list_prints_the_selection(capsys, flags, manifest):
    assert printed(capsys, f"list {flags}") == [spec.name for spec in manifest]


def test_list_prints_whole_specs_as_json(capsys):
    records = [json.loads(line) for line in printed(capsys, "list --json")]
    assert [KernelSpec.from_json(record) for record in records] == list(Manifest())
    assert {"name", "op", "family", "arch", "tile", "cluster"} <= records[0].keys()


def test_a_reader_that_leaves_early_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "torch_cutlass", "list"]
    done = subprocess.run(
        command, cwd=PACKAGE.parent, stdout=writer, stderr=subprocess.PIPE, check=False
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_generate_writes_each_instance_and_the_registry(capsys, tmp_path):
    printed(capsys, "generate --include *_gemm_f16_rc_* --output out")
    specs = list(Manifest(include=["*_gemm_f16_rc_*"]))
    files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    registry = files.pop("registry.cpp")
    assert files.keys() == {f"{spec.name}.cu" for spec in specs if spec.family == "cutlass"}
    assert all(f"{name.removesuffix('.cu')}," in source for name, source in files.items())
    assert all((spec.name in registry) == (spec.family == "cutlass") for spec in specs)
    lines = printed(capsys, "generate --include dsl*_gemm_f16_rc_* --output out")
    assert lines[-1] == f"The folder also has {len(files)} .cu files that the registry omits."


def test_info_names_what_is_missing(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUTLASS_LIB_DIR", str(tmp_path))
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path))
    (tmp_path / "tuning.json").write_text('{"version": 1, "gp')
    facts = {line[:16].strip(): line[16:] for line in printed(capsys, "info")}
    assert facts["torch_cutlass"] == torch_cutlass.__version__
    assert facts["library folder"] == str(tmp_path)
    assert "has no include/cutlass/cutlass.h" in facts["CUTLASS"]
    assert "cut short" in facts["tuning"]


def test_info_says_which_targets_have_never_run(capsys):
    [line] = [line for line in printed(capsys, "info") if "sm_100a" in line.partition(":")[0]]
    assert line.endswith(": compiled, never run")


@pytest.fixture
def built(monkeypatch, tmp_path):
    """What `build` would have compiled, by path."""
    products = {}

    def write(content, path):
        path.parent.mkdir(exist_ok=True)
        path.touch()
        products[str(path.absolute().relative_to(tmp_path))] = content
        return path

    monkeypatch.setenv("TORCH_CUTLASS_LIB_DIR", str(tmp_path / "lib"))
    monkeypatch.setattr(build, "build_pack", write)
    monkeypatch.setattr(build, "build_launcher", lambda folder: write([], folder / LAUNCHER_FILE))
    monkeypatch.setattr(build, "build_default", lambda folder: [write([], folder / "default")])
    return products


@pytest.mark.parametrize(("flags", "folder"), [("", "lib"), ("--output other", "other")])
def test_build_without_a_selection_is_the_default_build(capsys, built, flags, folder):
    printed(capsys, f"build {flags}")
    assert list(built) == [f"{folder}/default"]


@pytest.mark.parametrize(
    ("arch", "packs"), [("9.0a", ["gemm", "quantized", "grouped"]), ("8.0", ["gemm"])]
)
def test_a_default_build_has_the_packs_that_serve_its_gpus(arch, packs, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch)
    monkeypatch.delenv("TORCH_CUTLASS_PACKS", raising=False)
    monkeypatch.setattr("torch_cutlass.codegen.build.build_launcher", lambda folder: None)
    monkeypatch.setattr("torch_cutlass.codegen.build.build_pack", lambda specs, path: path.name)
    assert build_default(tmp_path)[1:] == [f"{name}.pack.so" for name in packs]


def test_each_selection_gets_a_pack_of_its_own(capsys, built):
    for flags in ("--arch 80", "--arch 86", "--arch 80", "--arch 89 --name ada"):
        printed(capsys, f"build {flags}")
    launcher, first, second, named = built
    assert (launcher, named) == ("lib/launcher.so", "lib/ada.pack.so")
    assert first.startswith("lib/extra-")
    assert [built[path] for path in (first, second, named)] == [
        list(Manifest([arch])) for arch in (80, 86, 89)
    ]


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("", 2, "required: command"),
        ("lsit", 2, "invalid choice: 'lsit'"),
        ("list --arch 52", 2, "--arch: invalid choice"),
        ("list --op conv", 2, "--op: invalid choice"),
        ("list --level high", 1, "level must be 'default', 'max' or up to four digits"),
        ("list --include bf16", 1, "a glob must match a whole name"),
        ("list --arch 89 --op scaled_gemm", 1, "sm_89 has no scaled_gemm"),
        ("generate --output file.txt/out", 1, "file.txt/out: Not a directory"),
        ("build --arch 80 --name gemm", 1, "must not replace"),
        ("build --name ../up", 1, "--name takes letters"),
        ("verify --repeat 0", 2, "--repeat: must be a positive integer"),
        ("verify --time-limit 0", 2, "--time-limit: must be a positive number"),
        ("verify --time-limit nan", 2, "--time-limit: must be a positive number"),
        ("verify --jobs 0", 2, "--jobs: must be a positive integer"),
        ("verify", 1, "verify needs a GPU"),
        ("tune", 1, "needs a file of shapes, or --script"),
        ("tune absent.txt", 1, "absent.txt: No such file"),
        ("tune file.txt --output file.txt", 1, "cannot read the tuning file"),
        ("tune file.txt", 1, "tune needs a GPU"),
    ],
)
def test_an_error_is_one_line(capsys, tmp_path, monkeypatch, built, command, status, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "file.txt").write_text("8 8 8")
    assert main(command.split()) == status
    out, err = capsys.readouterr()
    [line] = err.splitlines()
    assert line.startswith("torch-cutlass")
    assert cause in line
    assert (out, built) == ("", {})


@pytest.mark.gpu
def test_verify_and_tune_run_on_the_gpu(capsys, tmp_path):
    command = "verify --include *_sm*[0-9]_gemm_f64_rc_*tensorop* --repeat 2 --report report.json"
    assert main(command.split()) == 0
    [summary] = capsys.readouterr().out.splitlines()
    assert summary.endswith("1 kernel passed, 0 failed")
    report = json.loads((tmp_path / "report.json").read_text())
    [kernel] = report["kernels"].values()
    assert (kernel["outcome"], len(kernel["build"].split("-"))) == ("passed", 2)
    assert report["gpu"]["name"] == torch.cuda.get_device_name()
    assert "cuda" in report["driver"]
    (tmp_path / "shapes.txt").write_text("256 2048 2048")
    printed(capsys, "tune shapes.txt --candidates 3")
    [entries] = json.loads((tmp_path / "tuning.json").read_text())["gpus"].values()
    [entry] = entries.values()
    x = torch.empty(2048, 2048, dtype=torch.bfloat16, device="cuda")
    assert torch_cutlass.explain("linear", x[:256], x).kernel == entry["kernel"]
