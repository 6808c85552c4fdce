"""The launches that run a matmul on one kind of kernel: copies, GEMMs and finishes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ...catalog.abi import GROUP_ENTRY_BYTES
from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.definitions.linear import LINEAR
from ...catalog.epilogues.graph import ROW, STRIP_ROWS
from ...catalog.quantized import SCALE_BLOCK
from ..grouping import TABLE, Grouping, most_entries
from ..matrices import BATCH, COLUMNS, ROWS, Matrix, ceil_div, matrix_of
from ..schedules import Workload
from ..views import TMA_ALIGNMENT_BYTES
from .expansion import in_packed_order, slice_columns, sliced
from .launch_sequence import LaunchSequence
from .launches import Copy, Finish, Gemm, Ports, Routing, Take, split
from .matmul import ZEROS, Matmul, Matrices
from .requirements import ANY_STRIDES, TMA_LOAD, TMA_STORE, Requirements
from .scale_padding import padding_windows
from .split_k import along_k, in_turn, piece_shape, side_by_side

PRODUCT_ROLES = {"b": "product", "b_up": "product_up"}
# As in csrc/launcher/finish.cuh: a thread's run of columns, and the terms that it adds alone.
RUN_BYTES, FEW_TERMS = 32, 8
IN_TURN = "in turn"


class Chunks(NamedTuple):
    """A split of K by the plan: side by side through a workspace, or added in turn."""

    length: int
    # Where the length is from: chunking.py has the others.
    rule: str

    @property
    def in_turn(self) -> bool:
        return self.rule == IN_TURN


class GemmSequence(LaunchSequence):
    """Which arithmetic runs in the kernel and which in a finish depends on types alone.

    Strides and alignment only ever add copies, so they cannot change the result's bits.
    """

    def __init__(
        self, matmul: Matmul, kernel: Requirements | None, chunks: Chunks | None = None
    ) -> None:
        """`kernel` is None if nothing is multiplied."""
        super().__init__()
        self._matmul = matmul
        self._problem = matmul.problem
        self.chunks = chunks
        self._partials: Matrices = {}
        self._expands = (
            matmul.problem.is_mixed and kernel is not None and kernel.operation == "gemm"
        )

        if matmul.operands["a"].buffer == ZEROS:
            self._zero(self.allocate(ZEROS, DTYPES["f32"], (1, 1, 1)))
        self._join_extension(kernel)
        if kernel and (grouping := matmul.grouping):
            if chunks and grouping.ragged == "k":
                parts = ceil_div(matmul.k, chunks.length)
                grouping = replace(grouping, count=parts * grouping.count, parts=parts)
                self._matmul = replace(matmul, grouping=grouping)
            self._prepare_groups(kernel, grouping)

        if kernel is None:
            if all(matmul.shape):
                self._without_product()
        elif chunks and (grouping := self._matmul.grouping):
            self._chunked_groups(kernel, grouping, chunks.length)
        elif chunks and not chunks.in_turn:
            self._chunked(kernel, chunks.length)
        elif kernel.fuses_all and self._can_fuse(kernel):
            self._fused(kernel)
        else:
            self._unfused(kernel)
        self.launches += self.write_backs
        for name, result in matmul.reductions.items():
            self._reduce(name, result, kernel)

    @cached_property
    def workloads(self) -> Counter[Workload]:
        """Of its GEMMs, in order. There are several for a gate, a split or a huge problem."""
        return Counter(launch.workload for launch in self.launches if isinstance(launch, Gemm))

    def _can_fuse(self, kernel: Requirements) -> bool:
        problem = self._problem
        if problem.inputs.get("c") and "c" not in kernel.addends:
            return False
        return kernel.epilogue == problem.epilogue and problem.out_dtype in kernel.results

    def _without_product(self) -> None:
        matmul = self._matmul
        if matmul.grouping and matmul.grouping.ragged == "m":
            for output in matmul.outputs.values():
                self._zero(output)
        else:
            self._finish(matmul.inputs, {}, terms=0)

    def _join_extension(self, kernel: Requirements | None) -> None:
        """For a kernel that takes none, copies each operand and its extension into one matrix."""
        matmul, operands = self._matmul, {}
        if not (kernel and matmul.extension) or kernel.is_extended:
            return
        for role, first in matmul.operands.items():
            second, mode = matmul.extension[role], COLUMNS if role == "a" else ROWS
            shape = [matmul.k if i == mode else size for i, size in enumerate(first.shape)]
            whole = self.allocate(f"{role}_joined", first.dtype, shape, kernel.layout[role != "a"])
            for part, start in ((first, 0), (second, first.shape[mode])):
                self.launches.append(Copy(part, whole.window(mode, start, part.shape[mode])))
                self.copies.append(part.buffer)
            operands[role] = whole
        self._matmul = replace(matmul, operands=operands, extension={})

    def _prepare_groups(self, kernel: Requirements, grouping: Grouping) -> None:
        """Reserves the routing table, and gathers the indexed rows if the kernel cannot."""
        matmul, index = self._matmul, grouping.index
        entries = most_entries(
            grouping.ragged, grouping.count, matmul.shape[ROWS], kernel.tile_rows
        )
        self.reserve(TABLE, DTYPES["u8"], (1 + entries) * GROUP_ENTRY_BYTES)
        if index is None or (kernel.gathers and kernel.need("a").accepts(matmul.operands["a"])):
            return
        operands = {**matmul.operands, "a": self._take("a", matmul.operands["a"], index)}
        if scaling := matmul.scaling:
            scale_a = self._take("scale_a", scaling.matrices["scale_a"], index)
            scaling = replace(scaling, matrices={**scaling.matrices, "scale_a": scale_a})
        grouping = replace(grouping, index=None)
        self._matmul = replace(matmul, operands=operands, scaling=scaling, grouping=grouping)

    def _take(self, role: str, matrix: Matrix, index: Matrix) -> Matrix:
        rows, columns = index.shape[COLUMNS], matrix.shape[COLUMNS]
        is_scale = role != "a"
        # A broadcast scale needs no gather. For an index out of range, the row of `a` is zero.
        if is_scale and matrix.repeats(ROWS):
            return matrix.with_axis(ROWS, rows, 0)
        source = matrix.window(COLUMNS, 0, 1) if is_scale and matrix.repeats(COLUMNS) else matrix
        # Kernels fetch the scales of a block of K in one copy if they are contiguous.
        shape, major = (1, rows, source.shape[COLUMNS]), "c" if is_scale else "r"
        taken = self.allocate(f"{role}_taken", matrix.dtype, shape, major)
        self.launches.append(Take(source, index, taken))
        self.copies.append(matrix.buffer)
        return taken.with_axis(COLUMNS, columns, taken.strides[COLUMNS])

    def _fused(self, kernel: Requirements) -> None:
        """One kernel multiplies and runs the whole epilogue."""
        operands = self._read(self._matmul.operands, kernel)
        self._gemm(kernel, operands, self._ports(self._matmul.inputs, kernel, kernel.partial_block))

    def _unfused(self, kernel: Requirements) -> None:
        """The kernel adds what it can before it rounds, and a finish does the rest."""
        matmul, problem = self._matmul, self._problem
        dtype, out = kernel.results[-1], matmul.outputs.get("out")
        is_linear = problem.epilogue is LINEAR
        dtypes = {role: matrix.dtype for role, matrix in matmul.inputs.items() if is_linear}
        fused = kernel.fused_addends(dtypes, bool(matmul.grouping))
        left = {role: matrix for role, matrix in matmul.inputs.items() if role not in fused}

        operands = self._read(matmul.operands, kernel)
        addends = self._read({role: matmul.inputs[role] for role in fused}, kernel)
        scalars = self._scalars("alpha", "beta") if "c" in fused else self._scalars("alpha")
        if kernel.bias is None and "bias" in addends:
            addends = {"c": addends["bias"]}

        is_complete = is_linear and not (problem.activation or problem.wanted or left)
        is_complete &= dtype == problem.out_dtype
        products: dict[str, Matrix] = {}
        for weight, role in self._products().items():
            if is_complete:
                products[role] = self._write(kernel)["out"]
            elif weight == "b" and out and dtype == out.dtype and kernel.output.accepts(out):
                products[role] = out
            else:
                products[role] = self.allocate(role, dtype, matmul.shape)
            ports = Ports(addends, {"out": products[role]}, scalars=scalars)
            self._gemm(kernel, {"a": operands["a"], "b": operands[weight]}, ports)
        if not is_complete:
            outputs = self._finish(left, products, terms=1)
            # Zero rows of a product stay zero, unless they meet a saved NaN.
            if matmul.grouping and problem.epilogue.reads_matrices:
                self._route_groups(kernel, matmul.grouping, outputs)

    def _chunked(self, kernel: Requirements, chunk: int) -> None:
        matmul, dtype, count = self._matmul, kernel.results[-1], ceil_div(self._matmul.k, chunk)
        operands = self._read(matmul.operands, kernel)
        whole = Gemm(
            operands, self._finish_ports(matmul.inputs, count), spills=kernel.output == TMA_STORE
        )
        batch, rows, columns = piece_shape(matmul, count, dtype)
        rooms = {
            weight: self.allocate(role, dtype, (count * batch, rows, columns))
            for weight, role in self._products().items()
        }
        for part in self._expanded(kernel, whole):
            for launch in side_by_side(part, chunk, rooms):
                is_gemm = isinstance(launch, Gemm)
                self.launches += split(launch, kernel.limits) if is_gemm else split(launch)

    def _chunked_groups(self, kernel: Requirements, grouping: Grouping, chunk: int) -> None:
        """Each chunk of K is a group of its own if K is ragged, and a launch if M is."""
        matmul, dtype = self._matmul, kernel.results[-1]
        (batch, m, n), count = matmul.shape, ceil_div(matmul.k, chunk)
        operands, inputs, products = self._read(matmul.operands, kernel), dict(matmul.inputs), {}
        for weight, role in self._products().items():
            terms = self.allocate(role, dtype, (count * batch, m, n))
            a, b, stride = operands["a"], operands[weight], terms.strides[BATCH]
            products[role] = terms.with_axis(BATCH, batch, count * stride)
            if grouping.ragged == "k":
                self._gemm(kernel, operands, Ports({}, {"out": terms}))
                continue
            for index in range(count):
                # A finish does not know the group of a row, so the first term has the bias.
                bias = self._read({"bias": inputs.pop("bias")}, kernel) if "bias" in inputs else {}
                ports = Ports(bias, {"out": terms.window(BATCH, index, 1)})
                self._gemm(kernel, along_k(a, b, index * chunk, chunk), ports)
        outputs = self._finish(inputs, products, count, stride)
        if self._problem.epilogue.reads_matrices:
            self._route_groups(kernel, grouping, outputs)

    def _expanded(self, kernel: Requirements, gemm: Gemm) -> Iterator[Gemm]:
        """`gemm`, or its slices of a packed weight. They share one buffer, so they alternate."""
        matmul = self._matmul
        if not (matmul.scaling and self._expands):
            yield gemm
            return
        shape = (1, matmul.k, slice_columns(matmul))
        room = self.allocate("expanded", matmul.dtype, shape, kernel.layout[1])
        for expand, part in sliced(matmul, gemm, matmul.scaling, room):
            self.launches.append(expand)
            yield part

    def _gemm(self, kernel: Requirements, operands: Matrices, ports: Ports) -> None:
        matmul, scaling, problem = self._matmul, self._matmul.scaling, self._problem
        has_padding = problem.is_out_padded and kernel.operation != "gemm"
        spills = kernel.output == TMA_STORE or (
            has_padding and all(map(TMA_LOAD.accepts, ports.outputs.values()))
        )
        # At a limit of 0 a temporary would stay unwritten, and then be copied over the sums.
        is_staged = problem.limited_axis == "k" and ports.outputs != matmul.outputs
        limit = matrix_of(problem.limit) if problem.limit and not is_staged else None
        gemm = Gemm(operands, ports, spills=spills, limit=limit)
        chunk = self.chunks.length if self.chunks and self.chunks.in_turn else None
        if self._expands or chunk:
            for part in self._expanded(kernel, gemm):
                for each in in_turn(part, chunk) if chunk else [part]:
                    self.launches += split(each, kernel.limits)
            return
        if scaling:
            scales = self._read(self._with_clean_padding(scaling.matrices, kernel), kernel)
            scaling = replace(scaling, matrices=scales)
        extension = {
            role: self.readable(f"{role}_extension_copy", matrix, kernel.need(role))
            for role, matrix in matmul.extension.items()
        }
        gemm = replace(gemm, scaling=scaling, grouping=matmul.grouping, extension=extension)
        if matmul.grouping is None:
            self.launches += split(gemm, kernel.limits)
            return
        if matmul.grouping.ragged == "k" and ports.inputs:
            # An empty group has no tiles, but its result has a bias.
            self.launches.append(Finish(ports))
            self._route_groups(kernel, matmul.grouping, {})
        else:
            self._route_groups(kernel, matmul.grouping, ports.outputs)
        self.launches.append(gemm)

    def _with_clean_padding(self, scales: Matrices, kernel: Requirements) -> Matrices:
        """Past K the tensor cores multiply MX and NVFP4 scales by zero, which a NaN survives."""
        cleaned = dict(scales)
        for role, windows in padding_windows(self._matmul).items():
            matrix = scales[role]
            cleaned[role] = self.copied(f"{role}_copy", matrix, kernel.need(role), matrix.dtype)
            self.launches.append(Copy(*(replace(x, buffer=cleaned[role].buffer) for x in windows)))
        return cleaned

    def _route_groups(self, kernel: Requirements, grouping: Grouping, zeroed: Matrices) -> None:
        matmul = self._matmul
        depth = matmul.k // SCALE_BLOCK if matmul.scaling else matmul.k
        extent = matmul.shape[ROWS] if grouping.ragged == "m" else depth
        self.launches.append(Routing(grouping, extent, kernel.tile_rows, tuple(zeroed.values())))

    def _zero(self, matrix: Matrix) -> None:
        self.launches += split(Finish(Ports({}, {"out": matrix})))

    def _finish(
        self, inputs: Matrices, products: Matrices, terms: int, stride: int = 0
    ) -> Matrices:
        """Adds a finish of the whole result, and returns the matrices that it writes."""
        ports = replace(self._finish_ports(inputs, terms), scalars=self._scalars("beta"))
        self.launches += split(Finish(ports, products, terms, stride))
        return ports.outputs

    def _finish_ports(self, inputs: Matrices, terms: int) -> Ports:
        columns = RUN_BYTES // DTYPES[self._matmul.dtype.accumulator].bytes
        return self._ports(inputs, None, (STRIP_ROWS if terms <= FEW_TERMS else 1, columns))

    def _ports(
        self, inputs: Matrices, kernel: Requirements | None, block: tuple[int, int]
    ) -> Ports:
        """The epilogue's ports, in matrices that the kernel can take. None is a finish."""
        matmul, problem = self._matmul, self._problem
        self._partials = {name: self._allocate_partials(name, block) for name in matmul.reductions}
        return Ports(
            self._read(inputs, kernel),
            self._write(kernel),
            problem.epilogue,
            problem.activation,
            self._scalars("alpha", "beta"),
            self._partials,
            block,
            matmul.shape,
        )

    def _allocate_partials(self, name: str, block: tuple[int, int]) -> Matrix:
        """Each term of the result is contiguous, so that `_reduce` reads rows."""
        (batch, m, n), dtype = self._matmul.shape, DTYPES[self._matmul.dtype.accumulator]
        if self._problem.epilogue.ports[name].kind == ROW:
            return self.allocate(f"{name}_partials", dtype, (batch, ceil_div(m, block[0]), n))
        terms = self.allocate(f"{name}_partials", dtype, (1, ceil_div(n, block[1]), batch * m))
        return terms.chunked(COLUMNS, m).transposed()

    def _reduce(self, name: str, result: Matrix, kernel: Requirements | None) -> None:
        """Finishes a reduction's partials in a fixed order. An empty product has none."""
        (output,) = (x for x in self._problem.epilogue.reductions if x.name == name)
        finish = Finish(Ports({}, {"out": result}), takes_maximum=output.reduction == "max")
        if partials := self._partials.get(name):
            terms = partials.folded() if output.kind == ROW else partials.folded().transposed()
            first, count, stride = terms.window(ROWS, 0, 1), terms.shape[ROWS], terms.strides[ROWS]
            finish = replace(finish, products={"product": first}, terms=count, term_stride=stride)
        self.launches += split(finish)
        if kernel and self._matmul.grouping:  # The rows past the last group have no partials.
            self._route_groups(kernel, self._matmul.grouping, {name: result.transposed()})

    def _products(self) -> dict[str, str]:
        return {b: role for b, role in PRODUCT_ROLES.items() if b in self._matmul.operands}

    def _scalars(self, *names: str) -> tuple[str, ...]:
        return names if self._problem.has_scalars else ()

    def _read(self, matrices: Matrices, kernel: Requirements | None) -> Matrices:
        """Each matrix, or a copy of it that the kernel, or else a finish, can read."""
        readable = dict(matrices)
        for role, matrix in matrices.items():
            need = kernel.need(role) if kernel else ANY_STRIDES
            source = matrix
            if role == "a" and kernel and kernel.takes_packed_order:
                source = in_packed_order(matrix, self._problem.b_dtype)
            elif role == "b" and self._expands:
                need = replace(need, alignment_bytes=TMA_ALIGNMENT_BYTES)
            dtype = kernel.read_as(role, matrix.dtype) if kernel else matrix.dtype
            if role in ("a", "b", "b_up") and not self._matmul.scaling:
                dtype = self._matmul.dtype
            if dtype != matrix.dtype or not need.accepts(source):
                readable[role] = self.copied(f"{role}_copy", source, need, dtype)
        return readable

    def _write(self, kernel: Requirements | None) -> Matrices:
        """Each output, or a temporary that the kernel can write, which is then copied to it."""
        need = kernel.output_need if kernel else lambda name: ANY_STRIDES
        outputs = self._matmul.outputs.items()
        return {x: self.writable(f"{x}_staging", matrix, need(x)) for x, matrix in outputs}
