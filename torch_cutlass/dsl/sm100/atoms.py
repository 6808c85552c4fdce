"""MX and NVFP4 scales on their way from global memory, through a stage, into tensor memory."""

from collections.abc import Iterator
from itertools import product

from cutlass import Int64

from ...catalog.microscaling import ATOM_BYTES, ATOM_ROWS
from ...catalog.spec import KernelSpec
from ...catalog.tensor_memory import ATOM_COLUMNS, tensor_memory
from ..arguments import Record
from ..control_flow import Value
from ..groups import Origin
from ..operands import MMA_K_BYTES
from ..pipeline import TmaProducer
from ..scheduler import ceil_div
from ..tma import Box, TensorMap
from . import instructions
from .descriptors import address_field, atom_descriptor

ATOM_UNITS = ATOM_BYTES // 2


def _box(spec: KernelSpec) -> Box:
    """A K step's atoms for one band of 128 rows."""
    return Box(ATOM_UNITS, tensor_memory(spec).k_atoms, grain=ATOM_BYTES)


def _atom_depth(spec: KernelSpec) -> int:
    """In bytes of an operand's K."""
    return spec.stored_k // tensor_memory(spec).k_atoms


def atom_maps(spec: KernelSpec, args: Record) -> list[TensorMap]:
    """On the host. Atoms past an edge load as zero bits, which are finite in both types."""
    k_atoms = ceil_div(args.k, _atom_depth(spec))
    return [
        _box(spec).tensor_map(
            matrix.data,
            (ATOM_UNITS, k_atoms, ceil_div(rows, ATOM_ROWS)),
            (Int64(ATOM_UNITS), k_atoms * ATOM_UNITS),
        )
        for matrix, rows in ((args.scales.a, args.m), (args.scales.b, args.n))
    ]


class AtomProducer(TmaProducer):
    """Its third list of maps is `atom_maps`. Each block of a pair needs all the scales of `b`."""

    def _fill(self, stage: Value, origin: Origin, step: Value, other_bytes: int = 0) -> None:
        memory, (of_a, of_b) = tensor_memory(self._spec), self._addresses[2]
        super()._fill(stage, origin, step, other_bytes + memory.scale_bytes)
        bands = [(of_a, origin.row // ATOM_ROWS)]
        bands += [(of_b, origin.column // ATOM_ROWS + band) for band in range(memory.b_bands)]
        for index, (source, band) in enumerate(bands):
            address = self._pipeline.scales(stage) + index * memory.k_atoms * ATOM_BYTES
            at = (0, step * memory.k_atoms, band)
            _box(self._spec).load(source, at, address, self._pipeline.full[stage])


def copy_atoms(spec: KernelSpec, source: Value, tmem: Value) -> None:
    """One set of columns serves every step.

    PTX orders an MMA after an earlier copy. That a copy also waits for earlier MMAs is not in the
    manual, but CUTLASS's block-scaled kernels rest on it too.
    """
    memory = tensor_memory(spec)
    for index, atom in enumerate(product(range(1 + memory.b_bands), range(memory.k_atoms))):
        matrix = Int64(address_field(source + index * ATOM_BYTES)) + atom_descriptor()
        instructions.copy_atom(spec.mma_blocks, tmem + memory.atom_column(*atom), matrix)


def scales_of_slices(
    spec: KernelSpec, tmem: Value, column: Value
) -> Iterator[tuple[int, tuple[Value, Value]]]:
    """For each instruction of a step: its scales' first byte in their words, and their addresses.

    `column` is the tile's first, which may lie in the middle of a band.
    """
    memory, depth = tensor_memory(spec), _atom_depth(spec)
    skipped = (column & (ATOM_ROWS - 1)) // (ATOM_ROWS // ATOM_COLUMNS)
    for k in range(0, spec.stored_k, MMA_K_BYTES):
        of_a, of_b = (tmem + memory.atom_column(band, k // depth) for band in (0, 1))
        yield 4 * (k % depth) // depth, (of_a, of_b + skipped)
