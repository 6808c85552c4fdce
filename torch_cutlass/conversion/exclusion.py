"""`convert`'s `exclude`, which later calls obey too."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from torch import nn

from ..nn.converted.classes import LEFT_OUT, is_left_out, original_class
from ..nn.converted.layers import WHY_HIGH_PRECISION, ConvertedLayer
from ..nn.converted.wrappers import set_class
from ..nn.experts import RECIPE
from ..nn.float8_linear import Float8Layer
from ..nn.quantized_layer import QuantizedLayer
from .declared_experts import ConvertedExperts

EXCLUDED = "it is excluded"
# On a converted model: each glob, and whether it leaves modules to PyTorch. They also cover
# modules that are added or replaced later.
_GLOBS = "cutlass_exclusions"


def keeps_precision(module: nn.Module) -> bool:
    return is_left_out(module) or vars(module).get(WHY_HIGH_PRECISION) == EXCLUDED


def excluded_modules(
    model: nn.Module, globs: Collection[str], entirely: bool
) -> dict[nn.Module, bool]:
    """What these globs and earlier ones cover, each with whether it is left to PyTorch."""
    if idle := [glob for glob in globs if not any(True for _ in _covered(model, glob))]:
        raise ValueError(
            f"convert: nothing in the model matches {', '.join(map(repr, idle))} in exclude; "
            "a glob must match a whole name from model.named_modules(), as '*.router' does"
        )
    for name, module in (pair for glob in globs for pair in _covered(model, glob)):
        if obstacle := _why_too_late(module, entirely):
            raise ValueError(
                f"convert: exclude covers {name}, but {obstacle}; load the model again"
            )
    rules = [
        (x, glob, is_left) for x in model.modules() for glob, is_left in vars(x).get(_GLOBS, ())
    ]
    rules += [(model, glob, entirely) for glob in globs]
    excluded: dict[nn.Module, bool] = {}
    for owner, glob, is_left in rules:
        for _, module in _covered(owner, glob):
            excluded[module] = is_left or excluded.get(module, False)
    return excluded


def apply_exclusions(
    model: nn.Module, globs: Collection[str], entirely: bool, excluded: dict[nn.Module, bool]
) -> None:
    """Marks the modules, and undoes what an earlier call did to them."""
    if globs:
        rules = (*vars(model).get(_GLOBS, ()), *((glob, entirely) for glob in globs))
        vars(model)[_GLOBS] = tuple(dict.fromkeys(rules))
    for module, is_left in excluded.items():
        vars(module).pop(RECIPE, None)
        if is_left:
            vars(module)[LEFT_OUT] = True
        if _must_be_undone(module, is_left):
            set_class(module, original_class(module))


def _must_be_undone(module: nn.Module, is_left: bool) -> bool:
    is_plain = isinstance(module, ConvertedLayer | ConvertedExperts)
    is_converted = getattr(module, "cutlass_replaces", None) is not None
    return is_converted and (isinstance(module, Float8Layer) or (is_left and is_plain))


def _why_too_late(module: nn.Module, is_left: bool) -> str | None:
    if isinstance(module, QuantizedLayer) and module.cutlass_replaces:
        return "it is quantized already, and its high-precision weight is gone"
    if _must_be_undone(module, is_left) and original_class(module) is type(module):
        return "it was converted before another library changed its class"
    return None


def _covered(model: nn.Module, glob: str) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules(remove_duplicate=False):
        if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*"):
            yield name, module
