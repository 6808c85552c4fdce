"""What a kernel does with its product: the operations and the activations."""

from dataclasses import dataclass, replace

from .activations import CODES


@dataclass(frozen=True)
class Operation:
    # Equal to TcOperation in csrc/abi.h.
    code: int
    # Products per output element: a gate multiplies `a` by two weights.
    products: int
    # Whether the operands are narrow, and come with scales.
    is_quantized: bool = False
    is_grouped: bool = False
    pack: str = "gemm"

    @property
    def is_linear(self) -> bool:
        """Whether its epilogue is TC_GEMM, which has a bias and can write FP32."""
        return self.code == 0


OPERATIONS: dict[str, Operation] = {
    "gemm": Operation(0, 1),  # act(alpha * product + beta * c + bias)
    "gated_gemm": Operation(1, 2),  # act(gate) * up
    "activation_grad": Operation(2, 1),  # product * act'(pre)
    "gate_grad": Operation(3, 1),  # product * up * act'(gate), and product * act(gate)
    "scaled_gemm": Operation(0, 1, is_quantized=True, pack="quantized"),  # act(product + bias)
    "mixed_gemm": Operation(0, 1, is_quantized=True, pack="quantized"),  # product + bias
    "triangular_gemm": Operation(0, 1, pack="blas3"),  # alpha * product, known to be symmetric
    "complex_gemm": Operation(0, 1, pack="complex"),
}
GROUPED = "grouped_"
OPERATIONS |= {
    GROUPED + name: replace(OPERATIONS[name], is_grouped=True, pack="grouped")
    for name in ("gemm", "gated_gemm", "gate_grad", "scaled_gemm")
}

ACTIVATIONS = CODES

# `activation_grad` also sums its result over strips of this many rows, for the bias gradient.
STRIP_ROWS = 16
