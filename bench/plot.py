"""Draws the speed-up of each shape, and curves of losses."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator, PercentFormatter, StrMethodFormatter

from .overheads import OVERHEADS
from .results import Report, summarize

FASTER, SLOWER = "#2a7ab9", "#d1603d"
TICKS = (0.1, 0.25, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6, 8)
SMOOTHED_STEPS = 50


def draw(report: Report, path: Path) -> None:
    """A row for each suite, with a dot for each case and a bar at their geometric mean."""
    suites = {
        name: timed
        for name, results in report.suites().items()
        if name not in OVERHEADS and (timed := [result for result in results if result.speedup])
    }
    if not suites:
        raise ValueError("--plot found no suite of shapes with a timed case")
    figure = Figure(figsize=(8, 1.4 + 0.5 * len(suites)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="0.4", linewidth=1)
    labels = []
    for row, (name, results) in enumerate(suites.items()):
        speedups = [result.speedup for result in results]
        heights = [row + 0.6 * ((i + 0.5) / len(results) - 0.5) for i in range(len(results))]
        colors = [FASTER if speedup >= 1 else SLOWER for speedup in speedups]
        axes.scatter(speedups, heights, s=18, c=colors, alpha=0.8, linewidths=0, zorder=2)
        mean = summarize(results)["geometric_mean"]
        axes.vlines(mean, row - 0.4, row + 0.4, color="black", linewidth=2)
        labels.append(f"{name}  {mean:.2f}x")
    axes.set_xscale("log")
    axes.xaxis.set(
        major_locator=FixedLocator(TICKS),
        minor_locator=NullLocator(),
        major_formatter=StrMethodFormatter("{x:g}x"),
    )
    axes.set_yticks(range(len(suites)), labels)
    axes.invert_yaxis()
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed-up over PyTorch: a dot for each shape, a bar at the geometric mean")
    axes.set_title(report.title(), fontsize=9)
    figure.savefig(path, dpi=150)


def draw_curves(curves: Mapping[str, Sequence[float]], title: str, path: Path) -> None:
    """Each run's loss, and how far it lies from the first run's."""
    smoothed = {
        label: [fmean(losses[max(0, i - SMOOTHED_STEPS) : i]) for i in range(1, len(losses) + 1)]
        for label, losses in curves.items()
    }
    baseline, first = next(iter(smoothed.items()))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    colors, steps = iter((FASTER, SLOWER)), range(1, len(first) + 1)
    for label, losses in smoothed.items():
        style = {"color": "0.2" if label == baseline else next(colors)}
        left.plot(steps, losses, label=label, linewidth=1.2, **style)
        gaps = [loss / other - 1 for loss, other in zip(losses, first, strict=True)]
        right.plot(steps, gaps, linewidth=1.2, **style)
    left.set_ylabel(f"training loss, mean of {SMOOTHED_STEPS} steps")
    left.legend(frameon=False)
    right.axhspan(-0.01, 0.01, color="0.95", zorder=0)
    right.yaxis.set_major_formatter(PercentFormatter(1))
    right.set_ylabel(f"against {baseline}")
    for axes in (left, right):
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=150)
