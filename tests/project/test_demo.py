import math

import demo
import pytest

from torch_cutlass.catalog.manifest import Manifest

TINY = demo.Settings(width=64, layers=1, context=16, batch=8, steps=20, learning_rate=1e-2)


@pytest.mark.parametrize(
    ("device", "tolerance"), [("cpu", 1e-4), pytest.param("cuda", 2e-2, marks=pytest.mark.gpu)]
)
def test_both_models_learn_alike(device, tolerance):
    ours, theirs = demo.train(TINY, device)
    assert ours.losses == pytest.approx(theirs.losses, rel=tolerance)
    assert ours.losses[-1] < 0.75 * math.log(demo.VOCABULARY)


def test_the_kernels_of_an_h100_cover_the_forward_and_the_backward_pass():
    specs = {spec.name: spec for spec in Manifest()}
    kernels = demo.show_kernels(demo.GPU_SETTINGS, "meta", gpu="H100")
    assert {specs[name].layout for name in kernels} >= {"rc", "rr", "cr"}
