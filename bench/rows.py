"""The whole models that the benchmark times."""

from dataclasses import dataclass
from typing import Any, Literal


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
    decodes: bool = False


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

# In the order of their turns. Those that compile soonest come first, and have freed their weights
# by the time that the rows which need the most memory run.
ROWS = {
    **{
        f"decode{batch}-{method}": Row(*_LLAMA3_8B_4_LAYERS, method, batch, 256, 50, decodes=True)
        for method in ("convert", "backend")
        for batch in (1, 32)
    },
    "gpt2-convert": Row(*_GPT2, "convert", batch=16, length=1024, steps=2),
    "llama-backend": Row(*_LLAMA3_8B_4_LAYERS, "backend", batch=4, length=2048, steps=2),
    "vit-backend": Row("ViTForImageClassification", {"num_labels": 1000}, "backend", 128, None, 3),
    "bert-backend": Row("BertForMaskedLM", {}, "backend", batch=32, length=512, steps=3),
    "gpt2-backend": Row(*_GPT2, "backend", batch=16, length=1024, steps=3),
}
