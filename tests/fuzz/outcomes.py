"""What a child says of a case."""

from dataclasses import dataclass

PASSED, REFUSED, FAILED = "passed", "refused", "failed"


@dataclass(frozen=True)
class Outcome:
    case: str
    status: str
    # What went wrong, in words that stay the same while the case shrinks.
    symptom: str = ""
    detail: str = ""
    traceback: str = ""
    # Those that the case had planned anew.
    kernels: tuple[str, ...] = ()
    # How many gradients it compared, and how many allocations had guard bands.
    gradients: int = 0
    fences: int = 0
    # Whether the child can run no other case.
    is_fatal: bool = False

    @property
    def op(self) -> str:
        return self.case.partition(" ")[0]
