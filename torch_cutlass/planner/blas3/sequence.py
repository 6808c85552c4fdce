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
    def __init__(self, call: Blas3Call, gpu: Gpu) -> None:
        super().__init__()
        self.call, self.gpu = call, gpu
        # Of the launches that were added as Steps.
        self.seconds = 0.0

    def priced(self, spec: KernelSpec | None, schedules: Mapping[Workload, Schedule] = {}) -> Plan:
        out, seconds = self.call.out, self.seconds + self.overhead(self.gpu)
        if spec:
            seconds += sum(launch_seconds(spec, *each, self.gpu) for each in schedules.items())
        self.copies = [name for name in ("a", "b", "c") if name in self.copies]
        results = (Buffer.packed(out.buffer, out.dtype, out.shape),)
        return self.plan(results, spec, schedules, seconds=spec and seconds)

    def include(self, plan: Plan) -> None:
        """Appends the plan of a GEMM that writes in place."""
        self.launches += plan.steps
        self.workspace += plan.workspace
        self.copies += plan.copies
        self.seconds += plan.seconds or 0

    def reserve(self, name: str, dtype: DType, size: int) -> str:
        return super().reserve(f"{name}_{len(self.workspace)}", dtype, size)

    def conjugated(self, view: View) -> View:
        # The kernel walks along rows.
        major = "c" if view.strides[-2] == 1 != view.strides[-1] else "r"
        return self._mirrored(view, "conjugate", major, major == "c", abi.GENERAL, conjugates=True)

    def expanded(self, major: str) -> View:
        """The whole matrix that the triangle of `a` stands for."""
        call = self.call
        flags = {"is_hermitian": call.hermitian}
        return self._mirrored(call.a, "expanded", major, call.upper, call.form, **flags)

    def complete(self, form: int, product: Matrix | None, conjugates: bool = False) -> None:
        """Writes the result of a rank update, with its `c`."""
        call = self.call
        flags = {"is_hermitian": call.hermitian, "conjugates": conjugates}
        self._mirror(form, product, call.batched(call.out), call.addend, **flags)

    def _mirrored(
        self, view: View, name: str, major: str, transposes: bool, form: int, **flags: bool
    ) -> View:
        """A temporary. A batch that only repeats is written once, and repeats there too."""
        axes = zip(view.shape[:-2], view.strides, strict=False)
        shape = (*(size if stride else 1 for size, stride in axes), *view.shape[-2:])
        self.copies.append(view.buffer)
        result = self.temporary(name, view.dtype, shape, major)
        pair = map(matrix_of, (replace(view, shape=shape), result))
        source, out = (x.transposed() if transposes else x for x in pair)
        self._mirror(form, source, out, None, **flags)
        steps = zip(shape, view.shape, result.strides, strict=True)
        strides = tuple(stride if own == size else 0 for own, size, stride in steps)
        return replace(result, shape=view.shape, strides=strides)

    def _mirror(
        self, form: int, source: Matrix | None, out: Matrix, c: Matrix | None, **flags: bool
    ) -> None:
        batch, m, n = out.shape
        writer = Writer(abi.MirrorArgs, batch=batch, m=m, n=n, form=form, **flags)
        for role, matrix in {"source": source, "c": c, "out": out}.items():
            if matrix:
                writer.matrices({role: self.readable("copy", matrix, Need())})
        if c:
            writer.relocate(writer.arguments, "beta", "beta")
        self.launches.append(writer.step(MIRROR))
        share = 1 if form in (abi.SYMMETRISED, abi.GENERAL) else 0.5
        element_bytes = (2 if c else 1) * out.dtype.bytes + (
            source.dtype.bytes * share if source else 0
        )
        self.seconds += elementwise_seconds(int(prod(out.shape) * element_bytes), self.gpu)
