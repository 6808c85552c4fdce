"""Uses the package on a torch that has renamed every private name that `compat.py` looks up."""

import pkgutil
import re

import pytest
import torch

resolve_name = pkgutil.resolve_name


def public_name(name):
    if re.search(r"[.:]_[a-zA-Z]", name):
        raise AttributeError(name)
    return resolve_name(name)


pkgutil.resolve_name = public_name

import torch_cutlass  # noqa: E402


def gradients(linear, x, weight):
    with torch.autocast("cpu"):
        out = linear(linear(x, weight), weight)
    return out, *torch.autograd.grad(out.sum(), (x, weight))


x, weight = (torch.randint(-1, 2, (4, 4)).float().requires_grad_() for _ in range(2))
expected = gradients(torch.nn.functional.linear, x, weight)
torch.testing.assert_close(gradients(torch_cutlass.linear, x, weight), expected)
with torch.no_grad():
    torch.testing.assert_close(torch_cutlass.gemm_(torch.zeros(4, 4), x, weight), x @ weight)
print("trains")

import torch.distributed.tensor  # noqa: E402

torch.compile(lambda x: (2 * x).sum(), backend="aot_eager")(x).backward()
assert x.grad.unique().tolist() == [2]
compiled = torch.compile(torch_cutlass.linear, backend="aot_eager", fullgraph=True)
torch.testing.assert_close(gradients(compiled, x, weight), expected)
print("compiles")

with pytest.raises(RuntimeError, match=r"which torch_cutlass needs for vmap"):
    torch.func.vmap(torch_cutlass.linear, (0, None))(x, weight)
with pytest.raises(RuntimeError, match=r'which torch_cutlass needs for backend="cutlass"'):
    import torch_cutlass.compiler.backend
print("refuses")
