"""The cases for FP8, int8 and int4."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cutlass
from torch_cutlass.catalog.architectures import ARCHITECTURES
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.quantized import SCALE_BLOCK
from torch_cutlass.ops.dispatch.activations import ACTIVATIONS
from torch_cutlass.ops.dispatch.halves import gradient_of_pre, hidden_of
from torch_cutlass.ops.float8 import operands as float8_operands
from torch_cutlass.ops.float8.operands import GROUPS, STRAIGHT, TRANSPOSED
from torch_cutlass.ops.quantized.quantize import reference as quantize_reference
from torch_cutlass.planner.matrices import ceil_div
from torch_cutlass.runtime.devices import identify
from torch_cutlass.runtime.options import current_options
from torch_cutlass.testing.operands import random_matrix, random_tensor

from .cases import BF16, Case, call_module, compiled, copy_moving, forward_and_backward, refusal_of

E4M3 = torch.float8_e4m3fn
INT4_GROUP = 128

# A block of `quantize`, and whether the transposed pair is made too.
Form = tuple[tuple[int, int], bool]
_TILED = ((1, SCALE_BLOCK), (SCALE_BLOCK, 1), (SCALE_BLOCK, SCALE_BLOCK))
ONE_PASS = [((1, -1), False), *((block, both) for both in (False, True) for block in _TILED)]
TWO_PASSES = [((1, -1), True), ((-1, 1), False), ((-1, -1), False), ((-1, -1), True)]


def scaled_operands(
    recipe: str, dtype: torch.dtype, m: int, n: int, k: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`a`, `b` and their scales, in the only layouts that `torch._scaled_mm` takes."""
    k_blocks = ceil_div(k, SCALE_BLOCK)
    shapes = {
        "tensor": ((), ()),
        "row": ((m, 1), (1, n)),
        "block": ((k_blocks, m), (ceil_div(n, SCALE_BLOCK), k_blocks)),
    }
    scales = [torch.rand(shape, device=device) + 0.5 for shape in shapes[recipe]]
    scale_a, scale_b = (scale.T if recipe == "block" else scale for scale in scales)
    a, b = random_matrix(m, k, "r", dtype, device), random_matrix(k, n, "c", dtype, device)
    return a, b, scale_a, scale_b


def _why_no_blocks(device: torch.device) -> str | None:
    """Where the family that is forced has no such kernel, built or not."""
    family = current_options().family
    if device.type != "cuda" or family is None:
        return None
    arch = identify(device.index).arch
    specs = Manifest([arch] if arch in ARCHITECTURES else [], ["scaled_gemm"])
    if any(x.family == family and x.scale_block and not x.scale_type for x in specs):
        return None
    return f"on sm_{arch} the {family} family has no kernel for FP32 block scales"


def fp8(
    recipe: str, fast_accum: bool, m: int, n: int, k: int, device: torch.device
) -> Iterator[Case]:
    operands = scaled_operands(recipe, E4M3, m, n, k, device)
    ours = partial(torch_cutlass.scaled_gemm, fast_accum=fast_accum)
    theirs = partial(torch._scaled_mm, out_dtype=BF16, use_fast_accum=fast_accum)
    agreement = "fast_accum" if fast_accum else "bf16"
    refusal = refusal_of("torch._scaled_mm", theirs, *operands)
    refusal = refusal or (_why_no_blocks(device) if recipe == "block" else None)
    yield Case(recipe, operands, ours, theirs, 2 * m * n * k, agreement, refusal=refusal)


def _scaled_int_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return (torch._int_mm(a, b) * scale_a * scale_b).to(BF16)


