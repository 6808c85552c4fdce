"""The lists that select kernels, on the command line and in files."""

import io
import sys
from pathlib import Path

import pytest

from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.cli import main
from torch_cutlass.cli.parsing.filters import LONGEST_GLOB, MOST_WILDCARD_GLOBS

SMALL = ["--arch", "80", "--op", "gemm"]
NAMES = [spec.name for spec in Manifest([80], ["gemm"])]
ONE = next(name for name in NAMES if "_bf16_" in name)
WANTED = [name for name in NAMES if name == ONE or "_f64_rc_" in name or "_f64_rr_" in name]
GLOB = "*_f64_r[rc]_*"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(content):
    Path("list.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "list.txt"


def listed(capsys, *flags, status=0):
    assert main(["list", *flags]) == status
    return tuple(text.splitlines() for text in capsys.readouterr())


@pytest.mark.parametrize(
    "content",
    [
        f"{ONE}\n{GLOB}",
        f"\ufeff# ours\r\n\r\n  {ONE}  # for decoding\r\n-----\r\n{GLOB}\r\n",
        f"{ONE}\r{GLOB}\r".encode("utf-16"),
        f"{ONE}, {GLOB},\n,,\n".upper(),
        f"\"{ONE}\";'{GLOB}'",
        f"{ONE}\t*_f64_r[r,c]_*\xa0{ONE}",
    ],
)
def test_a_file_as_people_save_it(capsys, content):
    assert 1 < len(WANTED) < len(NAMES)
    assert listed(capsys, *SMALL, "--include-from", write(content)) == (WANTED, [])
    others = [name for name in NAMES if name not in WANTED]
    assert listed(capsys, *SMALL, "--exclude-from", "list.txt") == (others, [])


@pytest.mark.parametrize("title", ["CUTLASS kernels", "kernel_name", "Which ones?", "Größen;;"])
def test_a_title_is_passed_over_with_a_note(capsys, title):
    names, [note] = listed(capsys, *SMALL, "--include-from", write(f"{title}\n{ONE}\n{GLOB}"))
    assert (names, "list.txt, line 1: taking " in note) == (WANTED, True)


@pytest.mark.parametrize("text", [f"{ONE},{GLOB}", f" {ONE}; {GLOB}\r".upper(), f"{ONE}\n{GLOB}"])
def test_a_flag_takes_a_list(capsys, text):
    assert listed(capsys, *SMALL, "--include", text) == (WANTED, [])


def test_flags_and_standard_input_add_up(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(GLOB.encode("utf-16"))))
    assert listed(capsys, *SMALL, "--include-from", "-", "--include", ONE) == (WANTED, [])


def test_what_list_prints_is_a_list_however_long(capsys):
    unknown = [f"dsl_sm80_{index}" for index in range(5 * MOST_WILDCARD_GLOBS)]
    names, notes = listed(capsys, *SMALL, "--include-from", write("\n".join(NAMES + unknown)))
    assert (names, len(notes), notes[-1]) == (NAMES, 11, "note: nor do 4,990 more")


def test_a_glob_that_matches_nothing_is_named(capsys):
    path = write(f"{ONE}\n*_f46_*\n")
    names, [first, second] = listed(capsys, *SMALL, "--include-from", path, "--exclude", "f64")
    assert names == [ONE]
    assert "list.txt, line 2: '*_f46_*' matches none" in first
    assert "--exclude: 'f64' matches none" in second


def test_many_stars_do_not_backtrack(capsys):
    # A plain regular expression would try some 10^20 ways to spread these over a name.
    names, [_] = listed(capsys, *SMALL, "--exclude", "*?" * 40 + "*z")
    assert names == NAMES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{ONE}\nbf16", "list.txt, line 2: 'bf16' can match no kernel"),
        (f"{ONE} is fast", "list.txt, line 1: 'is' can match no kernel"),
        (f"dls_sm90_gemm\n{ONE}", "list.txt, line 1: 'dls_sm90_gemm' can match no kernel"),
        (f"* Ours *\n{ONE}", "list.txt, line 1: 'ours' can match no kernel"),
        (f"{ONE}\n*****", "list.txt, line 2: '*****' can match no kernel"),
        (f"{ONE}\n*_r[rc_*", "list.txt, line 2: '*_r[rc_*' can match no kernel"),
        ("\n\nkernels", "list.txt, line 3: it has no kernel's name"),
        ("# none yet\n", "'list.txt' has no kernel's name"),
        ("*_" * LONGEST_GLOB, "list.txt, line 1: a glob is over the limit of 256"),
    ],
    ids=lambda text: text[-20:],
)
def test_an_unclear_file_is_refused_in_one_line(capsys, content, cause):
    names, [message] = listed(capsys, *SMALL, "--include-from", write(content), status=2)
    assert (names, cause in message) == ([], True)


def test_too_many_wildcards_are_refused(capsys):
    path = write("\n".join(f"*_{index}" for index in range(MOST_WILDCARD_GLOBS + 1)))
    _, [message] = listed(capsys, *SMALL, "--exclude-from", path, status=2)
    assert "list.txt, line 1001: a list is over the limit" in message


def test_the_wildcards_of_several_lists_add_up(capsys):
    path = write("\n".join(f"*_{index}" for index in range(MOST_WILDCARD_GLOBS)))
    _, [message] = listed(capsys, *SMALL, "--exclude", "*z", "--exclude-from", path, status=1)
    assert "list.txt, line 1000: a list is over the limit" in message


@pytest.mark.parametrize(
    ("line", "count", "cause"),
    [
        ("*{:05}* " + "*a " * 107, 99_000, "line 1000: a list is over the limit of 1,000 globs"),
        ("*a," * 100, 6000, "line 5001: it is over the limit of 500,000 words"),
        ("some words " * 29, 200, "line 1: its title is over the limit of 100 lines"),
    ],
    ids=["wildcards", "words", "title"],
)
def test_a_huge_list_is_refused_at_the_line_that_passes_a_limit(capsys, line, count, cause):
    path = write("\n".join(map(line.format, range(count))))
    _, [message] = listed(capsys, *SMALL, "--include-from", path, status=2)
    assert cause in message


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--include", " , ", "has no kernel's name"),
        ("--op", "", "invalid choice: ''"),
        ("--arch", "80,52", "invalid choice: '52'"),
        ("--exclude-from", "no\nsuch", r"'no\nsuch': No such file"),
        ("--exclude-from", ".", "Is a directory"),
        ("--include-from", "/dev/zero", "over the limit of 32 MiB"),
    ],
)
def test_a_bad_value_is_refused_in_one_line(capsys, flag, value, cause):
    names, [message] = listed(capsys, flag, value, status=2)
    assert (names, cause in message) == ([], True)


def test_ops_and_architectures_may_be_lists_in_any_spelling(capsys):
    expected = [spec.name for spec in Manifest([80, 86, 90], ["gemm", "gated_gemm"])]
    flags = ["--arch", "SM_80, 8.6;9.0a", "--op", "GEMM,gated_gemm", "--level", "Default"]
    assert listed(capsys, *flags) == (expected, [])
