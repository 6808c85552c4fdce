"""Two blocks of a pretrained Llama, with the inputs and gradients that real text gives them.

`python real_blocks.py FILE` downloads the model and saves them in 12 MB, for a machine with no
network. Random data lacks their outliers: block 11 gives the first token an activation of 24,000,
where the usual size is about 1, and block 28 takes it out again.
"""

import argparse
import gzip
import io
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INDICES = (11, 28)
TOKENS = 192
TEXT = """\
The river rises in the hills north of the town and reaches the sea 84 miles later. Until 1851, when
the railway came, nearly everything that the valley sold went down it by barge: wool, slate, cheese
and timber. "A good boatman could make the trip in three days," wrote one traveller, "and a bad one
in two."

Today the locks are worked by volunteers, who record the water level every morning. Their program is
short:

def mean_level(readings):
    valid = [x for x in readings if x is not None]
    return sum(valid) / len(valid)

Why does the level matter? If it passes 3.5 metres at the old bridge, the lower streets flood within
six hours, so the council sends a warning to every house. That has happened twice since 2010. In dry
summers the opposite problem appears, and boats must wait, sometimes for a week, until there is
enough water to fill the locks again.
"""


class Layer(torch.nn.Module):
    """A decoder layer that takes only the hidden states."""

    def __init__(self, config, index):
        super().__init__()
        self.config = config
        self.layer = LlamaDecoderLayer(config, index)

    def forward(self, x):
        # Made on each call, since `.to(dtype)` would round a stored one's frequencies.
        rotary = LlamaRotaryEmbedding(self.config).to(x.device)
        positions = torch.arange(x.shape[1], device=x.device)[None]
        return self.layer(x, position_embeddings=rotary(x, positions))


class Block(NamedTuple):
    """In bf16, on the CPU. `grad` is the gradient of the text's loss for `module(input)`."""

    name: str
    module: torch.nn.Module
    input: torch.Tensor
    grad: torch.Tensor


def save(path):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
    layers, seen = [model.model.layers[index] for index in INDICES], []
    for layer in layers:
        layer.register_forward_hook(lambda _, args, out: seen.append((*args, out.requires_grad_())))
    loss = model(tokens, labels=tokens, use_cache=False).loss
    grads = torch.autograd.grad(loss, [out for _, out in seen])
    blocks = {
        index: (layer.bfloat16().state_dict(), x.detach().bfloat16(), grad.bfloat16())
        for index, layer, (x, _), grad in zip(INDICES, layers, seen, grads, strict=True)
    }
    stream = io.BytesIO()
    torch.save((model.config.to_dict(), blocks), stream)
    Path(path).write_bytes(gzip.compress(stream.getvalue(), compresslevel=1))


def load(path):
    stream = io.BytesIO(gzip.decompress(Path(path).read_bytes()))
    settings, saved = torch.load(stream, weights_only=True)
    # With no mask, this attention is causal.
    config = LlamaConfig(**settings, attn_implementation="sdpa")
    blocks = []
    for index, (state, x, grad) in saved.items():
        module = Layer(config, index).bfloat16().eval()
        module.layer.load_state_dict(state)
        blocks.append(Block(f"block {index}", module, x, grad))
    return blocks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Save the blocks and their inputs.")
    parser.add_argument("file")
    save(parser.parse_args().file)
