"""The README and the manual against the product: samples run, commands parse, names exist."""

import inspect
import re
import runpy
import sys
import warnings
from argparse import ArgumentParser, _SubParsersAction
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torch_cutlass
from bench import command as bench
from tests.support.capabilities import built_kernels, this_gpu
from tests.support.compiling import interpreted
from tests.support.manual import CONTRIBUTING, DOCS, PAGES, README, ROOT, Command, Page
from torch_cutlass import cli, custom, nn
from torch_cutlass.catalog.manifest import PACKS, Manifest
from torch_cutlass.catalog.microscaling import FIRST_ARCH
from torch_cutlass.cli.parsing.selection import selected_specs
from torch_cutlass.cli.shapes import read_shapes
from torch_cutlass.codegen import toolchain
from torch_cutlass.codegen.build import selected_packs
from torch_cutlass.runtime import packs
from torch_cutlass.runtime.settings import forget_plans

each_page = pytest.mark.parametrize("page", PAGES, ids=str)
# The generated reference has every name, so it cannot stand in for the manual.
WRITTEN = [page for page in PAGES if page is not DOCS["api.md"]]
SPANS = {span for page in WRITTEN for span in page.spans}
TEXT = "\n".join(page.text for page in PAGES)
# Their lines are other people's, but for the variables set on them.
FOREIGN_PROGRAMS = ("pip", "nvcc", "nvdisasm", "ncu")


@cache
def files():
    folders = ("torch_cutlass", "csrc", "tests", "bench", "examples", "docs")
    return [*ROOT.iterdir(), *(path for name in folders for path in (ROOT / name).rglob("*"))]


@cache
def source(*folders):
    """With adjacent string literals joined, so that a message is in one piece."""
    code = (path for path in files() if path.suffix in (".py", ".h", ".cpp", ".cu", ".cuh"))
    chosen = (path for path in code if path.relative_to(ROOT).parts[0] in folders)
    return re.sub(r'"\n\s+f?"', "", "\n".join(path.read_text("utf-8") for path in chosen))


def product():
    return source("torch_cutlass", "csrc", "setup.py")


# Python blocks


@contextmanager
def compiler(device):
    try:
        toolchain.dsl_version()
    except toolchain.BuildError as error:
        pytest.skip(str(error))
    with mock.patch.object(packs, "_added", {}):
        yield
    forget_plans()


@contextmanager
def transformers(device):
    yield pytest.importorskip("transformers")


@contextmanager
def torchrun(device):
    """One rank, whose store needs no server."""
    backend = {"cpu": "gloo", "cuda": "nccl"}[device]
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with mock.patch.dict("os.environ", WORLD_SIZE="1", LOCAL_RANK="0"):
            yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def blackwell(device):
    if device == "cuda" and this_gpu().arch != FIRST_ARCH:
        pytest.skip("needs Blackwell")
    yield


def pack(name):
    @contextmanager
    def built(device):
        if device == "cuda" and not any(spec.op in PACKS[name] for spec in built_kernels()):
            pytest.skip(f"needs the {name} pack")
        yield

    return built


NEEDS = {
    "a compiler": compiler,
    "transformers": transformers,
    "torchrun": torchrun,
    "Blackwell, or the CPU": blackwell,
    **{f"the {name} pack, or the CPU": pack(name) for name in PACKS},
}
SAMPLES = [
    pytest.param(page, need, id=f"{page}-{need}" if need else str(page))
    for page in PAGES
    for need in dict.fromkeys(block.need for block in page.blocks if block.language == "python")
]


