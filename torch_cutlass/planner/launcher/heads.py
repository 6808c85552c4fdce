"""Plans the heads' norms and RoPE, and their gradient. TcHeadsArgs has the formulas."""

from collections.abc import Mapping
from ctypes import Structure
from dataclasses import dataclass, replace
from typing import Any

from ...catalog import abi
from ...catalog.dtypes import DType
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..plan import HEADS, Buffer, Plan
from ..tracing import least, most
from ..views import View
from .norms import RowWise, place_all, power_of_two, result, write_norm, write_sums

# A thread holds two strips of eight columns.
THREAD_COLUMNS = 16
# A team loads its token's tables once for up to so many heads, if the threads still fill the GPU.
MOST_HEADS, THREADS_PER_SM = 16, 512
PREFETCHES = True


@dataclass(frozen=True)
class Preparing(RowWise):
    # The op's, by name.
    arguments: Mapping[str, Any]

    def plan(self, gpu: Gpu) -> Plan:
        given, results = self.arguments, []
        writer = _writer(given, "", gpu)
        for name, part in zip("qkv", writer.arguments.parts, strict=True):
            if (source := given[name]) is None:
                results.append(result(name, None, ()))
                continue
            out = heads_result(name, given[f"{name}_dtype"], source.shape, given["heads_first"])
            _place(writer, part.out, out.view)
            results.append(out)
        return Plan(tuple(results), (), (writer.step(HEADS),))


@dataclass(frozen=True)
class PreparingGrad(RowWise):
    arguments: Mapping[str, Any]

    def plan(self, gpu: Gpu) -> Plan:
        given = self.arguments
        writer = _writer(given, "grad_", gpu)
        blocks = _teams_and_blocks(given, "grad_", gpu)
        batch, _, tokens, width = given["grad_q"].shape
        heads = sum(given[f"grad_{name}"].shape[1] for name in blocks)
        packed = result("packed", given["dtype"], (batch, tokens, heads * width))
        results, offset = [packed], 0
        workspace: tuple[Buffer, ...] = ()
        for name, part in zip("qkv", writer.arguments.parts, strict=True):
            if grad := given[f"grad_{name}"]:
                strides = _tokens_first(grad.shape, heads)
                out = replace(packed.view, shape=grad.shape, strides=strides, offset=offset)
                _place(writer, part.out, out)
                offset += grad.shape[1] * width
            if part.norm.is_present:
                _place(writer, part.saved, given[name])
            if name != "v":
                dtypes = given[f"{name}_weight_dtype"], given[f"{name}_bias_dtype"]
                _, count = blocks.get(name, (0, 0))
                vectors, partials = write_sums(writer, part.norm, f"{name}_", dtypes, count, width)
                results += vectors
                workspace += partials
        return Plan(tuple(results), workspace, (writer.step(HEADS),))


def _writer(given: Mapping[str, Any], prefix: str, gpu: Gpu) -> Writer:
    """With all but the results and the saved tensors. The sources' names start with `prefix`."""
    batch, _, tokens, width = given[f"{prefix}q"].shape
    writer = Writer(abi.HeadsArgs, batch=batch, m=tokens, n=width, turned=_turned(given))
    arguments = writer.arguments
    writer.set(arguments, threads=_threads(given, width), is_backward=bool(prefix))
    writer.set(arguments, interleaved=given["interleaved"], half_tables=given["half_tables"])
    writer.set(arguments, prefetches=PREFETCHES)
    if given["cos"]:
        place_all(writer, arguments, **{x: without_heads(given[x]) for x in ("cos", "sin")})
    for name, (teams, blocks) in _teams_and_blocks(given, prefix, gpu).items():
        part, source = arguments.parts["qkv".index(name)], given[prefix + name]
        writer.set(part, heads=source.shape[1], teams=teams, blocks=blocks)
        writer.set(part, turns=name != "v" and given["cos"] is not None)
        _place(writer, part.source, source)
        if given.get(f"{name}_eps") is not None:
            fields: list[Any] = [given.get(f"{name}_{x}") for x in ("centers", "weight", "bias")]
            write_norm(writer, part.norm, f"{name}_", *fields)
    return writer


def _turned(given: Mapping[str, Any]) -> int:
    return int(given["cos"].shape[-1]) * (1 + given["half_tables"]) if given["cos"] else 0


def _threads(given: Mapping[str, Any], width: int) -> int:
    """Of a team. No thread has both columns that turn and columns that pass."""
    turned = _turned(given)
    return power_of_two(sum(-(-x // THREAD_COLUMNS) for x in (turned, int(width) - turned)))


def _teams_and_blocks(
    given: Mapping[str, Any], prefix: str, gpu: Gpu
) -> dict[str, tuple[int, int]]:
    """For each part that is present, its teams for a token, and its blocks."""
    batch, q_heads, tokens, width = given[f"{prefix}q"].shape
    threads, counts = _threads(given, width), {}
    each = most(
        1, least(MOST_HEADS, batch * tokens * q_heads * threads // (gpu.sms * THREADS_PER_SM))
    )
    for name in "qkv":
        if source := given[prefix + name]:
            teams = -(-source.shape[1] // each)
            counts[name] = teams, -(-batch * tokens * teams * threads // abi.HEADS_THREADS)
    return counts


def heads_result(name: str, dtype: DType, shape: tuple[int, ...], heads_first: bool) -> Buffer:
    out = result(name, dtype, shape)
    return out if heads_first else replace(out, strides=_tokens_first(shape, shape[1]))


def _tokens_first(shape: tuple[int, ...], heads_in_row: int) -> tuple[int, ...]:
    _, _, tokens, width = shape
    return tokens * heads_in_row * width, width, heads_in_row * width, 1


def without_heads(view: View) -> View:
    shape, strides = ((*axes[:-3], *axes[-2:]) for axes in (view.shape, view.strides))
    return replace(view, shape=shape, strides=strides)


def _place(writer: Writer, matrices: Structure, view: View) -> None:
    place_all(writer, matrices, first=without_heads(view))
    writer.set(matrices, head_stride=view.strides[1] * least(view.shape[1] - 1, 1))
