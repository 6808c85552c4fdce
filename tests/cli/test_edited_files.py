"""Files of ours that people edit or point elsewhere, and files of theirs in the way of ours."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest

from tests.support.stored_samples import BUILD, FAILS, PASSES, STORED, WINNERS
from torch_cutlass.cli import main
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime import tuning, user_files, verify_results
from torch_cutlass.runtime.stores import StoreError
from torch_cutlass.runtime.tuning import entry_of
from torch_cutlass.testing.report import write_report

pytestmark = pytest.mark.filterwarnings("error::torch_cutlass.runtime.tuning.TuningWarning")

TUNING = (STORED / "tuning_1.json").read_text()
KEY, OTHER_KEY, *_ = WINNERS
AWKWARD = ["a b", "it's", 'a")"b', "a\nb", "-o", "$(touch ran)`touch ran`", "*", "é\udcff"]


def upper_case(text):
    return re.sub(r'"[^"]*"', lambda string: string[0].upper(), text)


EDITS = {
    "UTF-16 and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "BOM and CR": lambda text: text.replace("\n", "\r").encode("utf-8-sig"),
    "empty rows": lambda text: text.replace("\n", "\n\n\t").encode(),
    "title": lambda text: f'Größen [2] "ours"\n\n{text}'.encode(),
    "letter case": lambda text: upper_case(text).encode(),
    "spacing": lambda text: text.replace(" a=", "  a=").encode(),
    "decimal points": lambda text: re.sub(r"(: \d+)", r"\1.0", text).encode(),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("TORCH_CUTLASS_TUNING", "TORCH_CUTLASS_VERIFIED"):
        monkeypatch.setenv(variable, str(tmp_path / "edited.json"))
    return tmp_path / "edited.json"


def tuned():
    return {key: tuning.tuned_choices("H200")[key] for key in WINNERS}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_tuning_file_reads_the_same_and_takes_a_new_winner(path, edit):
    path.write_bytes(EDITS[edit](TUNING))
    assert tuned() == WINNERS
    tuning.save("H200", {KEY: WINNERS[OTHER_KEY]})
    assert tuned() == WINNERS | {KEY: WINNERS[OTHER_KEY]}
    assert [len(table) for table in tuning.STORE.open(path).value["gpus"].values()] == [
        len(WINNERS)
    ]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_record_reads_the_same_and_takes_a_new_result(path, edit):
    path.write_bytes(EDITS[edit]((STORED / "verified_1.json").read_text()))
    for passed in (True, False):
        results = verify_results.read_table(path, "B200")[BUILD]
        assert (len(results), results[PASSES], results[FAILS]) == (2, passed, False)
        verify_results.save("B200", BUILD, PASSES, False)


def test_saving_keeps_the_title_the_notes_the_link_and_the_permissions(path):
    document = json.loads(TUNING) | {"owner": "inference"}
    document["gpus"]["H200"][KEY]["note"] = "measured at night"
    target = Path("shared.json")
    target.write_text(f"# Our cluster\n{json.dumps(document)}")
    target.chmod(0o640)
    path.symlink_to(target)
    tuning.save("H200", {KEY: WINNERS[OTHER_KEY]})
    title, text = target.read_text().split("\n", 1)
    document["gpus"]["H200"][KEY] |= entry_of(WINNERS[OTHER_KEY])
    assert (title, json.loads(text)) == ("# Our cluster", document)
    assert (path.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o640)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_file_stays(path):
    path.write_text(TUNING)
    path.chmod(0o444)
    with pytest.raises(StoreError, match="Permission denied"):
        tuning.save("H200", {KEY: WINNERS[OTHER_KEY]})
    assert path.read_text() == TUNING


@pytest.mark.parametrize(
    ("third_line", "cause"),
    [
        ('"gpus": {},', "'gpus' is named twice"),
        ('"GPUS": {},', "'gpus' is named twice"),
        ('"a": [{"b": 1}, {"b": 1, "b": 2}],', "'b' is named twice"),
        ("// ours", "it is cut short or is not JSON"),
        ('"a": True,', "it is cut short or is not JSON"),
        ('"a": "größe",', "it is not Unicode text"),
        ('"a": [1, 2,],', "it is cut short or is not JSON"),
        ('"a": "' + '\\"' * 100_000, "it is cut short or is not JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_an_unclear_file_is_refused_with_its_line_and_stays(path, third_line, cause):
    content = f'{{\r\n"gpus": {{}},\r\n{third_line}\r\n"version": 1}}'.encode("cp1252")
    path.write_bytes(content)
    with pytest.warns(tuning.TuningWarning, match=f"edited.json, line 3: {cause}"):
        assert not tuning.tuned_choices("H200")
    with pytest.raises(StoreError, match=cause):
        tuning.save("H200", WINNERS)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[" * 100_000, "nests too deeply"),
        ("9" * 100_000, "too long"),
        ('0, "\\u0041": 0', "twice"),
    ],
    ids=["deep", "long", "escaped"],
)
def test_what_the_parser_cannot_hold_is_refused_and_stays(path, value, cause):
    path.write_text(text := f'{{"version": 1, "gpus": {{}}, "a": {value}}}')
    with pytest.raises(StoreError, match=cause):
        tuning.save("H200", WINNERS)
    assert path.read_text() == text


def test_a_repeated_name_is_found_among_other_entries(path):
    lines = TUNING.splitlines(keepends=True)
    at = [index for index, line in enumerate(lines) if '"kernel"' in line][1]
    path.write_text("".join([*lines[: at + 1], *lines[at:]]))
    with pytest.raises(StoreError, match=f"line {at + 2}: 'kernel' is named twice"):
        tuning.STORE.open(path)


def test_brackets_in_strings_do_not_nest(path):
    path.write_text(TUNING.replace("{", '{"note": "\\"' + "[" * 99 + '",', 1))
    assert tuned() == WINNERS


def test_a_damaged_entry_is_named_with_its_line_and_cause(path):
    path.write_text("Title\n" + TUNING.replace('"workers": 66', '"workers": "66"', 1))
    with pytest.warns(tuning.TuningWarning, match=f"line 5, '{KEY}': \"workers\" must be an int"):
        assert set(tuning.tuned_choices("H200")) == WINNERS.keys() - {KEY}


def test_a_huge_file_or_a_pipe_is_refused(path):
    with path.open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(StoreError, match="over the limit of 32 MiB"):
        tuning.STORE.open(path)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(StoreError, match="not a regular file"):
        tuning.STORE.open(path)


def test_a_flood_of_brackets_is_refused_before_it_is_parsed(path):
    path.write_text('{"a": [' + "[]," * 1_000_000)
    with pytest.raises(StoreError, match="limit of 2,000,000 strings and brackets"):
        tuning.STORE.open(path)


def test_a_file_never_grows_past_what_can_be_read(path, monkeypatch):
    path.write_text(TUNING)
    monkeypatch.setattr(user_files, "MOST_BYTES", len(TUNING))
    with pytest.raises(StoreError, match="would be over the limit"):
        tuning.save("H100", WINNERS)
    assert path.read_text() == TUNING


@pytest.mark.parametrize("setting", ["~/edited.json", "edited.json\r"])
def test_a_path_from_a_file_of_settings(path, monkeypatch, setting):
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.setenv("TORCH_CUTLASS_TUNING", setting)
    assert tuning.tuning_path() == path


def report_to(path):
    write_report(path, GPUS["H100"], {}, ["kernel"], [])


@pytest.mark.parametrize(
    "content",
    [TUNING, "8 8 8\n", '["versions", "outcomes", "kernels"]'],
    ids=["tuning", "shapes", "list"],
)
def test_a_report_replaces_no_other_file(path, content):
    path.write_text(content)
    with pytest.raises(FileExistsError, match="not a report"):
        report_to(path)
    assert path.read_text() == content


def test_a_report_may_go_to_an_empty_file_or_a_pipe(path):
    path.touch()
    report_to(path)
    reader, writer = os.pipe()
    report_to(Path(f"/dev/fd/{writer}"))
    os.close(writer)
    with os.fdopen(reader) as pipe:
        assert json.load(pipe)["outcomes"] == json.loads(path.read_text())["outcomes"]


def generate(folder, glob="*_f64_rc_*", *flags):
    return main(["generate", "--arch=80", f"--include={glob}", f"--output={folder}", *flags])


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.usefixtures("path")
def test_generate_replaces_its_own_files_but_no_edited_one(capsys):
    assert (generate("out"), generate("out", "*_f64_r?_*")) == (0, 0)
    registry = Path("out", "registry.cpp")
    assert "_f64_rr_" in registry.read_text()
    registry.write_text(registry.read_text() + "int mine;\n")
    before = contents("out")
    assert generate("out", "*_f64_*") == 1
    assert "out/registry.cpp is not as `generate` wrote it" in capsys.readouterr().err
    assert contents("out") == before
    assert generate("out", "*_f64_*", "--force") == 0
    assert "mine" not in registry.read_text()


@pytest.mark.usefixtures("path")
def test_the_name_of_a_folder_enters_no_source_and_no_shell():
    assert generate("plain") == 0
    for name in AWKWARD:
        assert generate(name) == 0
        assert contents(name) == contents("plain")
        shutil.rmtree(name)
    assert [each.name for each in Path().iterdir()] == ["plain"]


@pytest.mark.parametrize("name", AWKWARD, ids=ascii)
def test_a_tuning_file_may_have_any_name(path, monkeypatch, name):
    monkeypatch.setenv("TORCH_CUTLASS_TUNING", name)
    tuning.save("H200", WINNERS)
    assert tuned() == WINNERS
    assert {each.name for each in path.parent.iterdir()} <= {name, f"{name}.lock"}


@pytest.mark.parametrize("name", AWKWARD, ids=ascii)
def test_an_awkward_name_for_a_pack_is_refused(path, capsys, name):
    assert main(["build", "--arch=80", f"--name={name}", "--output=."]) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert ("--name takes" in message, list(path.parent.iterdir())) == (True, [])


@pytest.mark.parametrize("flag", ["verify --jobs", "tune --candidates", "tune --sm-margin"])
@pytest.mark.parametrize("digits", [7, 9000])
def test_an_absurd_count_is_refused(capsys, flag, digits):
    assert main([*flag.split(), "9" * digits]) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert ("up to 1,000,000" in message, len(message) < 300) == (True, True)
