"""Which layers `convert` leaves as they are, and that a mistake loses no weight."""

from copy import deepcopy

import peft
import pytest
import torch
from torch import nn

from tests.conversion.test_float8 import kept, mlp
from tests.support.cases import Calls
from tests.support.hf_models import build, logits_of
from torch_cutlass import conversion_report, convert
from torch_cutlass.conversion import precisions


def products(model, x):
    with torch.no_grad(), Calls() as calls:
        model(x)
    return [name for name in calls.names if name in ("addmm", "linear", "scaled_gemm")]


@pytest.mark.parametrize(
    ("attribute", "entry"),
    [
        ("_keep_in_fp32_modules", "mlp.down_proj"),
        ("_keep_in_fp32_modules", "layers.*.mlp.down_proj"),
        ("_keep_in_fp32_modules_strict", "down_proj"),
        ("_keep_in_fp32_modules_strict", "down_proj.weight"),
    ],
)
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_layer_that_its_model_keeps_in_fp32(attribute, entry, has_adapter):
    model = build("llama", 128, 1)
    setattr(model, attribute, {entry})
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["down_proj"]))
    narrow = conversion_report(convert(model, "fp8")).names("fp8")
    assert (len(narrow), [name for name in narrow if "down_proj" in name]) == (6, [])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=64, target_modules=["q_proj", "lm_head"], modules_to_save=["o_proj"]),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    ],
    ids=["lora", "p-tuning"],
)
def test_adapters_keep_their_precision(config):
    model = peft.get_peft_model(build("llama", 128, 1), config)
    trained = [x for x in model.parameters() if x.requires_grad]
    narrow = conversion_report(convert(model, "fp8_inference", replace_all=True)).names("fp8")
    assert [id(x) for x in model.parameters() if x.requires_grad] == list(map(id, trained))
    assert (len(narrow), [name for name in narrow if "lm_head" in name]) == (7, [])


@pytest.mark.parametrize("container", [list, iter])
def test_excluding_a_block_excludes_its_layers(container):
    model = nn.ModuleDict({"text_out": mlp(), "text": mlp(), "vision": mlp()})
    convert(model, "fp8_inference", exclude=container(["text", "vision.2"]))
    assert conversion_report(model).names("kept") == ["text.0", "text.2", "vision.2"]


def test_a_shared_layer_is_excluded_by_either_name():
    model = nn.ModuleDict({"first": (layer := nn.Linear(64, 64)), "second": layer})
    assert kept(convert(model, "fp8", exclude=["second"])) == {"first": "it is excluded"}


@pytest.mark.parametrize("precision", [None, "fp8", "fp8_inference"])
def test_a_glob_that_matches_nothing_changes_nothing(precision):
    model = nn.ModuleDict({"text": mlp(), "vision": mlp()})
    with pytest.raises(ValueError, match="nothing in the model matches '2', 'Vision' in"):
        convert(model, precision, exclude=["text", "2", "Vision"])
    assert {type(x) for x in model.modules() if isinstance(x, nn.Linear)} == {nn.Linear}
    assert len(conversion_report(convert(model, "fp8")).names("fp8")) == 4


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_error_midway_loses_no_weight(error, monkeypatch):
    model, quantize, calls = build("llama", 128, 1), precisions.quantize_to_float8, []
    expected = logits_of(model)

    def failing(*args):
        calls.append(args)
        if len(calls) > 3:
            raise error
        return quantize(*args)

    monkeypatch.setattr(precisions, "quantize_to_float8", failing)
    with pytest.raises(error):
        convert(model, "fp8_inference")
    assert torch.equal(logits_of(model), expected)


@pytest.mark.parametrize("earlier", [None, "nothing", "fp8"])
def test_with_no_precision_an_excluded_layer_is_left_to_pytorch(earlier):
    model, x = mlp(), torch.randn(4, 64)
    if earlier != "nothing":
        convert(model, earlier, replace_all=True)
    convert(model, replace_all=True, exclude=["0"])
    assert products(model, x) == ["addmm", "scaled_gemm" if earlier == "fp8" else "linear"]
    assert ("0", "left", "it is excluded") in conversion_report(model).entries
    assert products(convert(model, "fp8", replace_all=True), x) == ["addmm", "scaled_gemm"]


def test_later_calls_obey_an_exclusion():
    model, x = nn.Sequential(mlp()), torch.randn(4, 64)
    convert(model, "fp8", exclude=["0.0"])
    replaced = deepcopy(model)
    replaced[0][0] = nn.Linear(64, 128)
    for each in (deepcopy(model), deepcopy(model[0]), nn.Sequential(model), replaced):
        convert(each, "fp8_inference", replace_all=True)
        assert products(each, x) == ["linear", "scaled_gemm"]


def test_a_training_layer_can_be_excluded_later_and_a_quantized_one_cannot():
    model, x = convert(mlp(), "fp8"), torch.randn(4, 64)
    convert(model, "fp8_inference", replace_all=True, exclude=["0"])
    assert products(model, x) == ["linear", "scaled_gemm"]
    with pytest.raises(ValueError, match="exclude covers 2, but it is quantized already"):
        convert(model, "fp8_inference", exclude=["2"])


@pytest.mark.parametrize("exclude", [None, [nn.Linear]], ids=str)
def test_exclude_takes_only_names(exclude):
    with pytest.raises(TypeError, match=r"convert: exclude is .* must be a list of globs"):
        convert(mlp(), "fp8", exclude=exclude)
