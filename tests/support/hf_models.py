"""Small Hugging Face models from their configs, and what the tests compare of them."""

from copy import deepcopy

import torch
import torch.nn.functional as F
import transformers

import torch_cutlass
from tests.support.cases import wide

# No multiple of 8, as GPT-2's and BERT's are not.
VOCABULARY = 251
IMAGE = 32


def _sizes(width, layers):
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 2}


def _gpt2(width, layers):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    config = transformers.GPT2Config(**_sizes(width, layers), **tokens, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def _llama(width, layers):
    config = transformers.LlamaConfig(
        **_sizes(width, layers),
        vocab_size=VOCABULARY,
        intermediate_size=3 * width,
        num_key_value_heads=1,
        eos_token_id=None,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _bert(width, layers):
    sizes = {**_sizes(width, layers), "intermediate_size": 4 * width}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, vocab_size=VOCABULARY))


def _distilbert(width, layers):
    sizes = {**_sizes(width, layers), "hidden_dim": 4 * width, "vocab_size": VOCABULARY}
    return transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**sizes))


def _vit(width, layers):
    sizes = {**_sizes(width, layers), "intermediate_size": 4 * width}
    config = transformers.ViTConfig(**sizes, image_size=IMAGE, patch_size=8, num_labels=10)
    return transformers.ViTForImageClassification(config)


MODELS = {"gpt2": _gpt2, "llama": _llama, "bert": _bert, "distilbert": _distilbert, "vit": _vit}


TOKENS = torch.arange(16).view(2, 8)


@torch.no_grad()
def logits_of(model):
    return model(TOKENS.to(model.device)).logits


def assert_near(actual, expected, limit):
    assert actual.shape == expected.shape
    assert (wide(actual) - wide(expected)).norm() <= limit * wide(expected).norm()


def quantized(model, precision, **settings):
    """For "int4", it swaps the layers that a precision would take."""
    if precision != "int4":
        return torch_cutlass.convert(model, precision, **settings)
    report = torch_cutlass.conversion_report(torch_cutlass.convert(deepcopy(model), "fp8"))
    for name in report.names("fp8"):
        layer = torch_cutlass.nn.Int4Linear.from_linear(model.get_submodule(name), group_size=32)
        model.set_submodule(name, layer)
    return model


def build(name, width=16, layers=2):
    """In evaluation mode, with biases that are not zero."""
    model = MODELS[name](width, layers).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.detach().normal_(std=0.1)
    return model


def batch_for(model, batch=2, length=6):
    """An input and its labels."""
    if model.main_input_name == "pixel_values":
        # Values that every dtype holds exactly.
        images = torch.randn(batch, 3, IMAGE, IMAGE).bfloat16().float()
        return images, torch.randint(10, (batch,))
    tokens = torch.randint(VOCABULARY, (batch, length))
    return tokens, tokens.roll(-1, 1)


def converted_copy(model):
    return torch_cutlass.convert(deepcopy(model), replace_all=True)


def logits_and_gradients(model, inputs):
    """Both by name. The loss is computed outside the model, so in one way for all routes."""
    x, labels = (tensor.to(model.device) for tensor in inputs)
    logits = model(x).logits
    loss = F.cross_entropy(logits.flatten(0, -2).double(), labels.flatten())
    named = model.named_parameters()
    parameters = {n.removeprefix("_orig_mod."): p for n, p in named if p.requires_grad}
    gradients = torch.autograd.grad(loss, list(parameters.values()))
    return {"logits": logits.detach(), **dict(zip(parameters, gradients, strict=True))}


def assert_as_accurate_as(actual, pytorch, exact):
    """The logits, and the gradients taken together, have at most twice PyTorch's error."""
    assert actual.keys() == exact.keys()
    for names in (["logits"], exact.keys() - {"logits"}):
        ours, theirs = (
            torch.stack([(wide(results[name]) - exact[name]).norm() for name in names]).norm()
            for results in (actual, pytorch)
        )
        assert ours <= 2 * theirs
