"""Results, as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from torch_cutlass.runtime.json_files import read_json

ROW = "{:<36}{:>11}{:>11}{:>10}{:>9}  {}"
# A case loses if its speed-up is under this, which allows for the spread between runs.
LOSING = 0.97


@dataclass(frozen=True)
class Result:
    suite: str
    case: str
    seconds: float | None = None
    torch_seconds: float | None = None
    flops: int | None = None
    kernels: Sequence[str] = ()
    # Why the case was not timed.
    fault: str | None = None
    # Of whole models and layers.
    peak_bytes: int | None = None
    torch_peak_bytes: int | None = None
    compile_seconds: float | None = None
    torch_compile_seconds: float | None = None
    # Why the other side cannot run the case, which is then left out.
    refusal: str | None = None
    # What a model's forward pass leaves allocated until its backward pass.
    saved_bytes: int | None = None
    torch_saved_bytes: int | None = None
    # Of one FP8 copy of the weights that we quantize.
    fp8_weight_bytes: int | None = None

    @property
    def speedup(self) -> float | None:
        return self.torch_seconds / self.seconds if self.seconds and self.torch_seconds else None


@dataclass(frozen=True)
class Report:
    gpu: str
    versions: dict[str, str]
    settings: dict[str, Any]
    results: list[Result]

    def suites(self) -> dict[str, list[Result]]:
        names = dict.fromkeys(result.suite for result in self.results)
        return {name: [r for r in self.results if r.suite == name] for name in names}

    def title(self) -> str:
        facts = [f"{name} {version}" for name, version in self.versions.items()]
        facts += [
            f"{name}={value}"
            for name, value in self.settings.items()
            if value is not None and value is not False
        ]
        return f"{self.gpu}: {', '.join(facts)}"

    def table(self) -> str:
        lines = [self.title()]
        for name, results in self.suites().items():
            lines += [heading(name), *map(format_row, results), format_summary(results)]
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        summaries = {name: summarize(results) for name, results in self.suites().items()}
        return {**asdict(self), "summaries": summaries}

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            saved = read_json(path).value
            results = [Result(**record) for record in saved["results"]]
            return cls(saved["gpu"], dict(saved["versions"]), dict(saved["settings"]), results)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not what --json writes: {error!r}") from None


def summarize(results: Sequence[Result]) -> dict[str, Any]:
    timed = [(result.speedup, result.case) for result in results if result.speedup]
    speedups = [speedup for speedup, _ in timed]
    worst, worst_case = min(timed, default=(None, None))
    return {
        "geometric_mean": geometric_mean(speedups) if speedups else None,
        "worst": worst,
        "worst_case": worst_case,
        "losing_share": fmean(speedup < LOSING for speedup in speedups) if speedups else None,
        "failed": sum(result.fault is not None for result in results),
    }


def heading(suite: str) -> str:
    return "\n" + ROW.format(suite, "ours us", "PyTorch us", "speed-up", "TFLOP/s", "kernels")


def format_row(result: Result) -> str:
    kernels = _costs(result) or " ".join(result.kernels)
    if result.refusal:
        return f"{result.case:<35} left out: {result.refusal}"
    if result.seconds is None:
        return f"{result.case:<35} FAILED: {result.fault}  {kernels}".rstrip()
    return ROW.format(
        result.case,
        f"{result.seconds * 1e6:.1f}",
        f"{result.torch_seconds * 1e6:.1f}" if result.torch_seconds else "",
        f"{result.speedup:.3f}" if result.speedup else "",
        f"{result.flops / result.seconds / 1e12:.1f}" if result.flops else "",
        kernels,
    ).rstrip()


def _costs(result: Result) -> str:
    """For a whole model, whose kernels are too many to name: ours, then PyTorch's."""
    costs = [
        f"{label} {ours / scale:.2f} / {theirs / scale:.2f} {unit} ({ours / theirs:.3f}x)"
        for label, ours, theirs, scale, unit in (
            ("memory", result.peak_bytes, result.torch_peak_bytes, 1e9, "GB"),
            ("saved", result.saved_bytes, result.torch_saved_bytes, 1e9, "GB"),
            ("compile", result.compile_seconds, result.torch_compile_seconds, 1, "s"),
        )
        if ours and theirs
    ]
    if result.fp8_weight_bytes:
        costs.append(f"FP8 weights {result.fp8_weight_bytes / 1e9:.2f} GB")
    return ", ".join([f"{len(result.kernels)} of ours", *costs]) if costs else ""


def format_summary(results: Sequence[Result]) -> str:
    summary = summarize(results)
    parts = [f"{summary['failed']} FAILED"] if summary["failed"] else []
    if refused := sum(result.refusal is not None for result in results):
        parts.append(f"{refused} left out")
    if summary["worst"]:
        parts.append(f"geometric mean {summary['geometric_mean']:.3f}")
        parts.append(f"worst {summary['worst']:.3f} ({summary['worst_case']})")
        parts.append(f"{summary['losing_share']:.1%} under {LOSING}")
    return ", ".join(parts)
