"""Selections of kernels, and the list of them that a pack carries."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from .architectures import ARCHITECTURES
from .epilogues.graph import Epilogue
from .features import Features, pack_features
from .non_gemm import KINDS
from .operations import OPERATIONS
from .spec import EXTENDED, KernelSpec
from .variants import is_hopper_cutlass, least_cuda

FORMAT_VERSION = 2
# The operations in each pack.
PACKS: dict[str, tuple[str, ...]] = {
    pack: (*(name for name, op in OPERATIONS.items() if op.pack == pack), *KINDS.get(pack, ()))
    for pack in ("gemm", "quantized", "grouped", *KINDS, "complex")
}
DEFAULT_PACKS = ("gemm", "quantized", "grouped")
ALL_OPS = tuple(op for ops in PACKS.values() for op in ops)
DEFAULT_OPS = tuple(op for pack in DEFAULT_PACKS for op in PACKS[pack])
LAUNCHER_FILE = "launcher.so"


def pack_file(name: str) -> str:
    return f"{name}.pack.so"


@dataclass(frozen=True)
class Manifest:
    """A lazy selection of kernels. A name must match one `include`, if any, and no `exclude`."""

    archs: Sequence[int] = (90,)
    ops: Sequence[str] = DEFAULT_OPS
    level: str = "default"
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    # The toolkit that is to compile them, if it is older than the one that `build` takes.
    cuda: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        for what, given, known in (
            ("arch", self.archs, ARCHITECTURES),
            ("op", self.ops, ALL_OPS),
        ):
            for value in given:
                if value not in known:
                    raise ValueError(f"{what} must be one of {list(known)}, not {value!r}")
        if isinstance(self.include, str) or isinstance(self.exclude, str):
            raise TypeError("include and exclude are lists of globs, not one string")
        if self.level != "default":
            from .levels import Level

            Level.parse(self.level)

    def __iter__(self) -> Iterator[KernelSpec]:
        from .spaces import space  # Late, since running kernels needs no enumerator or rule.

        for arch in dict.fromkeys(self.archs):
            yield from filter(self.selects, space(arch, self.level, self.ops))

    def selects(self, spec: KernelSpec) -> bool:
        return (
            spec.op in self.ops
            and (self._takes_extended or not spec.is_extended)
            and not (self.cuda and is_hopper_cutlass(spec) and least_cuda(spec) > self.cuda)
            and (not self.include or _matches(spec, self.include))
            and not _matches(spec, self.exclude)
        )

    @property
    def _takes_extended(self) -> bool:
        """They serve only adapters, so a selection of single operations has them only by name."""
        is_named = any(EXTENDED in glob.lower() for glob in self.include)
        return is_named or set(PACKS["gemm"]) <= set(self.ops)


def _matches(spec: KernelSpec, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(spec.name, glob.lower()) for glob in globs)


class Contents(NamedTuple):
    """The manifest that a pack carries."""

    # By the name under which each was built.
    specs: dict[str, KernelSpec]
    features: Features
    # The ids of the epilogues that its own `finish` runs.
    finishes: list[int]


def dump_specs(specs: Iterable[KernelSpec], finishes: Iterable[Epilogue] = ()) -> str:
    document = {
        "format": FORMAT_VERSION,
        "features": pack_features()._asdict(),
        "kernels": [spec.to_json() for spec in specs],
        "finishes": [epilogue.id for epilogue in finishes],
    }
    return json.dumps(document)


def load_manifest(text: str | bytes) -> Contents:
    document = json.loads(text)
    if document["format"] != FORMAT_VERSION:
        raise ValueError(f"its format is {document['format']}; this release reads {FORMAT_VERSION}")
    specs = {record["name"]: KernelSpec.from_json(record) for record in document["kernels"]}
    return Contents(specs, Features(**document["features"]), document["finishes"])
