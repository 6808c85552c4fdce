"""One step of an unchanged Hugging Face model, with random weights."""

from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from examples.generate_llama import Decoder

from .rows import Row

LEARNING_RATE = 1e-4
LORA_RANK = 16
PROMPT_LENGTH = 16
COMPARED_LOGITS = 1024


def model_class(row: Row) -> Any:
    return getattr(transformers, row.model)


def build(row: Row, device: torch.device) -> nn.Module:
    """With the same weights in every process."""
    torch.manual_seed(0)
    config = model_class(row).config_class(**row.config)
    with device:
        dtype = torch.float32 if row.weights == "fp32" else torch.bfloat16
        model = model_class(row)._from_config(config, dtype=dtype)
    # GPT-2 names no loss, and the warning that transformers would log breaks a graph.
    model.loss_type = model.loss_type or "ForCausalLM"
    if row.weights == "lora":
        peft = import_module("peft")
        settings = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, settings)
    return model.train(row.work not in ("inference", "decoding"))


def batches(row: Row, model: Any, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The inputs and labels of each step, all made before the first."""
    config = model.config

    def batch(length: int | None) -> tuple[Tensor, Tensor]:
        if model.main_input_name == "pixel_values":
            shape = row.batch, config.num_channels, config.image_size, config.image_size
            labels = torch.randint(config.num_labels, (row.batch,))
            return torch.randn(shape, dtype=model.dtype), labels
        tokens = torch.randint(config.vocab_size, (row.batch, length))
        return tokens, tokens

    with model.device:
        if row.shortest:
            return iter([batch(x) for x in row.untimed_lengths() + row.timed_lengths(seed)])
        return repeat(batch(row.length))


def compiled_by_layer(model: Any, **settings: Any) -> Callable[..., Any]:
    """For a causal language model: a graph for a layer, the last norm, and the head and its loss.

    The rest is eager, so transformers can see that the mask is causal and pass attention none.
    """
    decoder = model.get_decoder()
    for module in (*decoder.layers, decoder.norm):
        module.compile(**settings)

    @torch.compile(**settings)
    def loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return model.loss_function(model.lm_head(hidden), labels, model.config.vocab_size)

    def forward(input_ids: Tensor, labels: Tensor) -> SimpleNamespace:
        return SimpleNamespace(loss=loss(decoder(input_ids).last_hidden_state, labels))

    return forward


class Training:
    """Forward and backward, then a fused AdamW step unless the row's work is only gradients."""

    def __init__(self, row: Row, model: Any, forward: Callable[..., Any], seed: int) -> None:
        self.model, self.forward = model, forward
        self.trained = [x for x in model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, LEARNING_RATE, fused=True)
        self.updates = row.work == "training"
        self.autocast = torch.autocast(model.device.type, torch.bfloat16, row.weights == "fp32")
        self.batches = batches(row, model, seed)

    def forward_pass(self) -> Tensor:
        inputs, labels = next(self.batches)
        with self.autocast:
            return self.forward(**{self.model.main_input_name: inputs}, labels=labels).loss

    def step(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.forward_pass()
        loss.backward()
        if self.updates:
            self.optimizer.step()
        return loss.detach()

    def first_step(self) -> dict[str, list[float]]:
        loss = self.step()
        norms = [p.grad.norm(dtype=torch.float32) for p in self.trained]
        return {"loss": [loss.item()], "gradient norm": [torch.stack(norms).norm().item()]}

    def steady_step(self) -> Callable[[], object]:
        return self.step

    def rewind(self) -> None:
        """Training can go on for ever."""


class Inference:
    """An eager forward pass of an encoder."""

    def __init__(self, row: Row, model: Any, forward: Callable[..., Any], seed: int) -> None:
        self.model, self.forward, self.batches = model, forward, batches(row, model, seed)
        self.forward_pass = self.step

    @torch.inference_mode()
    def step(self) -> Tensor:
        tokens, _ = next(self.batches)
        return self.forward(tokens).last_hidden_state

    def first_step(self) -> dict[str, list[float]]:
        return {"hidden states": self.step()[:, -1].flatten().tolist()}

    def steady_step(self) -> Callable[[], object]:
        return self.step

    def rewind(self) -> None:
        """A step leaves nothing behind."""


class Decoding:
    """One token for each row, from a CUDA graph. Attention reads the whole cache, full or not."""

    def __init__(self, row: Row, model: Any, forward: Callable[..., Any], seed: int) -> None:
        self.model, shape = model, (row.batch, PROMPT_LENGTH)
        prompt = torch.randint(model.config.vocab_size, shape, device=model.device)
        self.decoder = Decoder(model, prompt, row.length, forward)
        self.first_token, self.forward_pass = prompt[:, :1], self.decoder.step
        self.steady_step = self.decoder.step_and_capture
        self.rewind = self.decoder.cache.reset

    def first_step(self) -> dict[str, list[float]]:
        # Rounding could make the two sides pick different tokens.
        self.decoder.token.copy_(self.first_token)
        return {"logits": self.decoder.step()[..., :COMPARED_LOGITS].flatten().tolist()}


Workload = Training | Inference | Decoding
WORKLOADS = {
    "training": Training,
    "gradients": Training,
    "inference": Inference,
    "decoding": Decoding,
}
