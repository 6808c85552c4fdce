"""Operand layouts: one letter for `a (M, K)` and one for `b (K, N)`, r(ow)- or c(olumn)-major."""

from dataclasses import dataclass

CPP_LAYOUTS = {"r": "cutlass::layout::RowMajor", "c": "cutlass::layout::ColumnMajor"}


@dataclass(frozen=True)
class Layout:
    a_is_k_major: bool
    b_is_k_major: bool


LAYOUTS: dict[str, Layout] = {
    "rc": Layout(True, True),  # x @ weight.T
    "rr": Layout(True, False),  # grad @ weight
    "cr": Layout(False, False),  # grad.T @ x
    "cc": Layout(False, True),
}
