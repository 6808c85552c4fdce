"""The whole models that the benchmark times."""

from dataclasses import dataclass
from random import Random
from typing import Any, Literal

from .routes import BACKEND, COMPILE, COMPILE_LAYERS, CONVERT, EAGER, FP8, LIGER, TORCHAO, Route

# Between the first step and the timed ones.
WARM_UP_STEPS = 2
_CONVERT, _BACKEND = (CONVERT, EAGER), (BACKEND, COMPILE)
_BOTH = (CONVERT, *_BACKEND, COMPILE_LAYERS)
_WITH_EAGER = (*_BOTH, EAGER)
_EVERY, _LIGER = (*_WITH_EAGER, LIGER), (CONVERT, LIGER)
_FP8 = (*FP8, CONVERT, COMPILE_LAYERS)
_FP8_AND_TORCHAO = (*_FP8, *TORCHAO)

Work = Literal["training", "gradients", "inference", "decoding", "Trainer", "SFTTrainer"]


@dataclass(frozen=True)
class Row:
    # A class of transformers, and what differs from the defaults of its config.
    model: str
    config: dict[str, Any]
    routes: tuple[Route, ...]
    batch: int
    # Tokens in each row of the batch, or of the cache.
    length: int | None
    # Steps in one timed turn.
    steps: int
    work: Work = "training"
    # If given, each step has a length of its own, from this to `length`.
    shortest: int | None = None
    # In place of bf16 weights that all train: FP32 ones under autocast, or adapters.
    weights: Literal["fp32", "lora"] | None = None

    @property
    def is_crowded(self) -> bool:
        """More than two sides would not fit together with their activations and Adam's state."""
        return len(self.routes) > 2

    def contests(self) -> list[tuple[Route, list[Route]]]:
        """Each route of ours, with each group of its rivals."""
        return [
            (ours, present)
            for ours in self.routes
            for group in ours.rivals
            if (present := [rival for rival in group if rival in self.routes])
        ]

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
_LLAMA3_8B_SMALL_HEAD = "LlamaForCausalLM", _LLAMA3_8B_4_LAYERS[1] | {"vocab_size": 32768}
_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "use_cache": False}
_QWEN3_06B = (
    "Qwen3ForCausalLM",
    _QWEN3
    | {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
)
_QWEN3_30B_2_LAYERS = "Qwen3MoeForCausalLM", _QWEN3 | {"num_hidden_layers": 2}
_GPT_OSS_20B_2_LAYERS = (
    "GptOssForCausalLM",
    {"num_hidden_layers": 2, "num_local_experts": 32, "use_cache": False},
)
_GEMMA3_1B = (
    "Gemma3ForCausalLM",
    {
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
        "use_cache": False,
    },
)

# In the order of their turns.
ROWS = {
    **{
        f"decode{batch}-{method}": Row(*_LLAMA3_8B_4_LAYERS, routes, batch, 256, 50, "decoding")
        for method, routes in (("convert", _CONVERT), ("backend", _BACKEND))
        for batch in (1, 32)
    },
    "gpt2-convert": Row(*_GPT2, _CONVERT, batch=16, length=1024, steps=2),
    "llama8b": Row(*_LLAMA3_8B_4_LAYERS, _BOTH, batch=4, length=2048, steps=2),
    "qwen3-moe": Row(*_QWEN3_30B_2_LAYERS, _WITH_EAGER, batch=4, length=2048, steps=3),
    "gpt-oss": Row(*_GPT_OSS_20B_2_LAYERS, _WITH_EAGER, batch=4, length=1024, steps=3),
    "vit-backend": Row("ViTForImageClassification", {"num_labels": 1000}, _BACKEND, 128, None, 3),
    "bert-backend": Row("BertForMaskedLM", {}, _BACKEND, batch=32, length=512, steps=3),
    "gpt2-backend": Row(*_GPT2, _BACKEND, batch=16, length=1024, steps=3),
    "llama1b": Row(*_LLAMA3_1B, _EVERY, batch=4, length=2048, steps=3),
    "llama1b-fp32": Row(*_LLAMA3_1B, _BOTH, batch=4, length=2048, steps=3, weights="fp32"),
    "llama1b-lora": Row(*_LLAMA3_1B, _BOTH, batch=4, length=2048, steps=3, weights="lora"),
    "llama1b-fp8": Row(*_LLAMA3_1B, _FP8_AND_TORCHAO, batch=4, length=2048, steps=3),
    "llama8b-fp8": Row(*_LLAMA3_8B_SMALL_HEAD, _FP8_AND_TORCHAO, 4, 2048, 3, "gradients"),
    "qwen3-moe-fp8": Row(*_QWEN3_30B_2_LAYERS, _FP8, batch=8, length=2048, steps=3),
    "qwen3": Row(*_QWEN3_06B, _EVERY, batch=4, length=2048, steps=3),
    "gemma3": Row(*_GEMMA3_1B, _EVERY, batch=2, length=2048, steps=3),
    "llama1b-trainer": Row(*_LLAMA3_1B, _LIGER, 4, 2048, 3, "Trainer"),
    "llama1b-sft": Row(*_LLAMA3_1B, _LIGER, 4, 2048, 3, "SFTTrainer"),
    # Apart from the rows above, since Liger's first step on experts can take minutes.
    "qwen3-moe-liger": Row(*_QWEN3_30B_2_LAYERS, _LIGER, batch=4, length=2048, steps=3),
    "gpt-oss-liger": Row(*_GPT_OSS_20B_2_LAYERS, _LIGER, batch=4, length=1024, steps=3),
    "llama-lengths": Row(*_LLAMA3_1B, _CONVERT, batch=4, length=1024, steps=8, shortest=256),
    "bert-lengths": Row("BertModel", {}, _CONVERT, 32, 512, 16, "inference", shortest=64),
}
