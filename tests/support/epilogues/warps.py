"""Runs the source of dsl/epilogue/ in place of the emulator's epilogue, on a plan's arguments."""

import contextlib
import ctypes
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from tests.support.blackwell.interpreter import DSL, Interpreter
from tests.support.emulator import steps
from tests.support.epilogues import lanes, machine
from tests.support.epilogues.lanes import Boolean, Float32, Int32, Int64, uniform
from torch_cutlass.catalog.geometry import geometry, tile_tokens

# Where the math warps' staging starts in shared memory, and their barriers.
STAGING, BARRIERS = 1024, 0
TYPE_NAMES = ("Boolean", "Int32", "Uint32", "Int64", "Float32", "Float64")


class _Module(SimpleNamespace):
    """What it lacks may be named, as in an annotation, but not called."""

    def __getattr__(self, name):
        return type(name, (), {"__new__": None})


def _members(owner, names):
    return {name: getattr(owner, name) for name in names.split()}


def _method(function):
    return property(lambda owner: partial(function, owner))


def _pointed_at(pointer, _):
    kind = np.ctypeslib.as_ctypes_type(pointer.dtype.dtype)
    return [pointer.dtype(kind.from_address(uniform(pointer.address)).value)]


def _cutlass(gpu):
    arch = _members(
        gpu,
        "lane_idx shuffle_sync shuffle_sync_bfly cp_async_bulk_commit_group mbarrier_wait "
        "mbarrier_arrive_and_expect_tx",
    )
    functions = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow")
    cute = _Module(
        arch=_Module(**arch, sync_warp=lambda: None, elect_one=lambda: range(1)),
        math=_Module(**{name: partial(machine.library, name) for name in functions}),
        make_swizzle=lambda *parameters: parameters,
        make_ptr=lambda dtype, address, *_, **__: SimpleNamespace(dtype=dtype, address=address),
        make_layout=int,
        make_tensor=_pointed_at,
    )
    return _Module(
        **dict(zip(TYPE_NAMES, lanes.TYPES, strict=True)),
        cute=cute,
        AddressSpace=_Module(),
        select_=lambda condition, x, y: np.where(Boolean(condition).lanes, x.lanes, y.lanes),
    )


