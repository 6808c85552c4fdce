"""The build's cache, jobs and settings, on C++ so small that it compiles at once."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from torch_cutlass.catalog.architectures import BUILDABLE
from torch_cutlass.catalog.manifest import ALL_OPS, PACKS, Manifest
from torch_cutlass.codegen import build, cache, emit, jobs, toolchain
from torch_cutlass.codegen.jobs import GIB, Job
from torch_cutlass.codegen.objects import Objects
from torch_cutlass.codegen.toolchain import CSRC, PACKAGE, BuildError, host_compiler, run
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.support import runs_on

SOURCE = '#include "abi.h"\nTC_EXPORT int tc_answer() { return 41 + TC_KIND_GEMM; }\n'
ANSWER = 42
E4M3_TO_BF16 = "cutlass::float_e4m3_t, cutlass::float_e4m3_t, cutlass::bfloat16_t"
# Starts without the package's `__init__`, and so without torch.
BUILDER = f"""
import sys, types
sys.modules["torch_cutlass"] = package = types.ModuleType("torch_cutlass")
package.__path__ = [sys.argv[1]]
from torch_cutlass.codegen.objects import Objects
objects = Objects()
objects.add_cpp("answer", {SOURCE!r})
print(*objects.make())
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUTLASS_CACHE", str(tmp_path / "cache"))
    ours = (f"TORCH_CUTLASS_{name}" for name in ("DSL_RUNTIME", "INCLUDE", "PACKS"))
    for name in ("MAX_JOBS", "TORCH_CUDA_ARCH_LIST", *ours):
        monkeypatch.delenv(name, raising=False)


def objects_of(source=SOURCE, flags=()):
    objects = Objects()
    objects.add_cpp("answer", source, flags)
    return objects


def answer_of(object_file, library):
    run([host_compiler().path, "-shared", object_file, "-o", library])
    return ctypes.CDLL(library).tc_answer()


