"""Draws shapes as programs make them, so that no kernel can have been fitted to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import exp, log
from random import Random

Sizes = tuple[int, ...]

MOST_MULTIPLIES = 3e11
MOST_BATCH_ELEMENTS = 1 << 28
WIDTH_UNIT = 64
MODEL_COLUMNS = "hidden intermediate heads kv_heads head_size"


@dataclass(frozen=True)
class Draw:
    # Takes the generator, and then the rows of the entry "models" if `on_models`.
    shape: Callable[..., Sizes]
    count: int
    on_models: bool = False


def _log_uniform(rng: Random, least: int, most: int) -> int:
    return round(exp(rng.uniform(log(least), log(most))))


def _width(rng: Random, least: int, most: int) -> int:
    return WIDTH_UNIT * _log_uniform(rng, least // WIDTH_UNIT, most // WIDTH_UNIT)


def any_layer(rng: Random) -> Sizes:
    while True:
        m, n, k = _log_uniform(rng, 16, 32768), _width(rng, 128, 16384), _width(rng, 128, 16384)
        if m * n * k <= MOST_MULTIPLIES:
            return m, n, k


def weights(hidden: int, intermediate: int, heads: int, kv_heads: int, size: int) -> list[Sizes]:
    """N and K of a block's layers, apart as in transformers and merged as in servers."""
    q, kv = heads * size, kv_heads * size
    widening = [(n, hidden) for n in (q, kv, q + 2 * kv, intermediate, 2 * intermediate)]
    return list(dict.fromkeys([*widening, (hidden, q), (hidden, intermediate)]))


def model_layer(least: int, most: int, rng: Random, models: Sequence[Sizes]) -> Sizes:
    return _log_uniform(rng, least, most), *rng.choice(weights(*rng.choice(models)))


def thin_layer(rng: Random) -> Sizes:
    tokens, width = _log_uniform(rng, 4096, 65536), _width(rng, 512, 4096)
    rank = rng.choice((8, 16, 32, 64))
    kinds = {
        "LoRA down": (tokens, rank, width),
        "LoRA up": (tokens, width, rank),
        "router": (tokens, rng.choice((8, 16, 32, 60, 64, 128)), width),
        "classifier": (tokens, _log_uniform(rng, 1, 20), width),
        "point cloud": (_log_uniform(rng, 1 << 17, 1 << 20), rank, rng.choice((3, 8, 16, 32, 64))),
    }
    return rng.choice(list(kinds.values()))


def tiny_batch(rng: Random) -> Sizes:
    while True:
        batch = _log_uniform(rng, 4096, 262144)
        m, n, k = (_log_uniform(rng, 1, most) for most in (64, 64, 128))
        if batch * (m * k + k * n + m * n) <= MOST_BATCH_ELEMENTS:
            return batch, m, n, k
