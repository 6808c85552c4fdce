"""Wraps the methods of other libraries that would mishandle a quantized layer, or bypass a head.

A method is wrapped once its library is imported. Our function for it is imported at its first
call, and gets the library's own method as its first argument.
"""

import sys
from functools import partial, wraps
from pkgutil import resolve_name
from typing import Any

from ..ops.dispatch.imports import after_import

_WRAPPED = {
    "transformers.modeling_utils:PreTrainedModel.save_pretrained": "transformers:save_transformer",
    "diffusers.models.modeling_utils:ModelMixin.save_pretrained": "transformers:save_converted",
    "huggingface_hub.hub_mixin:ModelHubMixin.save_pretrained": "transformers:save_converted",
    "peft.utils.other:ModulesToSaveWrapper.update": "peft:update_modules_to_save",
    "peft.tuners.ln_tuning.layer:LNTuningLayer.update_layer": "peft:update_ln_tuning",
    "trl.kernels.chunked_logprob:ChunkedLogProbFunction.apply": "trl:chunked_log_probs",
}


def _wrap(module: str, method: str, ours: str) -> None:
    class_name, name = method.split(".")
    owner = getattr(sys.modules[module], class_name)
    theirs = getattr(owner, name)

    @wraps(theirs)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return resolve_name(f"{__name__}.{ours}")(theirs, *args, **kwargs)

    setattr(owner, name, wrapper)


for _theirs, _ours in _WRAPPED.items():
    _module, _method = _theirs.split(":")
    after_import(_module, partial(_wrap, _module, _method, _ours))
