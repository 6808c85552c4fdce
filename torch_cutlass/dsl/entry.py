"""The host function that an export holds: it reads the arguments and launches the kernel."""

from importlib import import_module
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int64, cute

from ..catalog.abi import GemmArgs
from ..catalog.geometry import geometry
from ..catalog.spec import KernelSpec
from .arguments import Record, cluster_parts
from .modules import module_of


def entry_of(spec: KernelSpec) -> Any:
    module = import_module(module_of(spec))
    struct = getattr(module, "ARGUMENTS", GemmArgs)
    shape, arithmetic = geometry(spec), "s32" if spec.dtype_out == "s32" else "f32"

    @cute.kernel(preprocess=False)
    def kernel(args: Record, maps: Any) -> None:
        module.Block(spec, args, maps).run()

    @cute.jit(preprocess=False)
    def launch(address: cute.Pointer, stream: CUstream) -> None:
        args = Record.read(struct, Int64(address.toint()), arithmetic, len(spec.epilogue.slots))
        cluster_size = spec.cluster_size * cluster_parts(args)
        kernel(args, module.tensor_maps(spec, args)).launch(
            grid=[args.schedule.workers * cluster_size, 1, 1],
            block=[shape.threads, 1, 1],
            cluster=[cluster_size, 1, 1],
            smem=shape.smem_bytes,
            min_blocks_per_mp=shape.resident_blocks,
            preferred_smem_carveout=100,
            use_pdl=args.header.dependent_launch != 0,
            stream=stream,
        )

    kernel.set_name_prefix(spec.name, remove_cutlass_symbol=True, keep_mangled_name=False)
    return launch
