"""Makes a failing case smaller for as long as it fails in the same way."""

from collections.abc import Generator, Iterator

from .draws import parsed, written
from .outcomes import FAILED, Outcome

# Yields cases to run, is sent their outcomes, and ends when none is left to try.
Search = Generator[str, Outcome, None]


class Shrinker:
    def __init__(self, failure: Outcome) -> None:
        self.best = failure

    def search(self) -> Search:
        tried, has_shrunk = {self.best.case}, True
        while has_shrunk:
            has_shrunk = False
            for name in _in_order_of_promise(parsed(self.best.case)[1]):
                while case := next(
                    (x for x in _simpler(self.best.case, name) if x not in tried), ""
                ):
                    tried.add(case)
                    outcome = yield case
                    if self.recurs_in(outcome) and _weight(outcome.case) < _weight(self.best.case):
                        self.best, has_shrunk = outcome, True

    def recurs_in(self, outcome: Outcome) -> bool:
        return (outcome.status, outcome.symptom) == (FAILED, self.best.symptom)


def _in_order_of_promise(choices: dict[str, str]) -> list[str]:
    """A name that ends in a dot stands for all that is said of one tensor, or of every one."""
    tensors = dict.fromkeys(name.partition(".")[0] + "." for name in choices if "." in name)
    return [".", *tensors, *sorted(choices, key=lambda name: not choices[name].isdigit())]


def _simpler(case: str, name: str) -> Iterator[str]:
    op, choices = parsed(case)
    is_group = name.endswith(".")
    rest = {key: x for key, x in choices.items() if not (name in key if is_group else name == key)}
    if rest != choices:
        yield written(op, rest)
    if choices.get(name, "").isdigit():
        size = int(choices[name])
        # A fault often needs a size's remainder by a tile, so the steps are powers of two.
        lower = (size - 2**power for power in reversed(range(size.bit_length())))
        for smaller in (2, size // 2, *lower):
            if 1 < smaller < size:
                yield written(op, choices | {name: str(smaller)})


def _weight(case: str) -> tuple[int, int]:
    values = parsed(case)[1].values()
    return len(values), sum(int(value) for value in values if value.isdigit())
