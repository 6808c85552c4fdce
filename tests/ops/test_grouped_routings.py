"""`grouped_gemm` and its gradients are exact under drawn routings."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.cases import HALF_DTYPES
from tests.support.grouped_op_cases import EXTRAS, exact_case


@st.composite
def routed(draw):
    form = draw(st.sampled_from("mmmnkkg"))
    size = st.sampled_from([0, 0, 1, 7, 8, 63, 64, 65, 127, 128, 129, 257]) | st.integers(0, 300)
    extent = st.sampled_from([8, 72, 136, 1, 67])
    return exact_case(
        form,
        draw(st.sampled_from(EXTRAS[form])),
        sizes=tuple(draw(st.lists(size, min_size=1, max_size=6))),
        spare=draw(st.sampled_from([0, 0, 1, 130])),
        **{axis: draw(extent) for axis in "mnk"},
        layouts=tuple(draw(st.sampled_from(["rows", "columns"])) for _ in "ab"),
        dtype=draw(st.sampled_from(HALF_DTYPES)),
    )


@settings(
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(case=routed())
def test_any_routing_is_exact(case, device):
    torch.manual_seed(0)
    case.assert_right(case.tensors(device))
