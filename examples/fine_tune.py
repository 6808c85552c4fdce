"""Fine-tunes a pretrained language model on Python's own documentation, whole or with LoRA."""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_cutlass


def train(
    model: nn.Module, windows: Tensor, steps: int, batch: int, learning_rate: float
) -> Iterator[float]:
    """Yields each step's loss. On a GPU it runs under bf16 autocast."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, learning_rate, fused=True)
    sampler = torch.Generator().manual_seed(0)
    for _ in range(steps):
        tokens = windows[torch.randint(len(windows), (batch,), generator=sampler)]
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=0, help="LoRA's; 0 trains every weight")
    parser.add_argument("--route", choices=("convert", "pytorch"), default="convert")
    parser.add_argument("--steps", type=int, default=200 if on_gpu else 10)
    parser.add_argument("--context", type=int, default=1024 if on_gpu else 64)
    parser.add_argument("--batch", type=int, default=16 if on_gpu else 2)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    arguments = parser.parse_args(argv)

    torch.manual_seed(0)
    device = "cuda" if on_gpu else "cpu"
    # Weights that are trained stay in FP32. Frozen ones need not.
    dtype = torch.bfloat16 if arguments.rank and on_gpu else torch.float32
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    if arguments.rank:
        config = LoraConfig(
            r=arguments.rank, lora_alpha=arguments.rank, target_modules="all-linear"
        )
        model = get_peft_model(model, config)
    if arguments.route == "convert":
        # Without a GPU, only `replace_all` reaches our ops, which then run their reference.
        torch_cutlass.convert(model, replace_all=not on_gpu)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    windows = text.to(device).unfold(0, arguments.context, 1)
    losses = train(
        model.train(), windows, arguments.steps, arguments.batch, arguments.learning_rate
    )
    for step, loss in enumerate(losses, 1):
        print(f"step {step:4}  loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