def start_builder(package=PACKAGE, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", BUILDER, package],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def copy_checkout(folder):
    ignored = shutil.ignore_patterns("_lib", "__pycache__")
    for tree in (PACKAGE, CSRC):
        shutil.copytree(tree, folder / tree.name, ignore=ignored)
    return folder


def test_a_build_with_no_change_compiles_nothing(tmp_path, capsys):
    [path] = objects_of().make()
    assert "[1/1]" in capsys.readouterr().err
    again = objects_of()
    assert again.jobs == []
    assert again.make() == [path]
    assert answer_of(path, tmp_path / "answer.so") == ANSWER


def test_the_key_holds_the_source_and_the_flags():
    variants = [objects_of(), objects_of(SOURCE + "int more;"), objects_of(flags=["-O0"])]
    assert len({objects.paths[0] for objects in variants}) == 3


def test_the_key_holds_headers_at_any_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CSRC", tmp_path)
    (tmp_path / "abi.h").write_text('#include "inner.h"')
    keys = set()
    for text in ("int one;", "int other;"):
        (tmp_path / "inner.h").write_text(text)
        keys.add(cache.source_digest(SOURCE))
    assert len(keys) == 2


def test_the_key_holds_no_path(tmp_path):
    moved = copy_checkout(tmp_path / "moved") / PACKAGE.name
    builder = start_builder(moved, TORCH_CUTLASS_CACHE=str(tmp_path / "other"))
    printed, _ = builder.communicate()
    assert printed.strip() == str(tmp_path / "other" / objects_of().paths[0].name)


def test_a_failed_compile_shows_the_error_and_caches_nothing():
    objects = objects_of("int broken = undeclared;")
    with pytest.raises(BuildError, match="undeclared"):
        objects.make()
    assert not objects.paths[0].exists()


def test_racing_builders_outlive_a_killed_one_and_compile_once(tmp_path):
    # The first compile writes half an object and hangs, holding the lock. The others are logged.
    compiler = tmp_path / "g++"
    compiler.write_text(
        f"""#!/bin/sh
case " $* " in *" -c "*)
  if [ ! -e {tmp_path}/hung ]; then echo half >unit.o; touch {tmp_path}/hung; sleep 120; fi
  echo compiled >>{tmp_path}/log
esac
exec {host_compiler().path} "$@"
"""
    )
    compiler.chmod(0o755)
    settings = {"CXX": str(compiler), "TMPDIR": str(tmp_path)}
    victim = start_builder(**settings)
    try:
        while not (tmp_path / "hung").exists() and victim.poll() is None:
            time.sleep(0.02)
        others = [start_builder(**settings) for _ in range(7)]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    [path] = {builder.communicate(timeout=120)[0].strip() for builder in others}
    assert [builder.returncode for builder in (victim, *others)] == [-signal.SIGKILL] + [0] * 7
    assert (tmp_path / "log").read_text() == "compiled\n"
    assert answer_of(path, tmp_path / "answer.so") == ANSWER


def most_at_once(count, memory_bytes, expected):
    """The jobs meet in groups of `expected`, so fewer at a time would fail too."""
    running, peaks, meeting = [], [], threading.Barrier(expected, timeout=60)

    def work():
        running.append(None)
        meeting.wait()
        time.sleep(0.01)
        peaks.append(len(running))
        meeting.wait()
        running.pop()

    jobs.run_jobs([Job("job", memory_bytes, work)] * count)
    assert len(peaks) == count
    return max(peaks)


@pytest.mark.parametrize(
    ("max_jobs", "job_gib", "at_once"), [("1", 1, 1), ("3", 1, 3), ("8", 4, 2), ("8", 99, 1)]
)
def test_jobs_keep_within_max_jobs_and_memory(monkeypatch, max_jobs, job_gib, at_once):
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    monkeypatch.setattr(jobs, "available_memory", lambda: 10 * GIB)
    assert most_at_once(6, job_gib * GIB, at_once) == at_once


@pytest.mark.parametrize(
    ("listed", "archs"),
    [
        ("9.0", [90]),
        ("9.0a", [90]),
        ("10.0a;8.0 8.6+PTX", [80, 86, 100]),
        ("9.0,9.0a;", [90]),
        ('"8.9;9.0a+PTX"', [89, 90]),
        ("10.0f 12.0f 12.1a", [100, 120]),
        ("8.6(8.0)", [86]),
        ("Ampere;Ada Hopper+PTX", [80, 86, 89, 90]),
        ("Blackwell", [100, 120]),
        ("All", [75, 80, 86, 89, 90, 100, 120]),
        # Those of NVIDIA's containers.
        ("7.5 8.0 8.6 9.0 10.0 11.0 12.0+PTX", [75, 80, 86, 90, 100, 120]),
        ("5.2 6.0 6.1 7.0 7.2 7.5 8.0 8.6 8.7 9.0+PTX", [75, 80, 86, 90]),
    ],
)
def test_targets_come_from_the_arch_list(monkeypatch, listed, archs):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert toolchain.target_archs() == archs


@pytest.mark.parametrize(
    ("visible", "archs"), [([], [90]), (["8.9", "7.0", "7.5", "8.9"], [75, 89]), (["12.1"], [120])]
)
@pytest.mark.parametrize("listed", ["", "native", "Auto"])
def test_targets_are_otherwise_the_visible_gpus_or_hopper(monkeypatch, listed, visible, archs):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(toolchain, "_visible_capabilities", lambda: visible)
    assert toolchain.target_archs() == archs


def test_a_gpu_that_gets_no_kernels_is_named(monkeypatch, capsys):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0 11.0 12.1")
    assert toolchain.target_archs() == [90, 120]
    [note] = capsys.readouterr().err.splitlines()
    assert "names '11.0', but sm_110 runs the code of none of" in note


@pytest.mark.parametrize(
    ("capability", "arch"),
    [
        *((capability, None) for capability in (52, 61, 70, 72, 87, 103, 110, 130)),
        *((capability, capability) for capability in (75, 86, 90, 100)),
        (88, 86),
        (121, 120),
    ],
)
def test_the_build_and_the_planner_agree_on_what_a_gpu_runs(monkeypatch, capability, arch):
    name, gpu = f"{capability / 10}", replace(GPUS["A100"], arch=capability)
    monkeypatch.setattr(toolchain, "_visible_capabilities", lambda: [name])
    assert max((each for each in BUILDABLE if runs_on(each, gpu)), default=None) == arch
    if arch:
        assert toolchain.target_archs() == [arch]
    else:
        with pytest.raises(BuildError, match=f"a visible GPU is '{name}', but sm_"):
            toolchain.target_archs()


@pytest.mark.parametrize(
    ("setting", "packs"),
    [
        ("", ("gemm", "quantized", "grouped")),
        ("all", PACKS),
        ("None", ()),
        ("quantized,", ("quantized",)),
        ("grouped", ("grouped",)),
    ],
)
def test_packs_come_from_the_environment(monkeypatch, setting, packs):
    monkeypatch.setenv("TORCH_CUTLASS_PACKS", setting)
    assert list(build.selected_packs()) == list(packs)


@pytest.mark.parametrize(
    ("name", "value", "read"),
    [
        ("MAX_JOBS", "0", jobs.max_jobs),
        ("MAX_JOBS", "many", jobs.max_jobs),
        ("TORCH_CUDA_ARCH_LIST", "7.0", toolchain.target_archs),
        ("TORCH_CUDA_ARCH_LIST", "10.3", toolchain.target_archs),
        ("TORCH_CUDA_ARCH_LIST", "sm_90", toolchain.target_archs),
        ("TORCH_CUTLASS_PACKS", "gem", build.selected_packs),
        ("TORCH_CUTLASS_DSL_RUNTIME", "both", toolchain.shares_dsl_runtime),
        ("TORCH_CUTLASS_INCLUDE", "bf16", lambda: build.build_default(cache.cache_folder())),
        ("CUTLASS_PATH", "nowhere", toolchain.cutlass_include),
    ],
)
def test_a_bad_setting_is_named_with_its_value(monkeypatch, name, value, read):
    monkeypatch.setenv(name, value)
    with pytest.raises(BuildError, match=f"{name} .*{value}"):
        read()


def test_globs_narrow_the_default_packs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0a")
    monkeypatch.setenv("TORCH_CUTLASS_INCLUDE", "*_gemm_f64_*, *_mixed_*")
    monkeypatch.setattr(build, "build_launcher", lambda folder: None)
    monkeypatch.setattr(build, "build_pack", lambda specs, path: (path.name, specs))
    assert dict(build.build_default(tmp_path)[1:]) == {
        "gemm.pack.so": [spec for spec in Manifest() if "_gemm_f64_" in spec.name],
        "quantized.pack.so": [spec for spec in Manifest() if spec.op == "mixed_gemm"],
    }


def test_a_pack_needs_legal_kernels(tmp_path):
    with pytest.raises(BuildError, match="no kernel is selected"):
        build.build_pack([], tmp_path / "empty.pack.so")
    illegal = replace(next(iter(Manifest())), cluster=(3, 1, 1))
    with pytest.raises(BuildError, match=f"{illegal.name} is illegal: a cluster has 1, 2, 4"):
        build.build_pack([illegal], tmp_path / "illegal.pack.so")


def test_the_packs_divide_the_shipped_kernels():
    packed = [spec.name for ops in PACKS.values() for spec in Manifest(ops=ops)]
    assert sorted(packed) == sorted(spec.name for spec in Manifest(ops=ALL_OPS))


@pytest.mark.parametrize(
    ("glob", "start"),
    [
        ("*_e4m3_bf16_*cooperative", f"Sm90ScaledGemm<{E4M3_TO_BF16}, float, false,"),
        ("*_fast", f"Sm90ScaledGemm<{E4M3_TO_BF16}, float, true,"),
        ("*_bf16_*_b1x128x128", f"Sm90BlockwiseGemm<{E4M3_TO_BF16}, 128, 128,"),
        ("*_s8_bf16_*", "Sm90ScaledGemm<int8_t, int8_t, cutlass::bfloat16_t, int32_t, false,"),
        ("*mixed*", "Sm90MixedGemm<cutlass::bfloat16_t, cutlass::uint4b_t, 128,"),
        ("*grouped*_cr_*", "Sm90GroupedGemm<cutlass::bfloat16_t, cutlass::layout::ColumnMajor,"),
    ],
)
def test_an_instance_names_its_template(glob, start):
    [spec] = Manifest(include=[f"cutlass_{glob}"])
    assert f"tc::{start}" in emit.cutlass_source([spec])


def test_each_file_of_instances_includes_their_templates(monkeypatch):
    sources = []
    monkeypatch.setattr(Objects, "add_cuda", lambda _, label, source, *rest: sources.append(source))
    specs = list(Manifest(include=["cutlass_*"]))
    Objects().add_kernels(specs)
    assert "".join(sources).count("TC_CUTLASS_INSTANCE") == len(specs)
    for source in sources:
        [header] = re.findall(r'#include "(.+)"', source)
        defined = re.findall(
            r"(?m)^(?:struct|using) (Sm\w+Gemm|\w*Gemv)\b", (CSRC / header).read_text()
        )
        assert set(re.findall(r"tc::(Sm\w+|\w*Gemv)<", source)) == set(defined)
