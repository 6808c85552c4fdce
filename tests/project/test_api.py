"""The API reference against the docstrings that it is made from."""

import runpy

import pytest

import torch_cutlass
from tests.support import ROOT
from torch_cutlass import custom, nn

SCRIPT = runpy.run_path(str(ROOT / "docs" / "make_api.py"))


@pytest.mark.parametrize("module", [torch_cutlass, nn, custom], ids=lambda x: x.__name__)
def test_every_public_name_has_a_docstring(module):
    named = dict(SCRIPT["public_names"](module))
    assert set(module.__all__) - named.keys() <= {"__version__", "nn"}
    assert [name for name, value in named.items() if not SCRIPT["docstring"](name, value)] == []


def test_the_page_is_current():
    assert SCRIPT["PAGE"].read_text("utf-8") == SCRIPT["page"](), "run `make docs`"
