"""Which consumer a kernel has."""

from ..arguments import Record
from ..control_flow import Value
from ..pipeline import Pipeline
from .mainloop import Consumer, Width
from .mixed import ExpandingConsumer
from .scaled import PromotingConsumer, ScaledConsumer

_KINDS = {"scaled_gemm": ScaledConsumer, "mixed_gemm": ExpandingConsumer}


def make_consumer(
    pipeline: Pipeline, args: Record, first_row: Value, width: Width | None = None
) -> Consumer:
    spec = pipeline.spec
    kind = PromotingConsumer if spec.promotes else _KINDS.get(spec.dense_op, Consumer)
    return kind(pipeline, args, first_row, width)
