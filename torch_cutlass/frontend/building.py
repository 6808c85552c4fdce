"""Compiles a user's epilogue into the cache. Only `.build` imports this, and so the compiler."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from ..catalog.epilogues.backward import backward
from ..catalog.epilogues.graph import Epilogue
from ..codegen.build import build_pack
from ..codegen.toolchain import target_archs
from ..runtime.dtypes import storage_type
from ..runtime.epilogue_packs import folder_of, store
from .plans import kernels_for, layout_of
from .tape import fail


def build(epilogue: Epilogue, a: Tensor, b: Tensor) -> Path:
    if a.dtype == torch.float64:
        fail("no kernels are built for torch.float64; such calls run PyTorch's ops after the GEMM")
    if not epilogue.products:
        fail("no result of the function depends on the values of the product")
    archs, folder = target_archs(), folder_of(epilogue)
    specs = [spec for arch in archs for spec in kernels_for(epilogue, arch, a, b)]
    folder.mkdir(parents=True, exist_ok=True)
    # Each builder has a folder of its own, so a reader only ever sees whole packs.
    with TemporaryDirectory(dir=folder, prefix=".partial") as partial:
        finishes = [epilogue, backward(epilogue)]
        pack = build_pack(
            specs, Path(partial, "epilogue.so"), finishes=finishes, finish_archs=archs
        )
        return store(pack, epilogue, archs, f"{storage_type(a.dtype).name}_{layout_of(a, b)}")
