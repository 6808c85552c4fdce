"""Generates greedily with a converted Llama-style model, one CUDA graph replay for each token."""

import argparse
import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, StaticCache

import torch_cutlass

HEAD_WIDTH = 64


class Decoder:
    """Keeps all of its state in tensors that never move, so that a graph can hold a step.

    After the prompt and after each step, `token` is the next token of each row. `forward` stands in
    for the model after the prompt: pass a compiled model there.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: PreTrainedModel,
        prompt: Tensor,
        capacity: int,
        forward: Callable[..., Any] | None = None,
    ) -> None:
        self.forward = model if forward is None else forward
        # It counts its tokens on the device, and the model takes the positions from that count.
        self.cache = StaticCache(model.config, max_cache_len=capacity)
        # Newer releases of transformers have renamed this argument.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self.options = {"cache" if is_renamed else "past_key_values": self.cache, "use_cache": True}
        self.token = model(prompt, logits_to_keep=1, **self.options).logits.argmax(-1)

    @torch.no_grad()
    def step(self) -> Tensor:
        """Returns the logits. Each step fills a place in the cache, which must have one left."""
        logits = self.forward(self.token, **self.options).logits
        self.token.copy_(logits.argmax(-1))
        return logits

    def step_and_capture(self) -> Callable[[], object]:
        """Takes one step, and returns a function that takes another on each call."""
        if not self.token.is_cuda:
            self.step()
            return self.step
        # Whatever is set up on first use, once for each stream, must not be in the graph.
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()
        with torch.cuda.graph(graph, stream=stream):
            self.step()
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay


def generate(model: PreTrainedModel, prompt: Tensor, count: int) -> Tensor:
    """The next `count` tokens of each row of `prompt`, which has no padding."""
    decoder = Decoder(model, prompt, capacity=prompt.shape[1] + count)
    tokens = [decoder.token.clone()]
    step = decoder.step_and_capture()
    tokens.append(decoder.token.clone())
    while len(tokens) < count:
        step()
        tokens.append(decoder.token.clone())
    return torch.cat(tokens[:count], dim=1)


def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--width", type=int, default=4096 if on_gpu else 128)
    parser.add_argument("--layers", type=int, default=4)
    arguments = parser.parse_args(argv)

    config = LlamaConfig(
        hidden_size=arguments.width,
        intermediate_size=arguments.width * 7 // 2,
        num_hidden_layers=arguments.layers,
        num_attention_heads=max(1, arguments.width // HEAD_WIDTH),
    )
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        # The weights are random. A model from `from_pretrained` works the same way.
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (arguments.batch, 16))
    # Without a GPU, only `replace_all` reaches our ops, which then run their reference.
    torch_cutlass.convert(model, replace_all=not on_gpu)
    print(torch_cutlass.conversion_report(model))

    start = time.perf_counter()
    first_row, *_ = generate(model, prompt, arguments.tokens).tolist()
    print(f"{time.perf_counter() - start:.2f} s, with the prompt and the capture:\n{first_row}")


if __name__ == "__main__":
    main()
