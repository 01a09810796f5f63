"""What a comparison found, for programs and for people."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from rich.cells import cell_len, set_cell_size

from scarabs.core.console import printable
from scarabs.core.errors import counted

Verdict = Literal["better", "worse", "unclear"]
Bounds = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """One model's metric. The reference has no `difference`, and too few rows give no intervals and no verdict."""

    value: float | None
    interval: Bounds | None
    difference: float | None = None  # this model's value less the reference's
    difference_interval: Bounds | None = None
    verdict: Verdict | None = None


@dataclass(frozen=True)
class Subset:
    rows: int
    units: int  # what was resampled: the rows, or the values of the column `unit`
    resamples: int
    metrics: dict[str, dict[str, Estimate]]  # by metric, and then by model


@dataclass(frozen=True)
class Comparison:
    models: list[str]  # the first is the reference
    metric: str  # the one that the gate judges
    confidence: float
    seed: int
    overall: Subset
    by: str | None
    slices: dict[str, Subset]
    unit: str | None
    gate: str | None
    tolerance: float
    passed: bool | None  # `None` without a gate
    failures: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it."""
        return asdict(self)

    def __str__(self) -> str:
        rows = counted(self.overall.rows, "row")
        units = f", resampled as {self.overall.units:,} values of {self.unit}" if self.unit else ""
        parts = [
            f"{rows}{units}. Each model against {self.models[0]}, with {100 * self.confidence:g}% intervals.",
            _table("metric", self.overall.metrics),
        ]
        if self.slices:
            by_slice = {f"{name} ({own.rows:,})": own.metrics[self.metric] for name, own in self.slices.items()}
            title = f"{self.metric} by {self.by}. The verdicts allow for there being {len(self.slices)} slices."
            parts += [title, _table(f"{self.by} (rows)", by_slice)]
        if self.notes:
            parts.append("\n".join(self.notes))
        if self.gate:
            outcome = f"The gate {self.gate} on {self.metric} {'passed.' if self.passed else 'failed:'}"
            parts.append("\n  ".join([outcome, *self.failures]))
        return printable("\n\n".join(parts))


def shown_interval(bounds: Bounds) -> str:
    return f"{bounds[0]:+.3g} to {bounds[1]:+.3g}"


def _shown_value(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:#.5g}"


def _table(title: str, groups: dict[str, dict[str, Estimate]]) -> str:
    lines = [[title, "model", "value", "difference", "interval", "verdict"]]
    for group, by_model in groups.items():
        for place, (model, own) in enumerate(by_model.items()):
            difference = "" if own.difference is None else f"{own.difference:+.3g}"
            bounds = shown_interval(own.difference_interval) if own.difference_interval else ""
            verdict = own.verdict or ("too few rows" if difference else "")
            lines.append(["" if place else group, model, _shown_value(own.value), difference, bounds, verdict])
    return _aligned([[printable(cell).replace("\n", r"\n") for cell in line] for line in lines])


def _aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)
