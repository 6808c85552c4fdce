"""Trains an unchanged Hugging Face GPT-2 on Python's own documentation, by either route."""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import torch_cutlass

ROUTES = ("convert", "compile", "pytorch")
# A token is a byte.
VOCABULARY = 256
HEAD_WIDTH = 64


def build(width: int, layers: int, context: int) -> GPT2LMHeadModel:
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=context,
        n_embd=width,
        n_layer=layers,
        n_head=max(1, width // HEAD_WIDTH),
        bos_token_id=None,
        eos_token_id=None,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Or transformers logs a warning, which breaks a graph.
    return model


def adopt(model: nn.Module, route: str, replace_all: bool = False) -> nn.Module:
    """All that a training script has to change."""
    if route == "convert":
        return torch_cutlass.convert(model, replace_all=replace_all)
    if route == "compile":
        return torch.compile(model, backend="cutlass", options={"cutlass.replace_all": replace_all})
    return model


def train(model: nn.Module, steps: int, batch: int, learning_rate: float) -> Iterator[float]:
    """Yields each step's loss. On a GPU it runs under bf16 autocast."""
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    windows = text.to(model.device).long().unfold(0, model.config.n_positions, 1)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    sampler = torch.Generator().manual_seed(0)
    for _ in range(steps):
        tokens = windows[torch.randint(len(windows), (batch,), generator=sampler)]
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", choices=ROUTES, default="convert")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=768 if on_gpu else 64)
    parser.add_argument("--layers", type=int, default=12 if on_gpu else 2)
    parser.add_argument("--context", type=int, default=1024 if on_gpu else 64)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=3e-4 if on_gpu else 3e-3)
    arguments = parser.parse_args(argv)

    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = build(arguments.width, arguments.layers, arguments.context)
    # Without a GPU, only `replace_all` reaches our ops, which then run their reference.
    model = adopt(model, arguments.route, replace_all=not on_gpu)
    losses = train(model, arguments.steps, arguments.batch, arguments.learning_rate)
    for step, loss in enumerate(losses, 1):
        if step == 1 or step % 10 == 0:
            print(f"step {step:4}  loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
