"""Plans a norm and its gradient. Nothing branches on the rows, so one trace serves any number."""

from ctypes import Structure
from dataclasses import dataclass

from ...catalog import abi
from ...catalog.dtypes import DTYPES, DType
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..plan import NORM, NORM_GRAD, Buffer, Plan, PlanError
from ..standalone import LauncherProblem
from ..tracing import least
from ..views import View

WARP = 32
# A narrower team would ask the cache for too little at a time.
LEAST_TEAM = 4
# Narrow teams share a block of about so many threads.
FORWARD_THREADS, BACKWARD_THREADS = 128, 256
# TcTeams has the meaning.
PREFETCHES = 2
F32 = DTYPES["f32"]


class RowWise(LauncherProblem):
    @property
    def tokens(self) -> int:
        """All sizes are of one class."""
        return 1


@dataclass(frozen=True)
class Normalizing(RowWise):
    """TcNormArgs has the formula."""

    x: View
    addend: View | None
    residual: View | None
    weight: View | None
    bias: View | None
    eps: float
    centers: bool
    offset: float
    addend_scale: float
    out_dtype: DType

    def plan(self, gpu: Gpu) -> Plan:
        writer, results = self.written(self.out_dtype)
        return Plan(results, (), (writer.step(NORM),))

    def written(self, out_dtype: DType | None) -> tuple[Writer, tuple[Buffer, Buffer]]:
        """The kernel's arguments, and its results. With no dtype, `out` is left out."""
        x, addend = self.x, self.addend
        stream_dtype = None if addend is None else x.dtype if addend.dtype == x.dtype else F32
        out, stream = (
            result("out", out_dtype, x.shape),
            result("stream", stream_dtype, x.shape),
        )
        writer, rows = _writer(abi.NormArgs, x)
        threads, teams = _teams(x.shape[-1], abi.NORM_ELEMENTS, FORWARD_THREADS)
        writer.set(writer.arguments.teams, blocks=-(-rows // teams), teams=teams, threads=threads)
        write_norm(writer, writer.arguments.norm, "", self.centers, self.weight, self.bias)
        place_all(writer, writer.arguments, x=x, addend=addend, residual=self.residual)
        place_all(writer, writer.arguments, out=out.view if out_dtype else None)
        place_all(writer, writer.arguments, stream=stream.view if addend else None)
        return writer, (out, stream)


@dataclass(frozen=True)
class NormalizingGrad(RowWise):
    """TcNormGradArgs has the formula. Its blocks are all resident, and each loops over rows."""

    grad: View
    stream: View
    grad_stream: View | None
    weight: View | None
    eps: float
    centers: bool
    offset: float
    addend_scale: float
    x_dtype: DType | None
    addend_dtype: DType | None
    weight_dtype: DType | None
    bias_dtype: DType | None

    def plan(self, gpu: Gpu) -> Plan:
        shape = self.stream.shape
        writer, rows = _writer(abi.NormGradArgs, self.stream)
        arguments = writer.arguments
        # Rows with FP32 in them take twice the registers.
        elements = abi.NORM_ELEMENTS
        if F32 in (self.stream.dtype, self.grad.dtype) and 2 * shape[-1] <= abi.MAX_NORM_WIDTH:
            elements //= 2
        threads, teams = _teams(shape[-1], elements, BACKWARD_THREADS)
        blocks = least(-(-rows // teams), gpu.sms * (abi.NORM_THREADS // (threads * teams)))
        writer.set(arguments.teams, blocks=blocks, teams=teams, threads=threads)
        writer.set(arguments.teams, prefetches=PREFETCHES)
        write_norm(writer, arguments.norm, "", self.centers, self.weight, None)
        place_all(writer, arguments, grad=self.grad, stream=self.stream)
        place_all(writer, arguments, grad_stream=self.grad_stream)
        results = []
        for field, dtype in (("grad_x", self.x_dtype), ("grad_addend", self.addend_dtype)):
            results.append(result(field, dtype, shape))
            place_all(writer, arguments, **{field: results[-1].view if dtype else None})
        dtypes = self.weight_dtype, self.bias_dtype
        vectors, partials = write_sums(writer, arguments.norm, "", dtypes, blocks, shape[-1])
        return Plan((*results, *vectors), partials, (writer.step(NORM_GRAD),))


def result(name: str, dtype: DType | None, shape: tuple[int, ...]) -> Buffer:
    """Empty if it has no dtype."""
    return Buffer.packed(f"result_{name}", dtype or F32, shape if dtype else (0,))


def place_all(writer: Writer, part: Structure, **views: View | None) -> None:
    """Each has up to three axes. An axis of size 1 repeats."""
    for field, view in views.items():
        if view is None:
            continue
        if view.dtype.name == "f64":
            raise PlanError(
                f"{view.buffer} is float64, but on a GPU norms and RoPE compute in FP32; "
                "use bfloat16, float16 or float32"
            )
        axes = zip(view.shape[:-1], view.strides, strict=False)
        batch, row = (0, 0, *(stride * least(size - 1, 1) for size, stride in axes))[-2:]
        matrix = getattr(part, field)
        writer.set(matrix, batch_stride=batch, row_stride=row, column_stride=view.strides[-1])
        writer.set(matrix, data=view.offset * view.dtype.bytes, dtype=view.dtype.code)
        writer.relocate(matrix, "data", view.buffer)


def write_norm(
    writer: Writer,
    norm: Structure,
    prefix: str,
    centers: bool,
    weight: View | None,
    bias: View | None,
) -> None:
    """The names of the op's scalars start with `prefix`."""
    writer.set(norm, is_present=True, centers=centers)
    place_all(writer, norm, weight=weight, bias=bias)
    for field in ("eps", "offset"):
        writer.relocate(norm, field, prefix + field)


def write_sums(
    writer: Writer,
    norm: Structure,
    prefix: str,
    dtypes: tuple[DType | None, DType | None],
    blocks: int,
    width: int,
) -> tuple[list[Buffer], tuple[Buffer, ...]]:
    """Returns the gradients of the weight and the bias, and their workspace."""
    vectors = []
    for field, dtype in zip(("grad_weight", "grad_bias"), dtypes, strict=True):
        vectors.append(result(prefix + field, dtype, (width,)))
        place_all(writer, norm, **{field: vectors[-1].view if dtype else None})
    if not (count := 2 - dtypes.count(None)):
        return vectors, ()
    partials = Buffer.packed(f"{prefix}partials", F32, (count * blocks * width,))
    writer.relocate(norm, "partials", partials.name)
    return vectors, (partials,)


def power_of_two(count: int) -> int:
    """The least that is not below `count`. A trace then holds for only this count."""
    return 1 << (int(count) - 1).bit_length()


def _writer(kind: type[Structure], x: View) -> tuple[Writer, int]:
    batch, m, n = (1, 1, *x.shape)[-3:]
    writer = Writer(kind, batch=batch, m=m, n=n)
    writer.relocate(writer.arguments, "addend_scale", "addend_scale")
    return writer, batch * m


def _teams(width: int, elements: int, block_threads: int) -> tuple[int, int]:
    """The threads of a team, whatever the number of rows, and the teams of a block."""
    needed = max(LEAST_TEAM, -(-int(width) // elements))
    threads = power_of_two(needed) if needed < WARP else -(-needed // WARP) * WARP
    return threads, max(1, block_threads // threads)
