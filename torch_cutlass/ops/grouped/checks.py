"""The argument check that the grouped ops share."""

from collections.abc import Sized
from typing import Protocol

import torch
from torch import Tensor

from ...catalog.abi import MAX_GROUPS
from ...catalog.quantized import SCALE_BLOCK
from ...runtime.dtypes import FLOAT_DTYPES, FP8_DTYPES, INDEX_DTYPES, REAL_DTYPES
from ..dispatch.checks import shape_of
from ..dispatch.library import Result
from ..quantized.checks import QuantizedChecks, blocks_in

# The ragged axis for each pair of ranks of `a` and `b`, and what errors call each form.
_RAGGED_AXES = {(2, 3): "m", (3, 2): "n", (2, 2): "k", (3, 3): None}
_FORMS = {
    "m": "a ragged M, (M, K) x (G, K, N)",
    "n": "a ragged N, (G, M, K) x (K, N)",
    "k": "a ragged K, (M, K) x (K, N)",
    None: "plain batches, (G, M, K) x (G, K, N)",
}


class Shaped(Protocol):
    @property
    def shape(self) -> Sized: ...


def ragged_axis(a: Shaped, b: Shaped) -> str | None:
    """Which axis `offs` cuts: "m", "n" or "k", and None for plain batches."""
    return _RAGGED_AXES[len(a.shape), len(b.shape)]


class GroupedChecks(QuantizedChecks):
    def groups(self, a: Tensor, b: Tensor, offs: Tensor | None) -> int:
        """Checks that the operands and `offs` make one of the forms. Returns G."""
        if (a.dim(), b.dim()) not in _RAGGED_AXES or a.shape[-1] != b.shape[-2]:
            self.fail(
                f"a has shape {shape_of(a)} and b has shape {shape_of(b)}, but they must have "
                f"one K and be {'; or '.join(_FORMS.values())}"
            )
        if ragged_axis(a, b) is None:
            if offs is not None:
                self.fail(f"offs is given, but {_FORMS[None]}, take offs=None")
            self.exact_shape("b", b, (a.shape[0], *b.shape[1:]), "a matrix for each of a's")
            return a.shape[0]
        if offs is None:
            self.fail(f"offs is None, but {_FORMS[ragged_axis(a, b)]}, needs the groups' ends")
        groups = self.ends(offs)
        for name, operand in (("a", a), ("b", b)):
            if operand.dim() == 3:
                self.exact_shape(
                    "offs", offs, operand.shape[:1], f"an end for each matrix of {name}"
                )
        return groups

    def ends(self, offs: Tensor) -> int:
        """Returns G."""
        if offs.dtype != torch.int32:
            self.fail(
                f"offs is {offs.dtype}, but must be torch.int32; "
                "make it with counts.cumsum(0, dtype=torch.int32)"
            )
        if offs.dim() != 1:
            self.fail(f"offs has shape {shape_of(offs)}, but must be a vector, (G,)")
        if offs.shape[0] > MAX_GROUPS:
            self.fail(
                f"offs has {offs.shape[0]} groups, but one call takes at most {MAX_GROUPS}; "
                "share them among several calls"
            )
        return offs.shape[0]

    def only_for(self, name: str, form: str | None, *forms: str | None) -> None:
        if form not in forms:
            wanted = "; or ".join(_FORMS[x] for x in forms)
            self.fail(f"{name} is given with {_FORMS[form]}, but needs {wanted}")

    def index(self, index: Tensor) -> None:
        self.dtype("index", index.dtype, INDEX_DTYPES)
        if index.dim() != 1:
            self.fail(f"index has shape {shape_of(index)}, but must be a vector, (M,)")

    def scales(self, a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None) -> None:
        for name, operand in (("a", a), ("b", b)):
            if operand.dtype not in FP8_DTYPES:
                self.fail(f"{name} is {operand.dtype}, but scales go with two FP8 operands")
        if scale_a is None or scale_b is None:
            missing = "scale_a" if scale_a is None else "scale_b"
            self.fail(f"{missing} is None, but FP8 operands need scale_a and scale_b")
        rows, (groups, k, n) = a.shape[0], b.shape
        k_blocks, n_blocks = blocks_in(k, SCALE_BLOCK), blocks_in(n, SCALE_BLOCK)
        by_row = (rows,) if scale_a.dim() == 1 else (rows, 1)
        self.scale("scale_a", scale_a, a, {"row": by_row, "1x128 block": (rows, k_blocks)})
        recipes = {
            "group": (groups,) if scale_b.dim() == 1 else (groups, 1, 1),
            "column": (groups, n) if scale_b.dim() == 2 else (groups, 1, n),
            "128x128 block": (groups, k_blocks, n_blocks),
            "128x1 block": (groups, k_blocks, n),
        }
        self.scale("scale_b", scale_b, b, recipes)


def check_grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None = None,
    index: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    b_up: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> list[Result]:
    checks = GroupedChecks("grouped_gemm")
    groups, form = checks.groups(a, b, offs), ragged_axis(a, b)
    if index is not None:
        checks.only_for("index", form, "m")
        checks.index(index)
    m, n = a.shape[-2] if index is None else index.shape[0], b.shape[-1]
    shape = (m, n) if form in ("m", "n") else (groups, m, n)
    is_scaled = scale_a is not None or scale_b is not None or a.dtype in FP8_DTYPES
    if is_scaled:
        checks.only_for("FP8", form, "m")
        checks.scales(a, b, scale_a, scale_b)
        dtype = out_dtype or torch.bfloat16
        checks.dtype("out_dtype", dtype, FLOAT_DTYPES)
    else:
        checks.operands(REAL_DTYPES, a=a, b=b)
        dtype = out_dtype or a.dtype
        checks.result_dtype("out_dtype", dtype, a)
    if b_up is not None:
        checks.only_for("b_up", form, "m", None)
        if is_scaled or bias is not None:
            other, own = ("FP8 operands", "scales") if is_scaled else ("a bias", "bias")
            checks.fail(
                f"b_up is given with {other}, but can have no {own} of its own; "
                "make a call for b with the activation and one for b_up, and multiply their results"
            )
        checks.operands(a=a, b_up=b_up)
        checks.exact_shape("b_up", b_up, b.shape, "b's")
    if bias is not None:
        checks.only_for("bias", form, "m", "k", None)
        checks.exact_shape("bias", bias, (groups, n), "a row for each group")
        checks.dtype("bias", bias.dtype, FLOAT_DTYPES if is_scaled else (a.dtype, dtype))
    checks.activation(activation, a)
    return [Result(shape, dtype)]
