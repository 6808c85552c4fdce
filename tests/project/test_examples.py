"""The examples at a small size."""

from copy import deepcopy
from types import SimpleNamespace

import custom_epilogue
import fine_tune
import generate_llama
import pytest
import torch
import train_gpt2
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.cases import Calls
from tests.support.compiling import interpreted
from tests.support.hf_models import VOCABULARY, build, converted_copy

TINY = "--steps 10 --width 32 --layers 1 --context 16 --batch 4 --learning-rate 1e-2"


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize("route", ["convert", "compile"])
def test_gpt2_learns_as_with_pytorch(route, capsys):
    def losses(route):
        train_gpt2.main(f"--route {route} {TINY}".split())
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    torch.compiler.reset()
    with interpreted(), torch._inductor.config.patch(fallback_random=True):
        first, last = losses(route)
    assert [first, last] == pytest.approx(losses("pytorch"), rel=1e-3)
    assert last < 0.75 * first


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize("rank", ["0", "4"])
def test_fine_tuning_follows_pytorch(rank, tmp_path, monkeypatch, capsys):
    def tokenizer(text, **_):
        return SimpleNamespace(input_ids=torch.tensor([[*text[:6].encode()] * 9]) % VOCABULARY)

    def losses(route):
        flags = ["--model", str(tmp_path), "--rank", rank, "--route", route]
        fine_tune.main([*flags, "--context", "16", "--learning-rate", "1e-2"])
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    build("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(fine_tune.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    ours = losses("convert")
    assert ours == pytest.approx(losses("pytorch"), rel=1e-3)
    assert ours[-1] < ours[0]


@pytest.mark.usefixtures("no_gpu")
def test_the_llama_example_reports_and_generates(capsys):
    generate_llama.main(["--tokens", "3", "--width", "16", "--layers", "1"])
    *report, _, tokens = capsys.readouterr().out.splitlines()
    assert "down_proj(silu(gate_proj) * up_proj)" in "".join(report)
    assert len(tokens.split(",")) == 3


@pytest.mark.usefixtures("no_gpu")
def test_the_epilogue_example_plans_a_fused_kernel_and_learns(capsys):
    custom_epilogue.main([])
    kernel, *_, first, _, last = capsys.readouterr().out.splitlines()
    assert "_epilogue_" in kernel
    assert float(last.split()[-1]) < float(first.split()[-1]) / 2


@pytest.mark.parametrize("count", [1, 2, 9])
def test_the_tokens_are_those_of_transformers(count, device):
    model = build("llama", width=64).to(device, torch.float64)
    prompt = torch.randint(VOCABULARY, (3, 5), device=device)
    expected = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False
    )
    actual = generate_llama.generate(converted_copy(model), prompt, count)
    assert actual.tolist() == expected[:, 5:].tolist()


def test_a_decoding_step_is_fit_for_a_cuda_graph():
    """It reads no value on the host and uploads none, and a record of it advances the state."""
    model, prompt = converted_copy(build("llama")), torch.randint(VOCABULARY, (2, 5))
    decoder = generate_llama.Decoder(model, prompt, capacity=16)
    with Calls() as calls:
        decoder.step()
    assert not {"_local_scalar_dense", "nonzero", "lift_fresh", "equal"} & set(calls.names)
    replay = make_fx(lambda _: decoder.step())(prompt)
    twin = deepcopy(decoder)
    for _ in range(3):
        torch.testing.assert_close(replay(prompt), twin.step(), rtol=0, atol=0)
