"""The whole models that the benchmark times."""

from dataclasses import dataclass
from random import Random
from typing import Any, Literal

# Between the first step and the timed ones.
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Row:
    # A class of transformers, and what differs from the defaults of its config.
    model: str
    config: dict[str, Any]
    # `convert` meets the eager model, and the backend meets Inductor.
    method: Literal["convert", "backend"]
    batch: int
    # Tokens in each row of the batch, or of the cache.
    length: int | None
    # Steps in one timed turn.
    steps: int
    work: Literal["training", "inference", "decoding"] = "training"
    # If given, each step has a length of its own, from this to `length`.
    shortest: int | None = None

    def untimed_lengths(self) -> list[int]:
        """The longest are among them, so that the allocator has grown before a step is timed."""
        return [self.shortest, *range(self.length, self.length - WARM_UP_STEPS, -1)]

    def timed_lengths(self, seed: int) -> list[int]:
        """Each turn has one from each band of the range, so all turns do about as much work."""
        rng = Random(seed)
        unseen = range(self.shortest + 1, self.length - WARM_UP_STEPS + 1)
        width = len(unseen) // self.steps
        bands = [rng.sample(unseen[i * width :][:width], width) for i in range(self.steps)]
        return [x for turn in zip(*bands, strict=True) for x in rng.sample(turn, self.steps)]


_GPT2 = "GPT2LMHeadModel", {"use_cache": False}
_LLAMA3_8B_4_LAYERS = (
    "LlamaForCausalLM",
    {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "use_cache": False,
    },
)
_LLAMA3_1B = (
    "LlamaForCausalLM",
    _LLAMA3_8B_4_LAYERS[1]
    | {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
)

# In the order of their turns. Those that compile soonest come first, and have freed their weights
# by the time that the rows which need the most memory run.
ROWS = {
    **{
        f"decode{batch}-{method}": Row(*_LLAMA3_8B_4_LAYERS, method, batch, 256, 50, "decoding")
        for method in ("convert", "backend")
        for batch in (1, 32)
    },
    "gpt2-convert": Row(*_GPT2, "convert", batch=16, length=1024, steps=2),
    "llama-backend": Row(*_LLAMA3_8B_4_LAYERS, "backend", batch=4, length=2048, steps=2),
    "vit-backend": Row("ViTForImageClassification", {"num_labels": 1000}, "backend", 128, None, 3),
    "bert-backend": Row("BertForMaskedLM", {}, "backend", batch=32, length=512, steps=3),
    "gpt2-backend": Row(*_GPT2, "backend", batch=16, length=1024, steps=3),
    # These depend most on the host, so they wait until nothing compiles.
    "llama-lengths": Row(*_LLAMA3_1B, "convert", batch=4, length=1024, steps=8, shortest=256),
    "bert-lengths": Row("BertModel", {}, "convert", 32, 512, 16, "inference", shortest=64),
}
