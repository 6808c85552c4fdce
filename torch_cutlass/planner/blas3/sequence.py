"""A BLAS 3 plan in the making: its temporaries, its steps and their estimated time."""

from dataclasses import replace
from math import prod

from ...catalog import abi
from ...catalog.dtypes import DType
from ...catalog.spec import KernelSpec
from ..cost.model import elementwise_seconds
from ..gemm.encoding import Writer, copy_steps
from ..gemm.launches import Copy
from ..gpus import Gpu
from ..matrices import BATCH, Matrix, Need, padded_length
from ..plan import MIRROR, Buffer, Plan, Step
from ..views import View, packed_strides
from .call import Blas3Call, own_batches


class Draft:
    def __init__(self, call: Blas3Call, gpu: Gpu, overlap: bool) -> None:
        self.call, self.gpu, self.overlap = call, gpu, overlap
        self.steps: list[Step] = []
        self.workspace: list[Buffer] = []
        self.copies: list[str] = []
        self.seconds = 0.0

    def plan(self, spec: KernelSpec | None) -> Plan:
        return Plan(
            results=(Buffer.of(self.call.out),),
            workspace=tuple(self.workspace),
            steps=tuple(self.steps),
            spec=spec,
            copies=tuple(name for name in ("a", "b", "c") if name in self.copies),
            seconds=self.seconds if spec else None,
        )

    def include(self, plan: Plan) -> None:
        """Of a GEMM that writes in place."""
        self.steps += plan.steps
        self.workspace += plan.workspace
        self.copies += plan.copies
        self.seconds += plan.seconds or 0

    def allocate(self, name: str, dtype: DType, shape: tuple[int, ...], major: str = "r") -> View:
        """Fit for TMA."""
        if major == "c":
            return self.allocate(name, dtype, (*shape[:-2], shape[-1], shape[-2])).transposed()
        padded = (*shape[:-1], padded_length(shape[-1], dtype))
        name = f"{name}_{len(self.workspace)}"
        self.workspace.append(Buffer(name, dtype, (prod(padded),), (1,)))
        return View(name, dtype, shape, packed_strides(padded))

    def readable(self, matrix: Matrix, need: Need) -> Matrix:
        """The matrix, or a copy that meets the need. A batch that repeats is copied once."""
        if need.accepts(matrix):
            return matrix
        repeats = matrix.repeats(BATCH)
        source = matrix.window(BATCH, 0, 1) if repeats else matrix
        target = own_batches(self.allocate("copy", matrix.dtype, source.shape, need.major or "r"))
        copy = Copy(source, target)
        self.steps += copy_steps(copy, self.overlap)
        self.copies.append(matrix.buffer)
        self.seconds += elementwise_seconds(copy.bytes_moved, self.gpu)
        return target.with_axis(BATCH, matrix.shape[BATCH], 0) if repeats else target

    def conjugated(self, view: View) -> View:
        source, result = self._like(view, "conjugate", _major(view))
        pair = (own_batches(source), own_batches(result))
        # The kernel walks along rows.
        first, second = (x.transposed() if _major(view) == "c" else x for x in pair)
        self._mirror(abi.GENERAL, first, second, conjugates=True)
        return _repeated(result, view.shape)

    def expanded(self, major: str) -> View:
        """The whole matrix that the triangle of `a` stands for."""
        call = self.call
        source, result = self._like(call.a, "expanded", major)
        pair = (own_batches(source), own_batches(result))
        first, second = (x.transposed() if call.upper else x for x in pair)
        self._mirror(call.form, first, second, is_hermitian=call.hermitian)
        return _repeated(result, call.a.shape)

    def complete(self, form: int, product: Matrix | None, conjugates: bool = False) -> None:
        """Writes the result of a rank update, with its `c`."""
        call = self.call
        out = call.batched(call.out)
        self._mirror(form, product, out, call.addend, call.hermitian, conjugates)

    def _like(self, view: View, name: str, major: str) -> tuple[View, View]:
        """The view without the batches that only repeat, and a temporary of that shape."""
        axes = zip(view.shape[:-2], view.strides, strict=False)
        shape = (*(size if stride else 1 for size, stride in axes), *view.shape[-2:])
        self.copies.append(view.buffer)
        return replace(view, shape=shape), self.allocate(name, view.dtype, shape, major)

    def _mirror(
        self,
        form: int,
        source: Matrix | None,
        out: Matrix,
        c: Matrix | None = None,
        is_hermitian: bool = False,
        conjugates: bool = False,
    ) -> None:
        batch, m, n = out.shape
        fields = {"form": form, "is_hermitian": is_hermitian, "conjugates": conjugates}
        writer = Writer(abi.MirrorArgs, self.overlap, batch=batch, m=m, n=n, **fields)
        for role, matrix in {"source": source, "c": c, "out": out}.items():
            if matrix:
                writer.matrix(writer.arguments, role, self.readable(matrix, Need()))
        if c:
            writer.relocate(writer.arguments, "beta", "beta")
        self.steps.append(writer.step(MIRROR))
        share = 1 if form in (abi.SYMMETRISED, abi.GENERAL) else 0.5
        element_bytes = (2 if c else 1) * out.dtype.bytes + (
            source.dtype.bytes * share if source else 0
        )
        self.seconds += elementwise_seconds(int(prod(out.shape) * element_bytes), self.gpu)


def _major(view: View) -> str:
    return "c" if view.strides[-2] == 1 != view.strides[-1] else "r"


def _repeated(view: View, shape: tuple[int, ...]) -> View:
    axes = zip(view.shape, shape, view.strides, strict=True)
    strides = tuple(stride if own == size else 0 for own, size, stride in axes)
    return replace(view, shape=shape, strides=strides)
