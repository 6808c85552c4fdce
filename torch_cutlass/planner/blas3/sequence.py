"""The launches of a BLAS 3 call, with those of `mirror` that complete or conjugate a matrix."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from ...catalog import abi
from ...catalog.dtypes import DType
from ...catalog.spec import KernelSpec
from ..cost.model import elementwise_seconds
from ..gemm.candidates import launch_seconds
from ..gemm.encoding import Writer
from ..gemm.launch_sequence import LaunchSequence
from ..gpus import Gpu
from ..matrices import Matrix, Need, matrix_of
from ..plan import MIRROR, Buffer, Plan
from ..schedules import Schedule, Workload
from ..views import View
from .call import Blas3Call


class Blas3Sequence(LaunchSequence):
    def __init__(self, call: Blas3Call, gpu: Gpu, overlap: bool) -> None:
        super().__init__()
        self.call, self.gpu, self.overlap = call, gpu, overlap
        # Of the launches that were added as Steps.
        self.seconds = 0.0

    def priced(self, spec: KernelSpec | None, schedules: Mapping[Workload, Schedule] = {}) -> Plan:
        out, seconds = self.call.out, self.seconds + self.overhead(self.gpu)
        if spec:
            seconds += sum(launch_seconds(spec, *each, self.gpu) for each in schedules.items())
        self.copies = [name for name in ("a", "b", "c") if name in self.copies]
        results = (Buffer.packed(out.buffer, out.dtype, out.shape),)
        return self.plan(results, self.overlap, spec, schedules, seconds=spec and seconds)

    def include(self, plan: Plan) -> None:
        """Appends the plan of a GEMM that writes in place."""
        self.launches += plan.steps
        self.workspace += plan.workspace
        self.copies += plan.copies
        self.seconds += plan.seconds or 0

    def reserve(self, name: str, dtype: DType, size: int) -> str:
        return super().reserve(f"{name}_{len(self.workspace)}", dtype, size)

    def conjugated(self, view: View) -> View:
        source, result = self._like(view, "conjugate", _major(view))
        pair = (matrix_of(source), matrix_of(result))
        # The kernel walks along rows.
        first, second = (x.transposed() if _major(view) == "c" else x for x in pair)
        self._mirror(abi.GENERAL, first, second, conjugates=True)
        return _repeated(result, view.shape)

    def expanded(self, major: str) -> View:
        """The whole matrix that the triangle of `a` stands for."""
        call = self.call
        source, result = self._like(call.a, "expanded", major)
        pair = (matrix_of(source), matrix_of(result))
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
        return replace(view, shape=shape), self.temporary(name, view.dtype, shape, major)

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
                writer.matrix(writer.arguments, role, self.readable("copy", matrix, Need()))
        if c:
            writer.relocate(writer.arguments, "beta", "beta")
        self.launches.append(writer.step(MIRROR))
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
