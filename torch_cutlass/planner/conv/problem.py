"""What the convolution ops ask of the planner."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ...catalog.dtypes import DType
from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..plan import Buffer, Plan
from ..problem import Options
from ..standalone import Standalone
from ..support import fastest, sift
from ..views import View
from .cost import estimate
from .form import Form
from .implicit_gemm import ImplicitGemm
from .steps import steps_of
from .support import check_extents, what_is_missing, why_unsupported
from .tensors import six_axes, swapped


@dataclass(frozen=True)
class Convolution(Standalone):
    """On checked arguments, in PyTorch's order of axes."""

    form: Form
    x: View
    # The weight; or, if the form has a filter size, the gradient of the convolution's result.
    other: View
    out_dtype: DType
    bias: View | None = None
    scale: View | None = None

    @property
    def name(self) -> str:
        return self.form.op

    def plan(self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Plan:
        form = self.form
        shape_of = form.weight_shape if form.filter_size else form.result_shape
        shape = shape_of(self.x.shape, self.other.shape)
        result = Buffer("result_out", self.out_dtype, shape, form.result_strides(shape))
        if 0 in shape:
            return Plan((result,), (), ())
        conv = self._implicit_gemm(result.view)
        check_extents(conv)
        why_not = partial(why_unsupported, conv=conv, gpu=gpu, options=options)
        missing = partial(what_is_missing, conv, gpu, options)
        admitted, rejected = sift(form.op, specs, why_not, missing, options)
        seconds = {spec: estimate(conv, spec, gpu, options) for spec in admitted}
        best, losers = fastest(seconds)
        sequence = steps_of(conv, best, gpu, gpu.workers(1, options.sm_margin))
        return sequence.plan((result,), best, seconds=seconds[best], rejected=losers | rejected)

    def _implicit_gemm(self, result: View) -> ImplicitGemm:
        form, is_gradient = self.form, bool(self.form.filter_size)
        weight, y = (result, self.other) if is_gradient else (self.other, result)
        weight = six_axes(weight, form.groups, is_weight=True)
        weight = swapped(weight) if form.transposed else weight
        x, y = six_axes(self.x, form.groups), six_axes(y, form.groups)
        return ImplicitGemm(form, x, weight, y, is_gradient, self.scale, self.bias)
