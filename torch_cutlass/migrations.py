"""The names that users' pickles and exported programs hold, and what each is called now.

Whoever moves a public function or class, anything in a converted module's state, or an op adds a
row. The classes of `nn` stay where they are, since `torch.serialization.safe_globals` matches them
by their modules.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import torch

# A key is a module that is gone, a "module:name" that did not follow its module, or "cutlass::op".
RENAMED = {
    "nn.checkpoints": "conversion.loading",
    "nn.classes": "nn.converted.classes",
    "nn.classes:_blank": "conversion.blocks:blank_version_1",
    "nn.conversion": "conversion.convert",
    "nn.declared_experts": "conversion.declared_experts",
    "nn.fusion": "conversion.blocks",
    **{
        f"nn.fusion:{name}": "conversion.blocks:ProofOfVersion1"
        for name in ("Activation", "Call", "Chain", "Fusion")
    },
    "nn.report": "conversion.report",
    "ops.gated_gemm": "ops.fused.gated_gemm",
    "ops.gemm": "ops.dense.gemm",
    "ops.gemm_in_place": "ops.dense.gemm_in_place",
    "ops.grouped_gemm": "ops.grouped.grouped_gemm",
    "ops.linear": "ops.dense.linear",
    "ops.mixed_gemm": "ops.quantized.mixed_gemm",
    "ops.pack_weight": "ops.quantized.pack_weight",
    "ops.quantize": "ops.quantized.quantize",
    "ops.scaled_gemm": "ops.quantized.scaled_gemm",
}

_PACKAGE, _OPS = "torch_cutlass.", "cutlass::"


class _OldModules(Loader):
    """The last finder, so Python asks it only for a module that has no file."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_old = name.startswith(_PACKAGE) and name.removeprefix(_PACKAGE) in RENAMED
        return ModuleSpec(name, self) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_look_up, module.__name__.removeprefix(_PACKAGE))


def _look_up(module: str, name: str) -> Any:
    if name.startswith("__"):  # Tools ask every loaded module for `__file__` and the like.
        raise AttributeError(name)
    return resolve_name(_PACKAGE + RENAMED.get(f"{module}:{name}", f"{RENAMED[module]}:{name}"))


def alias_old_ops() -> None:
    """`torch.export.load` finds each op as an attribute of its namespace."""
    for old, new in RENAMED.items():
        if old.startswith(_OPS):
            op = getattr(torch.ops.cutlass, new.removeprefix(_OPS))
            setattr(torch.ops.cutlass, old.removeprefix(_OPS), op)


sys.meta_path.append(_OldModules())