def int8(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    operands = scaled_operands("row", torch.int8, m, n, k, device)
    refusal = refusal_of("torch._int_mm", torch._int_mm, *operands[:2])
    theirs = compiled(_scaled_int_mm)
    yield Case("row", operands, torch_cutlass.scaled_gemm, theirs, 2 * m * n * k, refusal=refusal)


def int4_operands(m: int, n: int, k: int, device: torch.device) -> tuple[Sequence[Tensor], Tensor]:
    """With zero points, and the same weight in bf16."""
    groups = k // INT4_GROUP if k % INT4_GROUP == 0 else 1
    q = torch.randint(16, (n, groups, k // groups), dtype=torch.uint8, device=device)
    zeros = torch.randint(6, 10, (groups, n), device=device).to(BF16)
    scales = ((torch.rand(groups, n, device=device) + 0.5) / k**0.5).to(BF16)
    dense = q.to(BF16).sub_(zeros.T[..., None]).mul_(scales.T[..., None]).view(n, k)
    x = random_tensor((m, k), BF16, device)
    return (x, *torch_cutlass.pack_weight(q.view(n, k).T, scales, zeros)), dense


def int4(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    operands, dense = int4_operands(m, n, k, device)
    x, ours = operands[0], torch_cutlass.mixed_gemm
    yield Case("int4", operands, ours, F.linear, 2 * m * n * k, their_operands=(x, dense))


def float8_linear(recipe: str, m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    """Each step quantizes the input, the weight and the gradient."""
    layer = torch_cutlass.nn.Float8Linear(
        k, n, bias=False, recipe=recipe, device=device, dtype=BF16
    )
    grad, x = (random_tensor((m, width), BF16, device) for width in (n, k))
    yield Case(
        recipe,
        (grad, x, layer.weight.detach()),
        partial(forward_and_backward, partial(call_module, layer)),
        partial(forward_and_backward, F.linear),
        6 * m * n * k,
        "rounded to fp8",
        refusal=_why_no_blocks(device) if recipe == "block" else None,
    )


def quantize(forms: Sequence[Form], m: int, n: int, device: torch.device) -> Iterator[Case]:
    """Beside a kernel that streams as many bytes as the input and the results hold together."""
    x = random_tensor((m, n), BF16, device)
    for block, transposed in forms:
        ours = partial(torch_cutlass.quantize, dtype=E4M3, block=block, transposed=transposed)
        moved = x.nbytes + sum(result.nbytes for result in ours(x.to("meta")))
        copied = copy_moving(moved, device)
        rows, columns = block
        reference = partial(
            quantize_reference,
            dtype=E4M3,
            block_rows=rows,
            block_columns=columns,
            transposed=transposed,
        )
        label = f"{block}{' and T' if transposed else ''}"
        yield Case(label, (x,), ours, torch.neg, None, "exact", (copied,), reference)


def _flat(*pairs: Sequence[Tensor] | None) -> list[Tensor]:
    return [part for pair in pairs if pair for part in pair]


def _quantized(x: Tensor, block: tuple[int, int], wanted: int) -> list[Tensor]:
    matrices = [each for form, each in ((STRAIGHT, x), (TRANSPOSED, x.T)) if wanted & form]
    return _flat(*(quantize_reference(y, E4M3, *block, transposed=False) for y in matrices))


def training_operands(recipe: str, m: int, n: int, device: torch.device) -> Iterator[Case]:
    """Each beside a copy that moves as many bytes as its inputs and its results hold together."""
    of_tokens, of_weight = GROUPS[recipe]
    both = STRAIGHT + TRANSPOSED

    def tokens(wanted: int, is_reference: bool, x: Tensor) -> list[Tensor]:
        if is_reference:
            return _quantized(x, of_tokens, wanted)
        return _flat(*float8_operands.of_tokens(x, recipe, wanted)[:2])

    def weights(is_reference: bool, x: Tensor) -> list[Tensor]:
        if is_reference:
            return _quantized(x, of_weight, both)
        return _flat(*float8_operands.of_weights(x.chunk(2), recipe, both)[:2])

    def hidden(name: str, wanted: int, is_reference: bool, pre: Tensor) -> list[Tensor]:
        if is_reference:
            values = hidden_of(pre.float(), ACTIVATIONS[name].forward, "gate_first")
            return _quantized(values.to(BF16), of_tokens, wanted)
        return _flat(*float8_operands.of_hidden(pre, name, "gate_first", recipe, wanted)[:2])

    def gradient(name: str, wanted: int, is_reference: bool, *inputs: Tensor) -> list[Tensor]:
        """Weights that train need the transposed form, and the hidden values too."""
        grad, pre = inputs
        gate, trains = (name, "gate_first"), bool(wanted & TRANSPOSED)
        if is_reference:
            values = gradient_of_pre(grad.float(), pre.float(), *gate).to(BF16)
            again = hidden(name, TRANSPOSED, True, pre) if trains else []
            return [*_quantized(values, of_tokens, wanted), *again]
        forms, hidden_t = float8_operands.of_pre_gradient(grad, pre, *gate, recipe, wanted, trains)
        return _flat(forms.straight, forms.transposed, hidden_t)

    x, pre = (random_tensor((m, width), BF16, device) for width in (n, 2 * n))
    calls: dict[str, tuple[Callable[..., list[Tensor]], tuple[Tensor, ...]]] = {
        "tokens": (partial(tokens, STRAIGHT), (x,)),
        "tokens and T": (partial(tokens, both), (x,)),
        "two weights and T": (weights, (x,)),
        "silu gate": (partial(hidden, "silu", STRAIGHT), (pre,)),
        "silu gate's gradient": (partial(gradient, "silu", STRAIGHT), (x, pre)),
        "silu gate's gradient and T": (partial(gradient, "silu", both), (x, pre)),
        "gelu_tanh gate": (partial(hidden, "gelu_tanh", STRAIGHT), (pre,)),
        "gelu_tanh gate's gradient and T": (partial(gradient, "gelu_tanh", both), (x, pre)),
    }
    for label, (call, inputs) in calls.items():
        ours, reference = partial(call, False), partial(call, True)
        results = ours(*(each.to("meta") for each in inputs))
        copied = copy_moving(sum(each.nbytes for each in (*inputs, *results)), device)
        # An activation may round the other way, and take its FP8 value with it.
        agreement = "rounded to fp8" if "gate" in label else "exact"
        yield Case(label, inputs, ours, torch.neg, None, agreement, (copied,), reference)
