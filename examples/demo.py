"""Trains a small transformer on Python's own documentation, with our ops and with PyTorch's."""

import argparse
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_cutlass
from torch_cutlass.catalog.manifest import Manifest, pack_file
from torch_cutlass.catalog.spec import FAMILIES
from torch_cutlass.codegen.build import build_pack

# A token is a byte.
VOCABULARY = 256
HEAD_WIDTH = 64
REPORTS = 10


@dataclass(frozen=True)
class Settings:
    width: int
    layers: int
    context: int
    batch: int
    steps: int
    learning_rate: float


GPU_SETTINGS = Settings(width=1024, layers=4, context=512, batch=32, steps=100, learning_rate=5e-4)
CPU_SETTINGS = Settings(width=128, layers=2, context=64, batch=16, steps=150, learning_rate=3e-3)


class Block(nn.Module):
    def __init__(self, width: int, ours: bool) -> None:
        super().__init__()
        linear = torch_cutlass.nn.Linear if ours else nn.Linear
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = linear(width, 3 * width), linear(width, width)
        if ours:
            self.mlp = torch_cutlass.nn.MLP(width, 4 * width, activation="gelu")
        else:
            up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            self.mlp = nn.Sequential(up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        heads = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self, settings: Settings, ours: bool) -> None:
        super().__init__()
        width = settings.width
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(settings.context, width))
        self.blocks = nn.Sequential(*(Block(width, ours) for _ in range(settings.layers)))
        self.norm = nn.LayerNorm(width)
        self.head = (torch_cutlass.nn.Linear if ours else nn.Linear)(width, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        hidden = self.blocks(self.embedding(tokens[:, :-1]) + self.positions)
        return F.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), tokens[:, 1:].flatten())


class Trainer:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: Tensor) -> None:
        start = time.perf_counter()
        # Most CPUs have no fast bf16.
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = self.model(tokens)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        # Reading the loss waits for all the work above.
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)


def train(settings: Settings, device: str) -> tuple[Trainer, Trainer]:
    """Train our model and PyTorch's in turns, from the same weights and on the same batches."""
    torch.manual_seed(0)
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    windows = text.to(device).long().unfold(0, settings.context + 1, 1)
    with torch.device(device):
        models = [Transformer(settings, ours) for ours in (True, False)]
    for own, other in zip(*(model.parameters() for model in models), strict=True):
        own.detach().copy_(other.detach())
    ours, theirs = (Trainer(model, settings) for model in models)

    parameters = sum(parameter.numel() for parameter in ours.model.parameters())
    print(
        f"{parameters / 1e6:.1f} M parameters, {settings.batch * settings.context} tokens a step, "
        f"{len(text) / 1e3:.0f} kB of text\n\n step  torch_cutlass loss  PyTorch loss"
    )
    for step in range(1, settings.steps + 1):
        tokens = windows[torch.randint(len(windows), (settings.batch,))]
        for trainer in (ours, theirs) if step % 2 else (theirs, ours):
            trainer.step(tokens)
        if step == 1 or step % max(1, settings.steps // REPORTS) == 0:
            print(f"{step:5}{ours.losses[-1]:20.4f}{theirs.losses[-1]:14.4f}", flush=True)
    print(
        f"median step{median(ours.seconds) * 1e3:11.2f} ms{median(theirs.seconds) * 1e3:11.2f} ms"
    )
    return ours, theirs


class KernelLog(TorchDispatchMode):
    """Asks `explain` about each of our ops that runs, forward or backward."""

    def __init__(self, gpu: str | None) -> None:
        super().__init__()
        self.gpu = gpu
        self.calls: dict[str, set[str]] = defaultdict(set)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "cutlass":
            name = op.overloadpacket.__name__
            plan = torch_cutlass.explain(name, *args, gpu=self.gpu, **kwargs)
            if plan.kernel:
                self.calls[plan.kernel].add(f"{name} {list(args[0].shape)} {list(args[1].shape)}")
        return op(*args, **kwargs)


def show_kernels(settings: Settings, device: str, gpu: str | None = None) -> list[str]:
    """Print the kernels of one training step, and return their names."""
    with torch.device(device):
        model = Transformer(settings, ours=True).bfloat16()
        tokens = torch.zeros(settings.batch, settings.context + 1, dtype=torch.long)
    with KernelLog(gpu) as log:
        model(tokens).backward()
    for kernel, calls in log.calls.items():
        print(f"  {kernel}", *sorted(calls), sep="\n      ")
    return list(log.calls)


def compile_samples() -> None:
    """Compile a kernel of each family into a pack."""
    # CUTLASS's Hopper templates take a minute to compile, and its SM80-style ones much less.
    specs = [spec for spec in Manifest() if spec.family == "dsl" or not spec.uses_tma]
    samples = [next(spec for spec in specs if spec.family == family) for family in FAMILIES]
    print(*(f"  {spec.name}" for spec in samples), sep="\n", flush=True)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        size = build_pack(samples, Path(folder, pack_file("demo"))).stat().st_size
    print(f"Built a pack of {size / 1e6:.1f} MB in {time.perf_counter() - start:.0f} s.")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if torch.cuda.is_available():
        print(f"Training on {torch.cuda.get_device_name()} under bf16 autocast.")
        train(GPU_SETTINGS, "cuda")
        print("\nThe kernels of a step:")
        show_kernels(GPU_SETTINGS, "cuda")
        return
    print("There is no GPU, so a small model trains on the ops' CPU reference.")
    # On so small a model, threads spend their time waiting for each other.
    torch.set_num_threads(1)
    train(CPU_SETTINGS, "cpu")
    print("\nThe kernels that an H100 would use for a step of the full-size model:")
    show_kernels(GPU_SETTINGS, "meta", gpu="H100")
    print("\nCompiling one kernel of each family for it, which needs no GPU:")
    compile_samples()


if __name__ == "__main__":
    main()
