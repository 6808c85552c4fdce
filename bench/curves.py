"""Trains a small Llama on real text in bf16 and in each FP8 recipe, and compares their losses."""

import json
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import cos, pi
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import torch_cutlass
from torch_cutlass.cli.parsing.console import Parser, current_gpu, positive_integer, run_command
from torch_cutlass.runtime import choice_tables

# A token is a byte.
VOCABULARY = 256
HEAD_WIDTH = 64
RECIPES = ("fp8", "fp8_block")
PRECISIONS = ("bf16", *RECIPES)
# One seed's FP8 run ends up to a percent or so from its bf16 run, on either side.
SEEDS = 6
# Installed packages, and folders that are mostly tables or that some installations lack.
SKIPPED_FOLDERS = {"site-packages", "dist-packages", "encodings", "test", "idlelib", "lib2to3"}
# Whatever is set up on first use must not be in the CUDA graph.
EAGER_STEPS = 2
# Shares of the steps: those in which the learning rate rises, and those of the final training loss.
RISING, FINAL = 0.1, 0.1


@dataclass(frozen=True)
class Settings:
    width: int = 512
    layers: int = 4
    context: int = 256
    batch: int = 16
    steps: int = 1000
    held_out_batches: int = 32
    learning_rate: float = 6e-4


SETTINGS = Settings()


@dataclass(frozen=True)
class Run:
    precision: str
    # Of the first weights, or "mean". All runs take the same batches.
    seed: int | str
    losses: list[float]
    held_out_loss: float

    @property
    def training_loss(self) -> float:
        return fmean(self.losses[-max(1, round(FINAL * len(self.losses))) :])


def text_batches(settings: Settings) -> Tensor:
    """Shuffled windows of Python's standard library and its help texts, no two of which overlap."""
    root = Path(sysconfig.get_path("stdlib"))
    folders = [x for x in root.iterdir() if x.is_dir() and x.name not in SKIPPED_FOLDERS]
    files = sorted([*root.glob("*.py"), *(x for folder in folders for x in folder.rglob("*.py"))])
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    windows = text.unfold(0, settings.context, settings.context)
    wanted = (settings.held_out_batches + settings.steps) * settings.batch
    if wanted > len(windows):
        raise ValueError(f"the steps take {wanted} windows of text, and {root} has {len(windows)}")
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[order[:wanted]].unflatten(0, (-1, settings.batch)).long()


def build(settings: Settings, precision: str, seed: int, device: torch.device) -> nn.Module:
    """With FP32 weights, for autocast. The bf16 model is not converted."""
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=settings.width,
        intermediate_size=3 * settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.width // HEAD_WIDTH,
        use_cache=False,
    )
    torch.manual_seed(seed)
    with device:
        model = LlamaForCausalLM(config)
    if precision in RECIPES:
        torch_cutlass.convert(model, precision, replace_all=device.type == "cpu")
    return model


def learning_rate(settings: Settings, step: int) -> float:
    """It falls to nearly zero, so that the last weights do not hang on the last batches."""
    done = (step + 1) / (settings.steps + 1)
    return settings.learning_rate * min(done / RISING, (1 + cos(pi * done)) / 2)


def _repeated(step: Callable[[], None], device: torch.device) -> Iterator[None]:
    """Each item takes a step. So small a model would wait for the host, but for a CUDA graph."""
    while device.type != "cuda":
        yield step()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    for _ in range(EAGER_STEPS):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        yield torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        step()
    while True:
        yield graph.replay()


def train(settings: Settings, precision: str, seed: int, batches: Tensor) -> Run:
    device, length = batches.device, settings.context
    held_out, batches = batches.split([settings.held_out_batches, settings.steps])
    model = build(settings, precision, seed, device)
    # Without a mask, transformers would make one only while a graph is captured.
    mask = torch.ones(settings.batch, 1, length, length, dtype=torch.bool, device=device).tril()
    # The graph reads and writes these in place.
    tokens, losses = batches[0].clone(), torch.zeros(settings.steps, device=device)
    rate, latest = torch.zeros((), device=device), torch.zeros((), device=device)
    optimizer = torch.optim.AdamW(
        model.parameters(), rate, (0.9, 0.95), fused=True, capturable=tokens.is_cuda
    )

    def loss_of(tokens: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return model(tokens, attention_mask=mask, labels=tokens).loss

    def step() -> None:
        optimizer.zero_grad()
        loss = loss_of(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        latest.copy_(loss.detach())

    steps = _repeated(step, device)
    for index, batch in enumerate(batches):
        tokens.copy_(batch)
        rate.fill_(learning_rate(settings, index))
        next(steps)
        losses[index] = latest
    with torch.no_grad():
        held_out_loss = torch.stack([loss_of(batch) for batch in held_out]).mean().item()
    return Run(precision, seed, losses.tolist(), held_out_loss)


def train_all(settings: Settings, seeds: int, device: torch.device) -> Iterator[Run]:
    """bf16 and each recipe, from each seed."""
    batches = text_batches(settings).to(device)
    for seed, precision in product(range(seeds), PRECISIONS):
        # Sweeps plan for other numbers of tokens, and would take longer than the training.
        with patch.object(choice_tables, "SWEEP_SECONDS", 0):
            run = train(settings, precision, seed, batches)
        yield run


def means(runs: Sequence[Run]) -> list[Run]:
    """Over the seeds, for each of PRECISIONS."""
    found = []
    for precision in PRECISIONS:
        own = [run for run in runs if run.precision == precision]
        losses = list(map(fmean, zip(*(run.losses for run in own), strict=True)))
        found.append(Run(precision, "mean", losses, fmean(run.held_out_loss for run in own)))
    return found


def format_run(run: Run, baseline: Run) -> str:
    pairs = (run.training_loss, baseline.training_loss), (run.held_out_loss, baseline.held_out_loss)
    cells = "".join(f"{loss:10.4f}{loss / other - 1:+8.2%}" for loss, other in pairs)
    return f"{run.precision:<10}{run.seed:>4}{cells}"


def _run(arguments: Namespace) -> int:
    for path in filter(None, (arguments.json, arguments.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    device, settings = current_gpu("training"), replace(SETTINGS, steps=arguments.steps)
    title = f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    print(f"{title}\n{'precision':<10}{'seed':>4}{'training loss':>18}{'held-out loss':>18}")
    runs: list[Run] = []
    for run in train_all(settings, arguments.seeds, device):
        runs.append(run)
        print(format_run(run, next(x for x in runs if x.seed == run.seed)), flush=True)
        if arguments.json:
            records = [asdict(x) | {"training_loss": x.training_loss} for x in runs]
            saved = {"title": title, "settings": asdict(settings), "runs": records}
            arguments.json.write_text(json.dumps(saved) + "\n")
    averaged = means(runs)
    print(*(format_run(run, averaged[0]) for run in averaged), sep="\n")
    if arguments.plot:
        from .plot import draw_curves

        curves = {run.precision: run.losses for run in averaged}
        draw_curves(curves, f"{title}: the mean of {arguments.seeds} seeds", arguments.plot)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="bench.curves", description=__doc__)
    add = parser.add_argument
    add("--steps", type=positive_integer, default=SETTINGS.steps)
    add("--seeds", type=positive_integer, default=SEEDS, help="runs in each precision")
    add("--json", type=Path, metavar="FILE", help="write every step's loss")
    add("--plot", type=Path, metavar="FILE", help="draw the curves")
    return run_command(parser, argv, _run)


if __name__ == "__main__":
    raise SystemExit(main())