@pytest.mark.parametrize(("page", "need"), SAMPLES)
def test_the_samples_run(page, need, device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    samples, namespace = page.samples(need), {"__name__": "__main__"}
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        if need:
            stack.enter_context(NEEDS[need](device))
        if any("compile_report" in block.text for block, _ in samples):
            torch.compiler.reset()
            torch_cutlass.compile_report(clear=True)
            if device == "cpu":
                stack.enter_context(interpreted())
        for block, output in samples:
            # PyTorch would remember the answer of a patched function.
            code = block.text.replace("torch.cuda.is_available()", str(device == "cuda"))
            # The empty lines make a traceback show the page's own.
            exec(compile("\n" * block.line + code, page.path, "exec"), namespace)
            printed = capsys.readouterr().out
            assert output in (None, printed), f"line {block.line} of {page} printed\n{printed}"
    assert namespace.get("device", device) == device


@each_page
def test_every_block_is_of_a_kind_that_is_checked(page):
    assert "```" not in page.prose
    # test_contributing.py applies the diffs.
    languages = {"python", "sh", "text"} | ({"diff"} if page is CONTRIBUTING else set())
    assert {block.language for block in page.blocks} <= languages
    for before, block in zip([None, *page.blocks], page.blocks, strict=False):
        assert block.label != "output" or before.language == "python"


# Command lines


class Parsed(BaseException):
    """Ends a program once it has parsed its arguments."""


def parse(start, arguments):
    """The parser that `start` makes, and what it finds in `arguments`."""
    parse_args = ArgumentParser.parse_args

    def stop(parser, *_):
        raise Parsed(parser, parse_args(parser, arguments))

    with mock.patch.object(ArgumentParser, "parse_args", stop), pytest.raises(Parsed) as stopped:
        start()
    return stopped.value.args


def is_placeholder(word):
    return word.isalpha() and word.isupper()


def check_ours(arguments, page, may_run, capsys):
    if not arguments:
        return
    _, parsed = parse(cli.main, arguments)
    selected_packs()
    # CONTRIBUTING.md selects the kernels that its changes add.
    if parsed.command in ("list", "generate", "build") and page is not CONTRIBUTING:
        assert next(selected_specs(parsed))
    if may_run and parsed.command in ("info", "list", "generate"):
        assert cli.main(arguments) == 0
        assert capsys.readouterr().out


def check_module(name, arguments):
    assert find_spec(name)
    if name == "pytest":
        assert all((ROOT / path).exists() for path in arguments)
    elif name == "bench":
        _, parsed = parse(bench.main, arguments)
        bench._selection([word for word in parsed.suites if not is_placeholder(word)])
    elif name in ("bench.costs", "bench.curves", "tests.fuzz", "tests.gpu.sanitize"):
        parse(lambda: runpy.run_module(name, run_name="__main__"), arguments)
    else:
        assert not any(word.startswith("--") for word in arguments), "parse its flags here"


def check_script(name, arguments):
    assert (ROOT / name).is_file()
    if arguments:
        if "from transformers" in (ROOT / name).read_text():
            pytest.importorskip("transformers")
        with mock.patch.object(sys, "path", [*sys.path]):
            parse(lambda: runpy.run_path(str(ROOT / name), run_name="__main__"), arguments)


def check_make(arguments):
    makefile = (ROOT / "Makefile").read_text()
    targets = [word for word in arguments if "=" not in word]
    settings = dict(word.split("=", 1) for word in arguments if "=" in word)
    assert set(targets) <= set(re.findall(r"^([\w-]+):", makefile, re.MULTILINE))
    assert all(re.search(rf"\$\((value )?{name}\)", makefile) for name in settings)
    if targets == ["build"]:
        parse(cli.main, ["build", *Command.of(settings.get("ARGS", "")).words])


def commands_of(page):
    """Each with whether it stands in a block, and so is complete."""
    start = re.compile(r"([A-Z_]+=\S+ )*(torch-cutlass|python|make) ")
    inline = dict.fromkeys(filter(start.match, page.spans), False)
    return inline | dict.fromkeys(page.shell_lines, True)


@pytest.mark.filterwarnings("ignore:.* found in sys.modules")
@pytest.mark.parametrize(
    ("page", "line", "may_run"),
    [
        pytest.param(page, line, may_run, id=f"{page}-{' '.join(line.split())}")
        for page in PAGES
        for line, may_run in commands_of(page).items()
    ],
)
def test_a_command_is_understood(page, line, may_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for block in page.blocks:
        if "." in block.label:
            (tmp_path / block.label).write_text(block.text)
    variables, words = Command.of(line)
    for name, value in {"TORCH_CUDA_ARCH_LIST": "9.0a", **variables}.items():
        monkeypatch.setenv(name, value)
    assert toolchain.target_archs()
    match words:
        case ["torch-cutlass", *arguments] | ["python", "-m", "torch_cutlass", *arguments]:
            check_ours(arguments, page, may_run, capsys)
        case ["python", "-m", name, *arguments]:
            check_module(name, arguments)
        case ["python", name, *arguments]:
            check_script(name, arguments)
        case ["make", *arguments]:
            check_make(arguments)
        case _:
            assert words[0] in FOREIGN_PROGRAMS


def test_the_sample_of_a_shapes_file_is_read(tmp_path):
    [block] = (block for block in DOCS["cli.md"].blocks if block.label == "shapes.txt")
    (tmp_path / block.label).write_text(block.text)
    shapes = read_shapes(tmp_path / block.label)
    assert [(x.m, x.n, x.k) for x in shapes] == [(8192, 6144, 4096), (8192, 4096, 14336)]


# Links


def resolves(link, page):
    name, _, anchor = link.partition("#")
    path = (page.path.parent / name).resolve() if name else page.path
    return path.exists() and (not anchor or anchor in Page(path).anchors)


@each_page
def test_links_resolve(page):
    assert [link for link in page.links if "://" not in link and not resolves(link, page)] == []


def test_the_pages_that_the_code_names_exist():
    code = source("torch_cutlass", "csrc", "tests", "bench", "examples")
    links = set(re.findall(r"docs/\w+\.md(?:#[\w-]+)?", code))
    assert links
    assert [link for link in links if not resolves(link, README)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{name}" for name in DOCS} <= set(README.links)


# What the pages name exists


@each_page
def test_named_files_exist(page):
    pattern = r"[\w/*]+\.(py|h|cuh?|md)|[\w/]+/"
    names = {span.rstrip("/") for span in page.spans if re.fullmatch(pattern, span)}
    # Path.match is slow.
    paths = "\n".join(map(str, files())) + "\n"
    wildcards = {name: re.escape(f"/{name}\n").replace(r"\*", r"\w*") for name in names}
    assert [name for name, wanted in wildcards.items() if not re.search(wanted, paths)] == []


def test_named_kernels_are_shipped():
    named = set(re.findall(r"\b(?:dsl|cutlass)_sm90_\w+\b(?!\*)", "\n".join(SPANS)))
    assert named
    assert named <= {spec.name for spec in Manifest()}


def test_named_variables_are_read():
    named = set(re.findall(r"TORCH_CUTLASS_\w+", TEXT))
    assert [name for name in named if f'"{name}"' not in product() + source("tests")] == []


def test_quoted_messages_are_the_products():
    tables = re.findall(r"\| message .*\n.*\n((?:\|.*\n)+)", DOCS["troubleshooting.md"].text)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    messages = [message for cell in cells for message in re.findall(r"`([^`]+)`", cell)]
    assert len(messages) >= len(cells) > 0
    for message in messages:
        pattern = ".*".join(re.escape(part.strip()) for part in message.split("...") if part)
        assert re.search(pattern, product()), message


# What exists is named


def signature(function):
    """As the pages write it: with no annotations, and in double quotes."""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty)).replace("'", '"')


def public_callables():
    named = {name: getattr(torch_cutlass, name) for name in torch_cutlass.__all__}
    functions = {name: x for name, x in named.items() if inspect.isfunction(x)}
    named = {name: getattr(nn, name) for name in nn.__all__}
    classes = {
        k: x for k, x in named.items() if inspect.isclass(x) and issubclass(x, torch.nn.Module)
    }
    makers = [
        (name, getattr(kind, name))
        for kind in classes.values()
        for name in vars(kind)
        if name.startswith("from_")
    ]
    return [*functions.items(), *((f"nn.{name}", x) for name, x in classes.items()), *makers]


def test_every_public_function_and_module_has_its_signature():
    wanted = [name + signature(function) for name, function in public_callables()]
    assert [each for each in wanted if each not in SPANS] == []


def test_every_public_name_is_documented():
    names = {*torch_cutlass.__all__, *nn.__all__, *custom.__all__} - {"__version__"}
    code = " ".join([*SPANS, *(block.text for page in WRITTEN for block in page.blocks)])
    assert names - set(re.findall(r"\w+", code)) == set()


def test_every_option_is_documented():
    rows = re.findall(r"^\| `([a-z_]+)=", DOCS["ops.md"].text, re.MULTILINE)
    assert rows == list(inspect.signature(torch_cutlass.options).parameters)
    for name in set(re.findall(r'"cutlass\.(?:replace|skip)\w+"', product())):
        assert name in DOCS["compile.md"].text


def flags_of(parser):
    for action in parser._actions:
        yield from (flag for flag in action.option_strings if flag.startswith("--"))
        if isinstance(action, _SubParsersAction):
            yield from (flag for each in action.choices.values() for flag in flags_of(each))


def test_every_command_and_flag_is_documented():
    page, (parser, _) = DOCS["cli.md"], parse(cli.main, ["info"])
    assert set(cli.SUBCOMMANDS) <= set(page.spans)
    assert set(flags_of(parser)) - set(re.findall(r"--[a-z-]+", page.text)) == set()


def test_every_variable_is_documented():
    read = re.findall(r'(?:environ\.get|path_setting|_listed)\("(\w+)"', product())
    names = {*read, *re.findall(r"TORCH_CUTLASS_\w+", product())}
    assert "CUDA_HOME" in names
    assert names - set(re.findall(r"\w+", TEXT)) == set()
