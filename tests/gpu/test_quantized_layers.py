"""What only a GPU can show of the quantized layers: CUDA graphs, and a training run."""

from copy import deepcopy
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support.cases import normal
from tests.support.upstream_packers import saved
from torch_cutlass import conversion_report, convert, nn

DEVICE = "cuda"
STEPS, WINDOW = 300, 30
WORDS, CHOICES = 64, 4

LAYERS = {
    "int4": lambda: nn.Int4Linear.from_gptq(**saved("autogptq_act_order")),
    "row": lambda: nn.Float8Linear(128, 32),
    "block": lambda: nn.Float8Linear(128, 32, recipe="block"),
    "inference": lambda: nn.Float8Linear(128, 32).for_inference(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_graph_replays_both_passes_on_new_inputs(name):
    layer = LAYERS[name]().to(DEVICE, torch.bfloat16)
    x, grad = normal(48, 128, device=DEVICE).requires_grad_(), normal(48, 32, device=DEVICE)

    def step():
        out = layer(x)
        leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.detach().normal_(std=5)
    grad.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


def sentences(count, length):
    """Each word is one of four that the word two before it allows: the best loss is about 1.5."""
    allowed = torch.rand(WORDS, WORDS).argsort()[:, :CHOICES]
    words = torch.randint(WORDS, (count, length))
    for place in range(2, length):
        words[:, place] = allowed[words[:, place - 2], words[:, place] % CHOICES]
    return words


def final_loss(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, STEPS)
    losses = []
    for words in batches:
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = model(words[:, :-1]).logits
        loss = F.cross_entropy(logits.float().flatten(0, 1), words[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return fmean(map(float, losses[-WINDOW:]))


def test_a_transformer_trains_to_within_2_percent_of_bf16():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, vocab_size=WORDS, use_cache=False
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    batches = sentences(STEPS * 16, 33).to(DEVICE).chunk(STEPS)
    ours = [convert(deepcopy(model), precision) for precision in ("fp8", "fp8_block")]
    assert [len(conversion_report(each).names("fp8")) for each in ours] == [7, 7]
    expected, *losses = (final_loss(each, batches) for each in (model, *ours))
    # Without attention, which has only FP8 layers, the loss would stay near log(64) = 4.16.
    assert 1.4 < expected < 2
    assert losses == pytest.approx([expected] * 2, rel=0.02)


@pytest.mark.exclusive
@pytest.mark.parametrize("count", [6, 7, 8])
def test_a_model_that_fills_the_gpu_can_still_be_quantized(count):
    layers = (torch.nn.Linear(4096, 4096, False, DEVICE, torch.bfloat16) for _ in range(count))
    model, x = torch.nn.Sequential(*layers).requires_grad_(False), normal(8, 4096, device=DEVICE)
    expected = convert(deepcopy(model), "fp8_inference")(x)
    torch.cuda.empty_cache()
    # Room for three of the quantized weights.
    room = torch.cuda.memory_reserved() + (52 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        convert(model, "fp8_inference")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("name", ["int4", "inference"])
def test_the_backend_compiles_a_quantized_layer(name):
    layer, x = LAYERS[name]().to(DEVICE, torch.bfloat16), normal(2, 24, 128, device=DEVICE)
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, backend="cutlass", fullgraph=True)(x), layer(x))
