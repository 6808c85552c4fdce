"""The ops, and the random cases of a seed."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.spec import KernelSpec

from . import (
    blas3,
    convolutions,
    dense,
    epilogues,
    extended,
    fused_gradients,
    grouped,
    loss,
    quantized,
    quantizing,
    rowwise,
)
from .draws import RUN, Draw, is_token_run, word
from .problems import Builder, Problem

FORCED_SHARE = 0.35


class Op(NamedTuple):
    build: Callable[[Builder], Problem]
    # Its share of the cases that force no kernel.
    weight: float


OPS = {
    "gemm": Op(dense.gemm, 12),
    "gemm_": Op(dense.gemm_in_place, 6),
    "linear": Op(dense.linear, 5),
    "gated_gemm": Op(dense.gated_gemm, 5),
    "complex_gemm": Op(dense.complex_gemm, 4),
    "scaled_gemm": Op(quantized.scaled_gemm, 7),
    "mixed_gemm": Op(quantized.mixed_gemm, 5),
    "grouped_gemm": Op(grouped.grouped_gemm, 13),
    "normalize": Op(rowwise.norm, 3),
    "prepare_heads": Op(rowwise.heads, 3),
    "heads_gemm": Op(rowwise.heads_gemm, 2),
    "quantize": Op(quantizing.quantize, 5),
    "float8_operands": Op(quantizing.float8_operands, 3),
    "sparse_gemm": Op(quantized.sparse_gemm, 5),
    "conv2d": Op(partial(convolutions.convolution, "conv2d"), 6),
    "conv3d": Op(partial(convolutions.convolution, "conv3d"), 3),
    "conv_transpose2d": Op(partial(convolutions.convolution, "conv_transpose2d"), 4),
    "quantized_conv2d": Op(convolutions.quantized_conv2d, 5),
    "syrk": Op(partial(blas3.rank_update, "syrk"), 4),
    "syr2k": Op(partial(blas3.rank_update, "syr2k"), 4),
    "symm": Op(partial(blas3.square_product, "symm"), 4),
    "trmm": Op(partial(blas3.square_product, "trmm"), 4),
    "fused_gradient": Op(fused_gradients.fused_gradient, 3),
    "extended": Op(extended.extended, 3),
    "fused": Op(epilogues.fused, 4),
    "linear_cross_entropy": Op(loss.cross_entropy, 3),
    "linear_log_probs": Op(loss.log_probs, 2),
    "softmax": Op(epilogues.softmax, 3),
    "limited_gemm": Op(epilogues.limited_gemm, 2),
}
# The ops that can run a kernel of each operation, if not just its namesake.
CALLERS = {
    "gemm": (*["gemm"] * 6, "gemm_", "gemm_", "linear", "gated_gemm", "syr2k"),
    "complex_gemm": ("complex_gemm", "complex_gemm", "gemm_", "symm"),
    "triangular_gemm": ("syrk",),
    "grouped_gated_gemm": ("grouped_gemm",),
    "grouped_scaled_gemm": ("grouped_gemm",),
    **dict.fromkeys(epilogues.FUSED, ("fused",)),
    **dict.fromkeys(epilogues.SOFTMAXES, ("softmax",)),
    # These have references of their own too.
    "gated_gemm": ("gated_gemm", "gated_gemm", "fused"),
    **dict.fromkeys(("activation_grad", "gate_grad"), ("fused_gradient", "fused")),
    "grouped_gate_grad": ("fused_gradient",),
    "conv2d": ("conv2d", "conv2d", "conv_transpose2d"),
    "conv3d": ("conv3d", "conv3d", "conv3d", "conv2d"),
}


class Cases:
    """Case number `index` depends only on the seed, the ops and the kernels that are loaded."""

    def __init__(self, seed: int, ops: Sequence[str], kernels: Sequence[KernelSpec]) -> None:
        if unknown := set(ops) - set(OPS):
            raise ValueError(f"the ops are {', '.join(OPS)}, not {', '.join(sorted(unknown))}")
        self._seed, self._ops = seed, list(ops or OPS)
        self._forcible = [
            (spec, callers)
            for spec in sorted(kernels, key=lambda spec: spec.name)
            if (callers := [op for op in _callers(spec) if op in self._ops])
        ]

    def fresh(self, index: int) -> tuple[str, Draw]:
        rng = random.Random(f"{self._seed} {index}")
        if index % RUN == 0 and index // RUN < len(self._ops):  # So that few cases reach every op.
            return self._ops[index // RUN], Draw({}, rng)
        if not (self._forcible and rng.random() < FORCED_SHARE):
            (op,) = rng.choices(self._ops, [OPS[op].weight for op in self._ops])
            return op, Draw({}, rng)
        spec, callers = rng.choice(self._forcible)
        draw = Draw({name: word(x) for name, x in _suiting(spec, rng).items()}, rng)
        draw.step = max(draw.step, _size_step(spec))
        return rng.choice(callers), draw

    def varied(self, index: int, choices: Mapping[str, str]) -> Draw:
        """The same weight in other layouts or under other options, which no old plan may serve."""
        rng = random.Random(f"{self._seed} {index}")
        share = rng.choice((0.1, 0.3, 1))
        details = ("tf32", "alpha", "beta", "activation", "batch_invariant", "sm_margin", "fine")
        kept = {
            name: value
            for name, value in choices.items()
            if not (("." in name or name in details) and rng.random() < share)
        }
        if is_token_run(index) and "m" in kept:
            kept["m"] = word(rng.randint(1, max(40, 3 * int(kept["m"]) // 2)))
        return Draw(kept, rng)


def _callers(spec: KernelSpec) -> Sequence[str]:
    return ("extended",) if spec.is_extended else CALLERS.get(spec.op, [spec.op])


def _size_step(spec: KernelSpec) -> int:
    if (spec.op, spec.family) == ("mixed_gemm", "cutlass"):
        return 128
    return 16 if spec.gathers else spec.alignment or 1


def _suiting(spec: KernelSpec, rng: random.Random) -> dict[str, object]:
    """Choices under which the kernel is likely to be accepted. An op ignores those it lacks."""
    choices = {"kernel": spec.name, "operation": spec.op, **_type_choices(spec, rng)}
    if spec.dense_op == "gemm" and not spec.ragged and rng.random() < 0.3:
        choices["forces"] = "both"
    if spec.dense_op == "scaled_gemm":
        choices |= _scale_choices(spec, rng)
    if spec.ragged:
        extra = {"gated_gemm": "gate", "scaled_gemm": "fp8"}.get(spec.dense_op)
        can_turn = spec.ragged == "m" and not extra and rng.random() < 0.25
        choices |= {"form": "n" if can_turn else spec.ragged, "extra": extra}
    if spec.op == "limited_gemm":
        choices["axis"] = spec.limited_axis
    if spec.op.endswith("_grad"):
        has_sum = spec.op == "activation_grad" and rng.random() < 0.5
        choices["epilogue"] = spec.op.removesuffix("_grad") + "_bias" * has_sum
    if spec.op in ("syrk", "syr2k", "symm", "trmm"):
        choices |= {flag: flag in spec.traits for flag in ("hermitian", "right", "upper")}
    if spec.op.startswith("conv") and spec.uses_tma:
        choices["groups"] = 1
    if "wgrad" in spec.traits:
        choices |= {"forces": "backward", "backward": True}
        choices |= {"input.frozen": True, "weight.frozen": False}
    return choices


def _type_choices(spec: KernelSpec, rng: random.Random) -> dict[str, object]:
    a, b, out = (DTYPES[name].torch_name for name in (spec.dtype_a, spec.dtype_b, spec.dtype_out))
    choices = {"dtype": a, "b_dtype": b, "rare_dtype": False, "format": None}
    can_widen = spec.family == "dsl" and "gated" not in spec.op
    choices["out_dtype"] = "float32" if can_widen and rng.random() < 0.3 else out
    if not can_widen:
        choices["widens"] = out == "float32"
    if spec.op == "quantized_conv2d":
        choices = {"bits": spec.operand.bits}
    if spec.dtype_a == "tf32":
        choices["tf32"] = True
    if spec.fast_accum:
        choices["fast_accum"] = True
    if spec.op == "mixed_gemm" and spec.scale_block[2] == 128:
        choices["group"] = rng.choice((None, 128))
    if (spec.op, spec.family) == ("mixed_gemm", "cutlass"):
        choices["zeros"] = None
    return choices


def _scale_choices(spec: KernelSpec, rng: random.Random) -> dict[str, object]:
    if spec.scale_type:
        is_mx = spec.scale_type == "e8m0"
        return {"format": f"mxfp{spec.operand.bits}" if is_mx else "nvfp4"}
    if spec.scale_block is None:
        return {name: rng.choice(("tensor", "row")) for name in ("scale_a", "scale_b")}
    return {"scale_b": rng.choice(("tensor", "block"))} if spec.scale_block[1] > 1 else {}
