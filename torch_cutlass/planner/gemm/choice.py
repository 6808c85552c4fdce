"""Chooses for a whole class of matmuls, so that the choice outlives a call.

The tactic for a problem is the best for the largest of its size class. So it depends on the problem
alone, and never on which problems came before it.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..ladders import EXACT
from ..problem import Options
from ..tracing import Extent, Question
from .candidates import Search, Tactic, arithmetic_of
from .matmul import Matmul
from .matmul_class import MatmulClass
from .ranking import Entrants, Ranking, rank
from .requirements import requirements

CACHED_CHOICES, CACHED_TACTICS = 256, 64


@dataclass(frozen=True, eq=False)
class Choice:
    """A table from size classes to tactics, each worked out when it is first read."""

    matmuls: MatmulClass
    entrants: Entrants
    gpu: Gpu
    options: Options

    def question(self, matmul: Matmul, search: Search) -> Question:
        """A size class also has the parts that long sums need: a smaller size may need more."""
        extents, tokens = self.matmuls.extents(matmul)
        extents += [Extent(search.parts(spec), EXACT) for spec in self._arithmetics]
        return Question(extents, tokens, self.tactic)

    def ranking(self, batch: int, m: int, n: int, k: int, *parts: int) -> Ranking:
        search = Search(self.matmuls.instance(batch, m, n, k), self.gpu, self.options)
        for spec, count in zip(self._arithmetics, parts, strict=True):
            search.require_parts(spec, count)
        return rank(search, self.entrants, is_complete=False)

    def tactic(self, *sizes: int) -> Tactic | None:
        return _tactic(self, sizes)

    @cached_property
    def _arithmetics(self) -> list[KernelSpec]:
        """A kernel of each. Those without TMA are left out: all of them can take chunks of K."""
        return [*{arithmetic_of(x): x for x, _ in self.entrants if x.uses_tma}.values()]


def choose(matmul: Matmul, entrants: Entrants, gpu: Gpu, options: Options) -> Choice:
    alignments = {requirements(spec).operand_alignment_bytes for spec, _ in entrants}
    return _choice(MatmulClass.of(matmul, alignments), entrants, gpu, options)


_choice = lru_cache(CACHED_CHOICES)(Choice)


@lru_cache(CACHED_TACTICS)
def _tactic(choice: Choice, sizes: tuple[int, ...]) -> Tactic | None:
    candidates = choice.ranking(*sizes).candidates
    return candidates[0].tactic if candidates else None
