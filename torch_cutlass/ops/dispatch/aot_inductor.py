"""Has AOTInductor's packages pass dtypes by name, on a torch that garbles their numbers.

A package lists its calls of custom ops in JSON. torch 2.11 writes a dtype there as the export
format numbers it, and reads it as C++ does, so that float16 arrives as float32. Each op that takes
a dtype has a twin that takes its name, which every torch reads rightly, and the list calls that.
"""

import json
from typing import Any

import torch

from ...compat import AOT_SERIALIZER, OpOverload, aot_inductor, edit_aot_calls, schema_of
from .imports import after_import
from .library import DECLARED

_NAMESPACE = "cutlass_aot"
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")


def pass_dtypes_by_name() -> None:
    """Call it once all ops are declared. Every torch gets the twins, to load an older package."""
    for op, schema in DECLARED.items():
        if "ScalarType" in schema:
            _declare_twin(op, schema)
    if torch.__version__ < "2.13":
        after_import(AOT_SERIALIZER, lambda: edit_aot_calls(call_twins))


def _declare_twin(op: OpOverload, schema: str) -> None:
    arguments = schema_of(op).arguments
    names = [x.name for x in arguments]
    dtypes = [x.name for x in arguments if "ScalarType" in str(x.real_type)]

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        return op(**given | {x: getattr(torch, given[x]) for x in dtypes if given.get(x)})

    name = _LIBRARY.define(schema.replace("ScalarType", "str"))
    _LIBRARY.impl(name, call, "CompositeImplicitAutograd")


def call_twins(listed: str) -> str:
    calls = json.loads(listed)
    for call in (entry["node"] for entry in calls["nodes"]):
        namespace, _, name = call["target"].partition("::")
        for argument in call["inputs"] if namespace == "cutlass" else ():
            if (number := argument["arg"].get("as_scalar_type")) is not None:
                dtype = aot_inductor.dtypes[number]
                argument["arg"] = {"as_string": str(dtype).removeprefix("torch.")}
                call["target"] = f"{_NAMESPACE}::{name}"
    return json.dumps(calls)
