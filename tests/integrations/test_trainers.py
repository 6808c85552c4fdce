"""Hugging Face's and TRL's trainers follow the same course with a converted model."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.hf_models import VOCABULARY, build
from torch_cutlass import convert
from torch_cutlass.nn.converted.lazy.recipe import Snapshot
from torch_cutlass.ops.loss.derivatives import Loss

STEPS, ROWS = 2, 8
METRICS = {
    "Trainer": ("loss", "grad_norm"),
    "SFT": ("loss", "grad_norm", "entropy", "mean_token_accuracy"),
    "DPO": ("loss", "grad_norm", "entropy", "logits/chosen", "logps/rejected", "rewards/margins"),
}


def tokenizer():
    words = Tokenizer(models.WordLevel({str(x): x for x in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="1", pad_token="0"
    )


def trainer_of(kind, model, tokens, **settings):
    if kind == "Trainer":
        data = [{"input_ids": x, "labels": x.where(x % 3 > 0, -100)} for x in tokens]
        return transformers.Trainer(model, transformers.TrainingArguments(**settings), None, data)
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    columns, others = {"input_ids": tokens.tolist()}, {}
    if kind == "DPO":
        parts = {"prompt": tokens[:, :3], "chosen": tokens[:, 3:7], "rejected": tokens[:, 7:]}
        columns = {
            k: ["".join(f" {x}" for x in row) for row in v.tolist()] for k, v in parts.items()
        }
        others = {} if hasattr(model, "peft_config") else {"ref_model": deepcopy(model)}
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        **others,
    )


@patch("gc.collect", int)  # Late in the suite, each of a trainer's collections takes a second.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("lora", "checkpoints", "parts"), [(0, 0, 1), (0, 1, 2), (1, 1, 1), (1, 0, 2)]
)
@pytest.mark.parametrize("kind", METRICS)
def test_a_trainer(device, tmp_path, kind, lora, checkpoints, parts):
    plain, tokens = build("llama").float().train(), torch.randint(2, VOCABULARY, (ROWS, 10))
    if lora:
        plain = get_peft_model(
            plain, LoraConfig(r=8, task_type="CAUSAL_LM", init_lora_weights=False)
        )

    def course(model):
        trainer = trainer_of(
            kind,
            model,
            tokens,
            output_dir=tmp_path,
            per_device_train_batch_size=ROWS // STEPS // parts,
            gradient_accumulation_steps=parts,
            gradient_checkpointing=bool(checkpoints),
            max_steps=STEPS,
            optim="sgd",
            learning_rate=0.5,
            bf16=False,
            logging_steps=1,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer.train()
        logs = trainer.state.log_history[:STEPS]
        return [[x[name] for name in METRICS[kind]] for x in logs], [*model.parameters()]

    expected = course(deepcopy(plain))
    with (
        patch.object(Snapshot, "logits", side_effect=AssertionError("the logits were computed")),
        patch.object(Loss, "sweep", autospec=True, side_effect=Loss.sweep) as sweeps,
    ):
        found = course(convert(plain, replace_all=True))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
    assert sweeps.call_count >= STEPS * parts
