"""Fits the cost model's coefficients to measured samples."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from itertools import islice
from typing import Any

import numpy as np

from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.cli.parsing.console import CommandError
from torch_cutlass.planner.cost import coefficients
from torch_cutlass.planner.cost.counts import Counts, count_work

from .samples import Sample

PLAIN = ("PERSISTENT", "DECODE", "SWAPPED")
QUANTIZED = ("QUANTIZED", "QUANTIZED_DECODE", "PACKED_DECODE", "QUANTIZED_SWAPPED")
# How quickly a candidate stops mattering to the fit as it falls behind the best.
FOCUS = 4
# Only differences within a shape decide a choice, so most of a shape's common error is forgiven.
FORGIVEN = 0.8
# Pulls the coefficients that the samples say little about towards their present values.
INERTIA = 0.1


class Table:
    """A row for each timing of a dsl kernel."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        specs = {spec.name: spec for spec in Manifest(include=["dsl*"])}
        rows = [
            (index, specs[timing.kernel], timing, sample.gpu)
            for index, sample in enumerate(samples)
            for timing in sample.timings
            if timing.kernel in specs
        ]
        if not rows:
            raise CommandError(
                "only Hopper's dsl kernels have fitted costs, and no sample times one"
            )
        self.timings = [timing for _, _, timing, _ in rows]
        self.owners = np.unique([row[0] for row in rows], return_inverse=True)[1]
        self.measured = np.array([timing.seconds for timing in self.timings])
        self._others = np.array([timing.other_seconds for timing in self.timings], dtype=float)
        kinds = np.array([coefficients.name_for(spec) for _, spec, _, _ in rows])
        counts = np.array([count_work(spec, x.work, x.schedule, gpu) for _, spec, x, gpu in rows]).T
        self._kinds = {str(x): (kinds == x, Counts(*counts[:, kinds == x])) for x in set(kinds)}

    def estimates(self, tried: dict[str, Any]) -> np.ndarray:
        costs, seconds = vars(coefficients) | tried, self._others.copy()
        for name, (rows, counts) in self._kinds.items():
            seconds[rows] += costs[name].seconds(counts, costs["QUANTIZED"])
        return seconds


def fitted(samples: Sequence[Sample], quantized: bool = False) -> dict[str, Any]:
    """All kernels' coefficients at once, since they compete for the same shapes."""
    from scipy.optimize import least_squares

    table = Table(samples)
    owners, measured = table.owners, table.measured
    best = np.full(owners.max() + 1, np.inf)
    np.minimum.at(best, owners, measured)
    weights = (best[owners] / measured) ** FOCUS
    weights /= np.bincount(owners, weights)[owners]
    free = {name: getattr(coefficients, name) for name in (QUANTIZED if quantized else PLAIN)}
    start = np.log([value for costs in free.values() for value in astuple(costs)])

    def costs_of(values: Iterable[float]) -> dict[str, Any]:
        left = iter(values)
        return {name: type(x)(*islice(left, len(astuple(x)))) for name, x in free.items()}

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = np.log(table.estimates(costs_of(np.exp(logs))) / measured)
        errors -= FORGIVEN * np.bincount(owners, errors * weights)[owners]
        return np.concatenate([errors * np.sqrt(10 * weights), INERTIA * (logs - start)])

    solution = least_squares(residuals, start, loss="soft_l1", f_scale=0.03, max_nfev=40)
    return costs_of(float(f"{value:.3g}") for value in np.exp(solution.x))
