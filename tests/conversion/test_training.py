"""With every fusion on, training on real text follows the unconverted model's loss curve."""

from pydoc_data.topics import topics

import fine_tune
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

from tests.installs.real_blocks import MODEL
from tests.support.cases import Calls
from tests.support.hf_models import converted_copy
from torch_cutlass import conversion_report

TEXT = "\n".join(topics.values())


def curves(theirs, windows, steps, batch, learning_rate):
    """The converted model's losses, and the model's own."""
    ours, were_computed = converted_copy(theirs), []
    with torch.autocast(windows.device.type, torch.bfloat16, enabled=windows.is_cuda):
        report = conversion_report(ours)
        with Calls() as calls:
            ours(windows[:batch])
    assert not report.names("left")
    assert sum(map(calls.names.count, ("_heads_gemm", "_prepare_heads"))) == len(ours.model.layers)
    assert not {"rsqrt", "silu", "mm", "addmm"} & set(calls.names)
    ours.register_forward_hook(lambda _, args, out: were_computed.append(out.logits.is_computed))
    losses = [[*fine_tune.train(x, windows, steps, batch, learning_rate)] for x in (ours, theirs)]
    assert were_computed == [False] * steps
    return torch.tensor(losses)


@pytest.mark.gpu
def test_a_small_qwen3_learns_from_bytes_under_autocast():
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = Qwen3Config(**sizes, **heads, vocab_size=256, tie_word_embeddings=True)
    windows = torch.tensor([*TEXT.encode()], device="cuda").unfold(0, 64, 1)
    losses = curves(Qwen3ForCausalLM(config).cuda(), windows, 200, 16, learning_rate=1e-3)
    ours, theirs = losses.unflatten(1, (-1, 20)).mean(2)
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0)
    assert ours[-1] < 0.6 * ours[0]


def test_a_pretrained_model_is_fine_tuned():
    """Its first four layers, which have much to learn without the others."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot fetch {MODEL}: {error}")
    del model.model.layers[4:]
    model.config.num_hidden_layers = 4
    windows = tokenizer(TEXT[:2000], return_tensors="pt").input_ids[0].unfold(0, 32, 1)
    ours, theirs = curves(model.train(), windows, 6, 2, learning_rate=3e-4)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert ours[-1] < 0.75 * ours[0]
