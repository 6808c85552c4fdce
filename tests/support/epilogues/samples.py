"""Data for any epilogue, the planner's problem for them, and the check of the results."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from tests.support.emulator.steps import dtype_of, run_plan, view_of
from tests.support.epilogues.graphs import random_epilogue
from tests.support.epilogues.reference import HALVES, bounds, stored
from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.epilogues import graph
from torch_cutlass.catalog.epilogues.activations import FORMULAS
from torch_cutlass.catalog.epilogues.backward import backward
from torch_cutlass.catalog.epilogues.graph import Epilogue
from torch_cutlass.catalog.epilogues.stages import stages
from torch_cutlass.catalog.operations import CUSTOM
from torch_cutlass.catalog.shipped.rows import Row, expand
from torch_cutlass.planner.problem import Problem

INDICES = {
    "u8": (0, 1, 1, 2, 200),
    "s32": (-1, 0, 1, 2, 3),
    "s64": (-1, 1, 2, 1 << 32, (1 << 32) + 1),
}
# Of each row of `a`, so that a product is about as large for any K.
TERMS = 12


def kernel(op, schedule, tile, dtype="bf16"):
    """`op` is a shipped one's name, or an epilogue."""
    is_custom = isinstance(op, Epilogue)
    (spec,) = expand(Row("dsl", CUSTOM if is_custom else op, "rc", schedule, tile, (dtype,)))
    return replace(spec, graph=op.text) if is_custom else spec


@dataclass
class Sample:
    epilogue: Epilogue
    # Any batch axes, M and N.
    shape: tuple[int, ...]
    k: int = 64
    dtype: torch.dtype = torch.bfloat16
    activation: str | None = None
    # The optional ports that the call leaves out.
    absent: tuple[str, ...] = ()
    operation: str = CUSTOM
    # Of the RESULT ports, if that is not `dtype`.
    result: torch.dtype | None = None
    scalars: dict = field(default_factory=dict)
    device: str = "cpu"
    # The inputs that must be above zero.
    positive: tuple[str, ...] = ()

    @cached_property
    def tensors(self):
        """Sums are exact in FP32. Most are in 16 bits too, and tie with many of the inputs."""
        (*batch, m, n), k = self.shape, self.k
        draw = {"generator": torch.Generator(self.device).manual_seed(0), "device": self.device}

        def dyadic(shape, limit, steps):
            return torch.randint(-limit * steps, limit * steps + 1, shape, **draw) / steps

        a = dyadic((*batch, m, k), 1, 1) * (torch.rand(m, k, **draw) * k < TERMS * 1.5)
        a[..., 2::3, :] *= 1 + 2**-7
        weights = ("b", "b_up")[: max(1, self.epilogue.products)]
        found = {"a": a} | {name: dyadic((*batch, n, k), 1, 16).mT for name in weights}
        found = {name: x.to(self.dtype) for name, x in found.items()}
        shapes = {graph.ROW: (n,), graph.COLUMN: (*batch, m, 1), graph.PAIRS: (*batch, m, n // 2)}
        for port in self.epilogue.inputs:
            shape = shapes.get(port.kind, self.shape)
            if port.dtype in INDICES:
                choices = torch.tensor(INDICES[port.dtype], device=self.device)
                x = choices[torch.randint(len(choices), shape, **draw)]
            else:
                x = dyadic(shape, 2, 4) + dyadic(shape, 1, 1) * torch.rand(shape, **draw) / 4
            x = x.abs() + 0.25 if port.name in self.positive else x
            if port.kind != graph.SCALAR and port.name not in self.absent:
                found[port.name] = x.to(self.dtype_of(port))
        return found

    @property
    def inputs(self):
        return {
            x.name: self.tensors[x.name] for x in self.epilogue.inputs if x.name in self.tensors
        }

    @property
    def outputs(self):
        return [x for x in self.epilogue.outputs if x.name not in self.absent]

    @property
    def products(self):
        a, *weights = (self.tensors[x].double() for x in ("a", "b", "b_up") if x in self.tensors)
        return [a @ b for b in weights]

    @property
    def wide(self):
        return torch.promote_types(self.dtype, torch.float32)

    def dtype_of(self, port):
        named = {graph.OPERAND: self.dtype, graph.RESULT: self.result or self.dtype}
        named[graph.ACCUMULATOR] = self.wide
        return named.get(port.dtype) or getattr(torch, DTYPES[port.dtype].torch_name)

    @property
    def problem(self):
        views = {name: view_of(name, tensor) for name, tensor in self.tensors.items()}
        operands = {name: views.pop(name) for name in ("a", "b", "b_up") if name in views}
        is_custom = self.operation == CUSTOM
        is_wide = is_custom and not (self.result or stages(self.epilogue).takes_narrow_products)
        return Problem(
            self.operation,
            out_dtype=dtype_of(self.wide if is_wide else self.result or self.dtype),
            inputs=views,
            wanted=tuple(x.name for x in self.outputs if x.is_optional),
            custom=self.epilogue if is_custom else None,
            has_scalars=bool(self.scalars),
            activation=self.activation,
            **operands,
        )

    @cached_property
    def bounds(self):
        products = self.products
        inputs = {name: products[0].new_tensor(x) for name, x in self.scalars.items()} | self.inputs
        for port in self.epilogue.inputs:
            inputs.setdefault(port.name, products[0].new_tensor(port.kind == graph.SCALAR))
            if port.kind == graph.PAIRS:
                inputs[port.name] = inputs[port.name].repeat_interleave(2, -1)
        return bounds(self.outputs, products, inputs, self.activation, self.result or self.dtype)

    def check(self, results):
        for output, result, ends in zip(self.outputs, results, self.bounds, strict=True):
            assert (result.dtype, result.shape) == (self.dtype_of(output), ends[0].shape)
            found, (low, high) = result.double(), (stored(x, result.dtype) for x in ends)
            if len(wrong := (~((low <= found) & (found <= high))).nonzero()):
                at = tuple(wrong[0].tolist())
                raise AssertionError(
                    f"{len(wrong)} of {found.numel()} values of {output} are wrong: "
                    f"{found[at]} at {at} is outside [{low[at]}, {high[at]}]"
                )

    def check_plan(self, plan):
        self.check(run_plan(plan, self.tensors, self.scalars))


def dtype_for(seed):
    return ("bf16", "f16")[seed // 4 % 2]


def random_call(seed):
    """The activation and the absent outputs of that seed's epilogue."""
    epilogue = random_epilogue(seed)
    return {
        "activation": list(FORMULAS)[seed // 3 % len(FORMULAS)]
        if epilogue.takes_activation
        else None,
        "absent": tuple(x.name for x in epilogue.outputs if x.is_optional and seed % 4 == 3),
    }


def random_sample(seed, shape, k=64, **changes):
    """An odd N loses a column if the epilogue has pairs."""
    epilogue, (*others, n) = random_epilogue(seed), shape
    call = {"dtype": HALVES[dtype_for(seed)], **random_call(seed), **changes}
    return Sample(epilogue, (*others, n - n % 2 * epilogue.has_pairs), k, **call)


def backward_sample(seed, shape, **changes):
    """Its operands, whose K is 0, only give it a shape and a dtype."""
    forward = random_sample(seed, shape, 0, **changes)
    graph = backward(forward.epilogue)
    return replace(
        forward,
        epilogue=graph,
        absent=(),
        activation=forward.activation if graph.takes_activation else None,
        result=forward.wide if forward.dtype == torch.float16 else forward.dtype,
    )
