"""The backend's own options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch._inductor import config

PREFIX = "cutlass."
FUSIONS = ("bias", "residual", "sum", "activation", "gate", "gradient", "scale")


@dataclass(frozen=True)
class Settings:
    replace_all: bool = False
    skip_fusions: tuple[str, ...] = ()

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

    def allows(self, fusion: str) -> bool:
        # That option asks for every rounding of eager mode, and a fused op skips some.
        return fusion not in self.skip_fusions and not config.emulate_precision_casts
