"""Plans the stacking of LoRA's adapters, its reverse, and the split of their thin products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...catalog import abi
from ...catalog.dtypes import DTYPES
from ...catalog.spec import KernelSpec
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..matrices import matrix_of
from ..plan import ADAPTERS, SPLIT, Buffer, Plan
from ..problem import Options
from ..standalone import LauncherProblem, Standalone
from ..views import View


class PlacedAdapter(NamedTuple):
    start: int
    a: View
    b: View


@dataclass(frozen=True)
class Stacking(Standalone):
    """TcAdaptersArgs has the layout. No size depends on the tokens, so it is planned only once."""

    column: View
    diagonal: View
    adapters: tuple[PlacedAdapter, ...]
    terms: int
    is_backward: bool

    @property
    def name(self) -> str:
        return "_unstack_gradients" if self.is_backward else "_stack_adapters"

    def plan(self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Plan:
        (ranks, k), n = self.column.shape, self.diagonal.shape[0]
        writer = Writer(abi.AdaptersArgs, k=k, n=n, ranks=ranks, terms=self.terms)
        writer.set(writer.arguments, is_backward=self.is_backward)
        wholes = {"column": self.column, "diagonal": self.diagonal}
        writer.matrices({role: matrix_of(x) for role, x in wholes.items() if all(x.shape)})
        for part, (start, a, b) in zip(writer.arguments.adapters, self.adapters, strict=False):
            writer.set(part, start=start, features=b.shape[0], rank=a.shape[0])
            writer.place(part.a, matrix_of(a))
            writer.place(part.b, matrix_of(b))
        factors = [x for each in self.adapters for x in (each.a, each.b)]
        written = factors if self.is_backward else wholes.values()
        results = tuple(Buffer(x.buffer, x.dtype, x.shape, x.strides) for x in written)
        return Plan(results, (), (writer.step(ADAPTERS),))


@dataclass(frozen=True)
class Splitting(LauncherProblem):
    """TcSplitArgs has the layout."""

    sums: View
    is_back: bool
    rank0: int
    rank1: int
    rank2: int

    @property
    def tokens(self) -> int:
        return self.sums.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        out = Buffer.packed("result_out", DTYPES["bf16"], self.sums.shape)
        ranks = {"rank0": self.rank0, "rank1": self.rank1, "rank2": self.rank2}
        writer = Writer(abi.SplitArgs, m=self.tokens, is_back=self.is_back, **ranks)
        writer.matrices({"sums": matrix_of(self.sums), "out": matrix_of(out.view)})
        return Plan((out,), (), (writer.step(SPLIT),) if all(out.shape) else ())