class Warps:
    """One block's math warps, which take all tiles in turn. `edits` plant faults in the source."""

    def __init__(self, edits=()):
        self._gpu = gpu = machine.Machine()
        self._flow, self.counts = lanes.control_flow(gpu), gpu.counts
        stand_ins = {
            "cutlass": _cutlass(gpu),
            "cutlass.cute.nvgpu": SimpleNamespace(cpasync=_Module()),
            "contextlib": contextlib,
            **dict.fromkeys(("cutlass._mlir", "cutlass._mlir.dialects"), _Module()),
            f"{DSL}.control_flow": self._flow,
        }
        interpreter = Interpreter(stand_ins, edits)
        self._load = lambda name: interpreter.load(f"{DSL}.{name}")
        vars(self._load("ptx")).update(
            _members(machine, "float_op integer_fma as_float pack pack_bytes unpack"),
            **_members(machine, "minimum pick_bytes"),
            **_members(gpu, "load load_floats store store_vector load_matrices store_matrices"),
            **_members(gpu, "hand_to_tma wait_for_stores pass_barrier"),
        )
        self._load("tma").address_of_map = lambda source: source
        box = self._load("tma").Box
        box.load, box.store, box.tensor_map = map(
            _method, (gpu.tma_load, gpu.tma_store, gpu.tensor_map)
        )
        box.prefetch = lambda *_: None
        self._staged, self._direct = self._load("epilogue.staged"), self._load("epilogue.direct")
        self._mbarriers = self._load("barriers").Mbarriers
        assert not interpreter.unused_edits

    @contextlib.contextmanager
    def in_the_emulator(self):
        self.counts.clear()
        with patch.object(steps, "run_dsl", self._run), np.errstate(all="ignore"):
            yield
        assert self.counts

    def _run(self, memory, spec, struct, products):
        address, ports = Int64(ctypes.addressof(struct)), len(spec.epilogue.slots)
        arithmetic = "s32" if spec.dtype_out == "s32" else "f32"
        args = self._load("arguments").Record.read(type(struct), address, arithmetic, ports)
        # Integer sums lie in FP32 registers too.
        held = [x.int() if arithmetic == "s32" else x.float() for x in products]
        runs = {"decode": self._run_direct, "swapped": self._run_swapped}
        run = runs.get(spec.schedule, self._run_staged)
        run(memory.bounds, spec, args, [x.numpy().view(np.float32) for x in held])

    def _run_direct(self, buffers, spec, args, products):
        """With a thread for each quad of every tile."""
        batches, m, n = products[0].shape
        quads = -(-n // spec.block_columns) * spec.block_columns // 4
        batch, row, quad = (x.ravel() for x in np.indices((batches, m, quads)))
        sums = [[_sums(x, batch, row, 4 * quad + i) for i in range(4)] for x in products]
        self._gpu.start(len(quad), buffers)

        def loop(dtype):
            rounded = [machine.pack(dtype, each) for each in sums]
            return [
                self._direct.Quads(Int32(4 * quad), Int32(batch), [(Int32(row), True)], rounded)
            ]

        self._direct.DirectEpilogue(spec, args).run(loop)

    def _run_swapped(self, buffers, spec, args, products):
        """What a moved tile shares with another holds NaN, which it must not store."""
        shape, (batches, m, n) = geometry(spec), products[0].shape
        transpose, groups = self._load("epilogue.transpose"), shape.math_warp_groups
        tiles_m = uniform(args.schedule.group)
        tokens = tile_tokens(spec, m, tiles_m)
        self._gpu.start(128 * groups, buffers)
        warp, lane = np.divmod(self._gpu.thread, 32)
        accumulators = self._flow.Registers(Float32, shape.accumulators)
        turning = self._load("epilogue.turned")
        maps = turning.turned_maps(spec, args)
        turned = turning.TurnedEpilogue(spec, args, maps, Int32(STAGING), Int32(warp))
        rows = range(0, tiles_m * spec.cluster[0] * tokens, tokens)
        for batch, row, column in product(range(batches), rows, range(0, n, spec.block_columns)):
            origin = self._load("groups").Origin(Int32(row), Int32(column), Int32(batch))
            top, left = map(uniform, transpose.moved_inside(spec, args, origin, Int32(tokens))[:2])
            values = []
            for strip, first, below, odd in product(
                range(shape.strips), range(0, shape.mma_columns, 8), (0, 8), (0, 1)
            ):
                which, down = divmod(strip * groups * 64, spec.block_columns)
                i, j = top + first + lane % 4 * 2 + odd, left + down + warp * 16 + lane // 4 + below
                is_own = (i >= row) & (j >= column) & (first < tokens)
                values.append(_sums(products[which], batch, np.where(is_own, i, m), j))
            accumulators.write(values)
            tile = transpose.SwappedTile(
                spec, args, accumulators, Int32(tokens), origin, Int32(warp)
            )
            turned.begin(tile)
            # Every third tile stands for one whose K is split.
            if uniform(turned.serves) and (row // tokens + column // spec.block_columns) % 3 != 1:
                turned.finish(tile)
            else:
                self._direct.DirectEpilogue(spec, args).run(tile.quads)
        turned.close()
        self._gpu.finish()

    def _run_staged(self, buffers, spec, args, products):
        shape, (batches, m, n) = geometry(spec), products[0].shape
        groups = 1 if spec.schedule == "pingpong" else shape.math_warp_groups
        self._gpu.start(128 * groups, buffers)
        warp, lane = np.divmod(self._gpu.thread, 32)
        first_row = warp // 4 * shape.mma_rows + warp % 4 * 16
        accumulators = self._flow.Registers(Float32, shape.accumulators)
        epilogue = self._staged.StagedEpilogue(
            spec,
            args,
            self._staged.epilogue_maps(spec, args),
            accumulators,
            staging=Int32(STAGING + warp * shape.staging_bytes),
            barriers=self._mbarriers(Int32(warp * 64), BARRIERS, 4),
        )
        # The layout in which WGMMA leaves its sums.
        places = [
            (products[column // shape.out_columns], strip + below, column % shape.out_columns + odd)
            for strip in range(0, shape.mma_rows, 64)
            for column in range(0, shape.mma_columns, 8)
            for below, odd in product((0, 8), (0, 1))
        ]
        rows, columns = range(0, m, groups * shape.mma_rows), range(0, n, shape.out_columns)
        tiles = [(*x, True) for x in product(range(batches), rows, columns)]
        # A part of a split K whose sums go to another block.
        tiles.insert(len(tiles) - 1, (0, 0, 0, False))
        k_steps = -(-uniform(args.k) // spec.tile[2])
        for index, (batch, row, column, is_complete) in enumerate(tiles, 1):
            for chunk in self._flow.loop(epilogue.first_deferred.value, shape.chunks):
                self.counts["deferred chunks"] += 1
                assert len(list(epilogue.finish_deferred(chunk))) == self._staged.PHASES
            origin = self._load("groups").Origin(*map(Int32, (row, column, batch, 0, m)))
            epilogue.begin(origin, Int32(first_row))
            if is_complete:
                epilogue.request_inputs()
            top, left = row + first_row + lane // 4, column + lane % 4 * 2 + n * (not is_complete)
            accumulators.write([_sums(x, batch, top + i, left + j) for x, i, j in places])
            epilogue.end(Boolean(is_complete), Int32(k_steps * (index < len(tiles))))
        epilogue.close()
        self._gpu.finish()


def _sums(matrix, batch, row, column):
    """NaN outside it, so that nothing from there can reach a result unseen."""
    _, m, n = matrix.shape
    return Float32(np.where((row < m) & (column < n), matrix[batch, row % m, column % n], np.nan))
