"""What an op asks of the planner."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..catalog.dtypes import DTYPES, DType
from ..catalog.epilogues.definitions.linear import LINEAR
from ..catalog.epilogues.graph import ACCUMULATOR, OPERAND, RESULT, Epilogue, Input, Output
from ..catalog.operations import GROUPED, OPERATIONS
from .views import View


@dataclass(frozen=True)
class Scales:
    """The scales and zero points of a quantized operation. TcScales has the formula.

    Each view has two axes: `a` along M and K, the others along K and N. An axis of size 1 repeats.
    MX and NVFP4 scales, which their dtype tells apart, list their atoms in order, in any axes.
    """

    a: View | None
    b: View
    zeros: View | None = None
    # K, and columns of `b`, that share a scale: powers of two. None is all of K.
    block_k: int | None = None
    block_n: int = 1
    # NVFP4's one FP32 factor.
    global_scale: View | None = None

    @property
    def scale_type(self) -> str | None:
        """The type of MX or NVFP4 scales, as in a KernelSpec. None for all others."""
        return self.a.dtype.name if self.a and self.a.dtype.bits == 8 else None

    @property
    def varies_along_k(self) -> bool:
        return self.b.shape[-2] > 1 or (self.a is not None and self.a.shape[-1] > 1)

    def shares(self, columns: int, depth: int | None) -> bool:
        """Whether one scale covers each block of so many columns and so much of K, or all of it."""
        across = self.b.shape[-1] <= 1 or self.block_n % columns == 0
        along = not self.varies_along_k or bool(depth and self.block_k and not self.block_k % depth)
        return across and along


@dataclass(frozen=True)
class Groups:
    """How a grouped product is cut. Plain batches need none.

    ragged   a           b           result      bias
    "m"      (rows, K)   (G, K, N)   (M, N)      (G, N)
    "n"      (G, M, K)   (K, N)      (M, N)
    "k"      (M, K)      (K, N)      (G, M, N)   (G, N)

    With a ragged M, the scales of `b` have a leading axis of G or 1. With a ragged K both scales
    may have, and `offs` counts blocks of 128.
    """

    ragged: str
    # int32 (G,): where each group ends.
    offs: View
    # int32 or int64 (M,): the row of `a` that each row of a ragged M takes.
    index: View | None = None


@dataclass(frozen=True)
class Extension:
    """Matrices that go on along K: the product is `a @ b + extension.a @ extension.b`."""

    a: View
    b: View
    b_up: View | None = None


@dataclass(frozen=True)
class Problem:
    """One of the catalog's operations on checked arguments. `a @ b` follows `torch.matmul`.

    The results are the epilogue's outputs, contiguous and in order, but for `out` if it is given.
    A row vector has shape (N,) and covers all batches. A column vector lacks the last axis.

    `mixed_gemm` takes a `b` that is a packed weight (N, blocks, 64). `mixed_grad` multiplies `a` by
    that weight's transpose, which has `weight_k` columns.
    """

    operation: str
    a: View
    b: View
    # What the sums may be rounded to, and the type of the epilogue's RESULT ports.
    out_dtype: DType
    b_up: View | None = None
    # By port. Each broadcasts against the product. An absent one is None, as `c` is if beta is 0.
    inputs: Mapping[str, View | None] = field(default_factory=dict, hash=False)
    # The optional outputs to write.
    wanted: tuple[str, ...] = ()
    # If `operation` is "epilogue", or its grouped form has an epilogue of its own.
    custom: Epilogue | None = None
    # The tensor to write in place.
    out: View | None = None
    # Whether the op has arguments named alpha and beta. Their values are read at each launch.
    has_scalars: bool = False
    activation: str | None = None
    scales: Scales | None = None
    # Whether FP8 sums may stay in the tensor cores.
    fast_accum: bool = False
    # The K of a packed weight. Its shape only gives K rounded up to whole blocks.
    weight_k: int | None = None
    # For gemm, gated_gemm, gate_grad and scaled_gemm.
    groups: Groups | None = None
    # Outputs that are one result, with their columns side by side in this order.
    joined: tuple[str, ...] = ()
    # For a product of two matrices that has no scales and no groups.
    extension: Extension | None = None
    # One int32, past which a kernel that has a limit may skip the axis: "m" or "k".
    limit: View | None = None
    limited_axis: str | None = None
    # Whether such a kernel may write the rows of `out` up to the next multiple of 16 bytes.
    is_out_padded: bool = False

    @property
    def epilogue(self) -> Epilogue:
        """Quantized products have the linear epilogue."""
        return self.custom or (LINEAR if self.scales else OPERATIONS[self.operation].epilogue)

    @property
    def outputs(self) -> list[Output]:
        return [x for x in self.epilogue.outputs if not x.is_optional or x.name in self.wanted]

    def dtype_of(self, port: Input | Output) -> DType:
        named = {OPERAND: self.a.dtype.name, ACCUMULATOR: self.a.dtype.accumulator}
        return self.out_dtype if port.dtype == RESULT else DTYPES[named.get(port.dtype, port.dtype)]

    @property
    def kernel_op(self) -> str:
        """The `op` of the kernels that do all of it."""
        return GROUPED + self.operation if self.groups else self.operation

    @property
    def name(self) -> str:
        """The op's name, for errors. Every grouped problem comes from `grouped_gemm`."""
        return GROUPED + "gemm" if self.groups else self.operation

    @property
    def is_mixed(self) -> bool:
        return self.operation in ("mixed_gemm", "mixed_grad")

    @property
    def b_dtype(self) -> DType:
        """A packed weight's bytes hold two values each, if they are unsigned."""
        return DTYPES["u4"] if self.is_mixed and self.b.dtype.name == "u8" else self.b.dtype


@dataclass(frozen=True)
class Options:
    family: str | None = None
    kernel: str | None = None
    batch_invariant: bool = False
    sm_margin: int = 0
    allow_tf32: bool = False
