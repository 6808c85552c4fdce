"""What the tests of the compile backend share."""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch._dynamo.utils import detect_fake_mode
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.virtualized import V

import torch_cutlass

REPLACE_ALL = {"cutlass.replace_all": True}


def compiled(function, options=REPLACE_ALL, **keywords):
    torch.compiler.reset()
    torch_cutlass.compile_report(clear=True)
    return torch.compile(function, backend="cutlass", options=options, fullgraph=True, **keywords)


@contextmanager
def interpreted():
    """Inductor runs all its passes, but then the graphs, which this yields, are interpreted.

    Generated C++ takes seconds a kernel to compile.
    """
    graphs = []

    def interpret(module, inputs, is_inference=False, **_):
        compile_fx.view_to_reshape(module)
        with V.set_fake_mode(detect_fake_mode(inputs)), torch.no_grad():
            compile_fx.fake_tensor_prop(module, inputs)
            compile_fx._recursive_post_grad_passes(module, is_inference)
        graphs.append(module.graph)
        return make_boxed_func(torch.fx.Interpreter(module).run)

    compile_graph = compile_fx.compile_fx

    def outermost(*args, **kwargs):
        with mock.patch.object(compile_fx, "compile_fx", compile_graph):
            return compile_graph(*args, **kwargs, inner_compile=interpret)

    with (
        mock.patch.object(compile_fx, "compile_fx", outermost),
        functorch_config.patch(enable_autograd_cache=False),
    ):
        yield graphs


def fusions(graph):
    """How many products took in each list of things."""
    outcomes = torch_cutlass.compile_report().fused
    return Counter(" + ".join(outcome.fused) for outcome in outcomes if outcome.graph == graph)


def calls(graph):
    """How often the graph calls each op, by its name."""
    return Counter(getattr(node.target, "_opname", None) for node in graph.nodes)


def _evaluate(function, arguments):
    """The results, and the gradients of a random mix of them."""
    results = function(*arguments)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [x for x in arguments if x.requires_grad]
    if not leaves:
        return results
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    return [*results, *torch.autograd.grad(results, leaves, seeds, materialize_grads=True)]


def assert_as_accurate(ours, eager, *arguments):
    """Against FP64, results and gradients err by at most twice what eager mode's do."""
    exact = _evaluate(
        eager, [x.detach().double().requires_grad_(x.requires_grad) for x in arguments]
    )
    actual, theirs = (_evaluate(function, arguments) for function in (ours, eager))
    norm = partial(torch.linalg.vector_norm, dtype=torch.float64)
    for index, (x, y, truth) in enumerate(zip(actual, theirs, exact, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        rounding = torch.finfo(y.dtype).eps * norm(truth)
        assert norm(x - truth) <= 2 * norm(y - truth) + rounding, f"value {index}"
