"""Tests of the quantize entry on MX and NVFP4, for a subclass to run on a device."""

from itertools import product

import pytest
import torch

from tests.support.microscaled_cases import FORMATS, FP4, MXFP4, NVFP4, RECIPES
from tests.support.quantized_kernels import SOURCES, catalogued, special, strided_views, uneven
from tests.support.support_kernels import REFUSED
from torch_cutlass.planner.launcher.quantizing import Quantization, plan_quantization
from torch_cutlass.planner.views import View


class MicroscaledKernels:
    """Goes with NarrowKernels."""

    def check_recipe(self, x, recipe, transposed, global_scale=None):
        self.check_quantize(x, recipe.dtype, (1, recipe.block), transposed, None, global_scale)

    @pytest.mark.parametrize("recipe", FORMATS, ids=str)
    def test_microscales_any_shape(self, recipe):
        shapes = [(256, 384), (1, 1), (1, 520), (137, 1), (131, 263), (1160, 66), (0, 200), (9, 0)]
        for (m, n), transposed in product(shapes, (False, True)):
            self.check_recipe(uneven(m, n, torch.bfloat16), recipe, transposed)

    @pytest.mark.parametrize("recipe", FORMATS, ids=str)
    def test_microscales_any_strides(self, recipe):
        for x, transposed in product(strided_views(), (False, True)):
            self.check_recipe(x, recipe, transposed)

    @pytest.mark.parametrize("source", SOURCES, ids=str)
    @pytest.mark.parametrize("recipe", RECIPES, ids=str)
    def test_microscales_special_values(self, source, recipe):
        self.check_recipe(special(source), recipe, True)

    @pytest.mark.parametrize("source", SOURCES[:2], ids=str)
    @pytest.mark.parametrize("recipe", RECIPES, ids=str)
    def test_every_half_value_sets_a_scale(self, source, recipe):
        x = torch.zeros(2**15, recipe.block, dtype=source)
        x[:, 3] = -torch.arange(2**15).short().view(source)
        self.check_recipe(x.view(-1, 1024), recipe, False)

    @pytest.mark.parametrize("recipe", [MXFP4, NVFP4], ids=str)
    def test_rounds_to_fp4_on_both_sides_of_each_tie(self, recipe):
        ties = torch.arange(-24, 25) / 4
        x = torch.zeros(3 * len(ties), 16)
        x[:, 0], x[:, 1] = 6, torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
        self.check_recipe(x, recipe, False)

    @pytest.mark.parametrize("factor", [0.0137, 3e-6, 900, 0, 1e-42, 3e38, -1, "inf", "nan"])
    def test_divides_by_the_global_scale(self, factor):
        x = special(torch.float32)[100:170, 100:420]
        self.check_recipe(x, NVFP4, True, torch.tensor([7, float(factor)])[1])

    def test_the_largest_nvfp4_scale_is_followed_by_nan(self):
        edge = torch.tensor(6 * 464.0)
        maxima = torch.stack([edge * 0.96, edge, edge.nextafter(edge * 2), edge * 1.01, edge * 99])
        self.check_recipe(maxima[:, None].repeat(1, 16), NVFP4, True)

    def test_refuses_scales_that_do_not_go_with_the_values(self):
        source = View("x", catalogued(torch.float32), (8, 32), (32, 1))
        plan = plan_quantization(Quantization(source, catalogued(FP4), (1, 16)))
        arguments = plan.steps[0].arguments
        result = arguments.straight
        result.scales.data = 16
        for values, scales in ((FP4, torch.float32), (torch.int8, MXFP4.scale_dtype)):
            result.values.dtype, result.scales.dtype = (
                catalogued(x).code for x in (values, scales)
            )
            assert self.status("quantize", arguments) == REFUSED
