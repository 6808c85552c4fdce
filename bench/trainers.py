"""Training steps inside Hugging Face's `Trainer` or TRL's `SFTTrainer`, which read the logits."""

from collections.abc import Callable
from importlib import import_module
from tempfile import gettempdir
from time import perf_counter
from typing import Any

import torch
import transformers

from .rows import Row
from .workloads import LEARNING_RATE

# The library of each, and the name of its arguments' class.
TRAINERS = {"Trainer": ("transformers", "TrainingArguments"), "SFTTrainer": ("trl", "SFTConfig")}


class _Clock(transformers.TrainerCallback):
    def __init__(self, device: torch.device) -> None:
        self.device, self.times = device, list[float]()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in (1, state.max_steps):
            torch.get_device_module(self.device).synchronize()
            self.times.append(perf_counter())


class InTrainer:
    """Each turn is a run of `train()`, whose first step is not timed."""

    def __init__(self, row: Row, model: Any, *, uses_liger: bool) -> None:
        name, arguments = TRAINERS[row.work]
        library, self.model, self.steps = import_module(name), model, row.steps
        rows = torch.randint(model.config.vocab_size, (row.batch * (row.steps + 1), row.length))
        data: Any = [{"input_ids": x, "labels": x} for x in rows]
        settings: dict[str, Any] = {}
        others = {}
        if name == "trl":
            data = import_module("datasets").Dataset.from_dict({"input_ids": rows.tolist()})
            settings, others = {"max_length": row.length}, {"processing_class": _tokenizer()}
        config = getattr(library, arguments)(
            gettempdir(),
            per_device_train_batch_size=row.batch,
            max_steps=row.steps + 1,
            learning_rate=LEARNING_RATE,
            bf16=True,
            use_cpu=model.device.type == "cpu",
            gradient_checkpointing=False,
            use_liger_kernel=uses_liger,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        self.clock = _Clock(model.device)
        kind = getattr(library, row.work)
        self.trainer = kind(model, config, train_dataset=data, callbacks=[self.clock], **others)
        self.trainer.remove_callback(transformers.PrinterCallback)

    def first_step(self) -> dict[str, list[float]]:
        return {"loss": [self.trainer.train().training_loss]}

    def steady_step(self) -> Callable[[], object]:
        return self.clock.times.clear

    def seconds_per_step(self) -> float:
        self.trainer.train()
        return (self.clock.times[-1] - self.clock.times[-2]) / self.steps


def _tokenizer() -> Any:
    """The rows are tokens already. TRL only asks it how to pad them."""
    tokenizers = import_module("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
