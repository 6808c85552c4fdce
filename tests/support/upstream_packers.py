"""Layers with known weights, packed by AutoGPTQ's, GPTQModel's and AutoAWQ's own code.

Those projects do not install beside our torch and transformers, so their output is kept in
upstream_packers.safetensors. To test against their code, or to write that file again:

    pip install --no-deps --target FOLDER auto-gptq==0.7.1 autoawq==0.2.9 gptqmodel==7.3.4 \
        accelerate psutil pypcre logbar device-smi threadpoolctl tokenicer defuser
    PYTHONPATH=FOLDER pytest tests/checkpoints/test_checkpoints.py
    PYTHONPATH=FOLDER python -m tests.support.upstream_packers \
        tests/support/upstream_packers.safetensors
"""

import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

PROJECTS = ("auto_gptq", "awq", "gptqmodel")
SAVED = Path(__file__).with_suffix(".safetensors")


def scrambled(*shape, below, seed):
    """The same in every version of torch, as its random numbers need not be."""
    index = torch.arange(torch.Size(shape).numel()) + 1000 * seed
    return (index * index * 7919 % 10007 % below).view(shape)


@dataclass(frozen=True)
class Sample:
    packer: str
    bits: int = 4
    k: int = 128
    group_size: int = 32
    symmetric: bool = False
    act_order: bool = False
    n: int = 32

    def parts(self):
        """Levels (K, N), scales and zeros (groups, N), and the group of each row."""
        g_idx = torch.arange(self.k) // (self.k if self.group_size == -1 else self.group_size)
        shape, count = (int(g_idx[-1]) + 1, self.n), 1 << self.bits
        if self.act_order:
            g_idx = g_idx[scrambled(self.k, below=10007, seed=1).argsort(stable=True)]
        zeros = scrambled(*shape, below=count, seed=2)
        zeros[0, 0] = 0
        if self.packer == "autogptq":  # A 0 wipes out those after it in its word.
            zeros = zeros.clamp(min=1)
            zeros[0, -1] = 0
        zeros = torch.full(shape, count // 2) if self.symmetric else zeros
        scales = 2.0 ** -(4 + scrambled(*shape, below=4, seed=3))
        return scrambled(self.k, self.n, below=count, seed=4), scales, zeros.float(), g_idx

    def linear(self):
        """Every value is exact in fp16 and in bf16."""
        levels, scales, zeros, g_idx = self.parts()
        layer = torch.nn.Linear(self.k, self.n).requires_grad_(False)
        layer.weight.copy_(((levels - zeros[g_idx]) * scales[g_idx]).T)
        layer.bias.copy_(scrambled(self.n, below=9, seed=5) / 4 - 1)
        return layer


SUPPORTED = {
    "autogptq_symmetric": Sample("autogptq", symmetric=True),
    "autogptq_act_order": Sample("autogptq", group_size=64, act_order=True),
    "autogptq_8_bits_one_group": Sample("autogptq", bits=8, k=96, group_size=-1),
    "autogptq_short_last_group": Sample("autogptq", k=320, group_size=256, act_order=True),
    "gptqmodel_v1": Sample("gptqmodel_v1"),
    "gptqmodel_v1_8_bits": Sample("gptqmodel_v1", bits=8, k=64, act_order=True),
    "gptqmodel_v2": Sample("gptqmodel_v2", k=256, group_size=128),
    "gptqmodel_v2_8_bits_symmetric": Sample("gptqmodel_v2", bits=8, k=64, symmetric=True),
    "awq": Sample("awq_gemm"),
    "awq_groups_of_96": Sample("awq_gemm", k=192, group_size=96),
}
UNSUPPORTED = {
    "2_bits": Sample("autogptq", bits=2, k=64),
    "3_bits": Sample("autogptq", bits=3, k=64),
    "groups_of_16": Sample("autogptq", k=64, group_size=16),
    "awq_gemv": Sample("awq_gemv", k=64, group_size=64, n=64),
}


def saved(name):
    tensors = load_file(SAVED).items()
    return {key.partition(".")[2]: x for key, x in tensors if key.startswith(f"{name}.")}


def _pack(sample):
    _, scales, zeros, g_idx = sample.parts()
    linear, sizes = sample.linear().half(), (sample.k, sample.n)
    if sample.packer == "autogptq":
        source = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        layer = source.QuantLinear(sample.bits, sample.group_size, *sizes, bias=True)
        layer.pack(linear, scales.T, zeros.T, g_idx.int())
    elif sample.packer == "awq_gemm":
        packer = import_module("awq.modules.linear.gemm").WQLinear_GEMM
        layer = packer.from_linear(linear, 4, sample.group_size, scales=scales, zeros=zeros)
    elif sample.packer == "awq_gemv":
        packer = import_module("awq.modules.linear.gemv").WQLinear_GEMV
        layer = packer.from_linear(linear, 4, sample.group_size, scales=scales.T, zeros=zeros.T)
    else:
        packer = import_module("gptqmodel.nn_modules.qlinear.torch").TorchLinear
        settings = sample.bits, sample.group_size, sample.symmetric, sample.act_order
        layer = packer(*settings, *sizes, bias=True)
        layer.pack_original(linear, scales.T, zeros.T, g_idx.int())
        if sample.packer == "gptqmodel_v1":
            config = SimpleNamespace(bits=sample.bits, pack_dtype=torch.int32)
            models = import_module("gptqmodel.utils.model")
            models.convert_gptq_v2_to_v1_format_module(layer, config)
    return layer.state_dict()


def main(path):
    # These packages' own `__init__` would import every model and kernel that they support.
    for name in (*PROJECTS, "awq.modules.linear", "gptqmodel.models"):
        sys.modules[name] = module_from_spec(find_spec(name))
    sys.modules["gptqmodel"].DEBUG_ON = False
    samples = (SUPPORTED | UNSUPPORTED).items()
    tensors = {f"{name}.{key}": x for name, each in samples for key, x in _pack(each).items()}
    save_file({key: x.contiguous() for key, x in tensors.items()}, path)


if __name__ == "__main__":
    main(sys.argv[1])
