"""The backend's own options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..catalog.fusions import FUSIONS
from ..compat import inductor

PREFIX = "cutlass."
# With one row, a residual looks like a bias. So whether it fused would depend on the batch.
_ADDITIONS = ("bias", "residual", "sum")
# These choose their products by the number of tokens.
_BY_BATCH = ("qkv", "loss")


@dataclass(frozen=True)
class Settings:
    replace_all: bool = False
    skip_fusions: tuple[str, ...] = ()
    # The option of `torch_cutlass.options` that the graph is compiled for.
    batch_invariant: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Settings":
        ours = {key: value for key, value in options.items() if key.startswith(PREFIX)}
        replace_all = ours.pop("cutlass.replace_all", False)
        skipped = ours.pop("cutlass.skip_fusions", ())
        if ours:
            raise ValueError(
                f"cutlass backend: unknown options {list(ours)}; "
                "ours are 'cutlass.replace_all' and 'cutlass.skip_fusions'"
            )
        if not isinstance(replace_all, bool):
            raise ValueError(
                f"cutlass backend: cutlass.replace_all must be True or False, not {replace_all!r}"
            )
        if not isinstance(skipped, Collection) or any(name not in FUSIONS for name in skipped):
            raise ValueError(
                f"cutlass backend: cutlass.skip_fusions must list some of {FUSIONS}, "
                f"not {skipped!r}"
            )
        return cls(replace_all, tuple(sorted(skipped)))

    def made_batch_invariant(self) -> "Settings":
        return Settings(True, tuple(sorted({*self.skip_fusions, *_ADDITIONS, *_BY_BATCH})), True)

    def allows(self, fusion: str) -> bool:
        # That option asks for every rounding of eager mode, and a fused op skips some.
        return fusion not in self.skip_fusions and not inductor.config.emulate_precision_casts
