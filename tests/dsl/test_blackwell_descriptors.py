"""The descriptors of our Blackwell kernel, against those that CUTLASS makes for the same tiles."""

import pytest

from tests.support.blackwell.samples import SAMPLES
from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.codegen.toolchain import BuildError, cutlass_include, nvcc, run

descriptors = pytest.importorskip("torch_cutlass.dsl.sm100.descriptors")
operands_of = pytest.importorskip("torch_cutlass.dsl.operands").operands_of

SOURCE = """
#include <cstdio>
#include "cute/tensor.hpp"
#include "cute/atom/mma_traits_sm100.hpp"
using namespace cute;
using UMMA::Major;

// The host has no shared memory, so the address is put in by hand.
template <Major major, class Atom, class T, int Extent, int Depth>
void matrices() {
  constexpr int kSlice = 32 / sizeof(T);
  using Order = conditional_t<major == Major::K, Step<_1, _2>, Step<_2, _1>>;
  auto layout = tile_to_shape(Atom{}, Shape<Int<Extent>, Int<Depth>>{}, Order{});
  auto tile = make_tensor(make_smem_ptr(static_cast<T*>(nullptr)), layout);
  auto slice = local_tile(tile, Shape<Int<Extent>, Int<kSlice>>{}, make_coord(0, 0));
  auto descriptor = UMMA::make_umma_desc<major>(slice);
  for (int k = 0; k < Depth; k += kSlice) {
    descriptor.start_address_ = tile.layout()(0, k) * sizeof(T) / 16;
    printf("\\n= %lld\\n", static_cast<long long>(descriptor.desc_));
  }
}

template <class Descriptor>
void instruction(Descriptor descriptor) { printf("\\n= %u\\n", descriptor.desc_); }

int main() {
CALLS
}
"""
LEADING_OFFSET, STRIDE_OFFSET = 0x3FFF << 16, 0x3FFF << 32


def cpp(dtype):
    return {"tf32": "tfloat32_t"}.get(dtype, DTYPES[dtype].cpp)


def major(operand):
    return "Major::K" if operand.is_k_major else "Major::MN"


def matrix_case(operand):
    box, element = operand.box, f"uint{8 * operand.element_bytes}_t"
    swizzle = f"{major(operand)[7:]}_SW{box.row_bytes}{'_32B' * (box.grain == 32)}"
    sizes = f"{element}, {operand.extent}, {operand.depth}"
    call = f"matrices<{major(operand)}, UMMA::Layout_{swizzle}_Atom<{element}>, {sizes}>();"
    # A stride along an axis of one step means nothing, and CUTLASS leaves it at 0.
    has_one_block = not operand.is_k_major and operand.extent == box.width
    has_one_group = not operand.is_k_major and operand.mma_k == 128 // box.grain
    mask = ~(LEADING_OFFSET * has_one_block | STRIDE_OFFSET * has_one_group)
    slices = range(operand.depth // operand.mma_k)
    return call, [descriptors.operand_descriptor(operand, k) & mask for k in slices]


def instruction_case(spec):
    types = [cpp(spec.dtype_a), cpp(spec.dtype_b), spec.accumulator.cpp]
    shape = [*map(str, spec.tile[:2]), *map(major, operands_of(spec))]
    if not spec.scale_type:
        call = f"instruction(UMMA::make_instr_desc<{', '.join(types + shape)}>());"
        return call, [descriptors.instruction_descriptor(spec)]
    arguments = ", ".join([*types, f"cutlass::float_u{spec.scale_type}_t", *shape])
    made = f"auto d = UMMA::make_instr_desc_block_scaled<{arguments}>();"
    call = f"{{ {made} instruction(d); d.a_sf_id_ = d.b_sf_id_ = 2; instruction(d); }}"
    return call, [descriptors.instruction_descriptor(spec, byte) for byte in (0, 2)]


def test_every_descriptor_is_cutlasss(tmp_path):
    try:
        command = [nvcc().path, "-std=c++17", f"-I{cutlass_include()}", "-x", "c++"]
    except BuildError as error:
        pytest.skip(str(error))
    cases = dict(matrix_case(operand) for spec in SAMPLES for operand in operands_of(spec))
    cases |= dict(map(instruction_case, SAMPLES))
    (tmp_path / "main.cpp").write_text(SOURCE.replace("CALLS", "\n".join(cases)))
    run([*command, "main.cpp", "-o", "main"], cwd=tmp_path)
    printed = (int(line[2:]) for line in run([tmp_path / "main"]).splitlines() if line[:2] == "= ")
    assert {call: [next(printed) for _ in ours] for call, ours in cases.items()} == cases
