"""Marks the output heads whose logits may be lazy."""

from torch import nn

from ..nn.converted.layers import ConvertedLinear
from .sensitive import declared_heads, last_layer


def mark_heads(model: nn.Module, is_wanted: bool) -> None:
    """A head that an adapter has wrapped is left alone: the adapter adds to its logits at once."""
    words = max(
        (x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)), default=0
    )
    # A table of positions may be as long as the last layer of a block is wide.
    heads = [x for x in last_layer(model) if x.in_features < x.out_features == words]
    found = {*heads, *declared_heads(model)} if is_wanted else set()
    wrapped = {x._modules.get("base_layer") for x in model.modules()}
    for layer in model.modules():
        if isinstance(layer, ConvertedLinear):
            layer.mark_as_head(layer in found and layer not in wrapped)
