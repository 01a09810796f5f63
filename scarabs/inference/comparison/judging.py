"""From paired scores to estimates, verdicts and the gate's decision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from scarabs.core.arrays import ranges, starts_of
from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count, Names, NonNegative, Settings, Whole
from scarabs.inference.comparison import bootstrap
from scarabs.inference.comparison.fairness import Contender
from scarabs.inference.comparison.result import Bounds, Estimate, Subset, Verdict, shown_interval

# Two copies of a model may differ by the rounding of single precision.
_ROUNDING = 1e-7


class Question(Settings):
    """The arguments of `compare`, which describes them."""

    by: str | None = None
    unit: str | None = None
    metric: str | None = None
    metrics: Names = Field(default_factory=list)
    gate: Literal["better", "as-good", "not-worse"] | None = None
    tolerance: NonNegative = 0.0
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] = 0.95
    resamples: Annotated[int, Field(ge=bootstrap.FEWEST_RESAMPLES, le=1_000_000)] | None = None
    max_slices: Count = 20
    seed: Whole = 0


class _Members:
    """A model's examples in some of the rows, by unit."""

    def __init__(self, example_rows: np.ndarray, rows: np.ndarray, unit_of_row: np.ndarray) -> None:
        examples = np.flatnonzero(np.isin(example_rows, rows))
        units = unit_of_row[np.searchsorted(rows, example_rows[examples])]
        self.examples, self.sizes = examples[np.argsort(units, kind="stable")], np.bincount(units)
        self.starts = starts_of(self.sizes)

    def of(self, units: np.ndarray) -> np.ndarray:
        if len(self.examples) == len(self.sizes):
            return self.examples[units]
        return self.examples[ranges(self.starts[units], self.sizes[units])]


@dataclass(frozen=True)
class Judge:
    contenders: Sequence[Contender]  # the reference first
    signs: Mapping[str, int]
    question: Question
    input_rows: int

    def subset(self, rows: np.ndarray, units: np.ndarray) -> Subset:
        """`rows` are rising ids, and `units` has a number for each."""
        distinct, unit_of_row = np.unique(units, return_inverse=True)
        members = [_Members(own.scores.rows, rows, unit_of_row) for own in self.contenders]

        def statistics(drawn: np.ndarray) -> np.ndarray:
            """(models, metrics). Every model gets the same units, which is what pairs them."""
            found = [own.metrics(its.of(drawn)) for own, its in zip(self.contenders, members, strict=True)]
            return np.array([[own.get(name) for name in self.signs] for own in found], float)

        count, plan = len(distinct), bootstrap.Plan.of(len(distinct), self.input_rows, self.question.resamples)
        values, replicates = statistics(np.arange(count)), None
        if count >= bootstrap.FEWEST_UNITS:
            replicates = plan.replicates(statistics, count, np.random.default_rng(self.question.seed))
        metrics = {
            name: self._estimates(values[:, at], None if replicates is None else replicates[:, :, at], count, sign)
            for at, (name, sign) in enumerate(self.signs.items())
        }
        return Subset(len(rows), count, 0 if replicates is None else plan.resamples, metrics)

    def _estimates(
        self, values: np.ndarray, replicates: np.ndarray | None, units: int, sign: int
    ) -> dict[str, Estimate]:
        """Of one metric. `replicates` is (resamples, models)."""
        confidence, estimates = self.question.confidence, {}
        for at, contender in enumerate(self.contenders):
            value, difference = float(values[at]), float(values[at]) - float(values[0])
            bounds = difference_bounds = None
            if replicates is not None:
                bounds = bootstrap.interval(value, replicates[:, at], units, confidence)
                difference_bounds = bootstrap.interval(
                    difference, replicates[:, at] - replicates[:, 0], units, confidence
                )
            estimate = Estimate(_finite(value), bounds)
            if at:
                verdict = _verdict(difference_bounds, sign, value) if difference_bounds else None
                estimate = Estimate(_finite(value), bounds, _finite(difference), difference_bounds, verdict)
            estimates[contender.scores.name] = estimate
        return estimates

    def together(self, slices: Mapping[str, Subset]) -> dict[str, Subset]:
        """With verdicts that allow for the number of slices, of which one in twenty would differ by chance alone."""

        def revised(estimate: Estimate, sign: int) -> Estimate:
            if not estimate.verdict:
                return estimate
            return replace(estimate, verdict=_verdict(self._widened(estimate, slices), sign, estimate.value or 0.0))

        def revised_metrics(subset: Subset) -> dict[str, dict[str, Estimate]]:
            return {
                metric: {model: revised(own, self.signs[metric]) for model, own in by_model.items()}
                for metric, by_model in subset.metrics.items()
            }

        return {name: replace(subset, metrics=revised_metrics(subset)) for name, subset in slices.items()}

    def _widened(self, estimate: Estimate, slices: Mapping[str, Subset]) -> Bounds:
        assert estimate.difference is not None and estimate.difference_interval
        tests = sum(bool(subset.resamples) for subset in slices.values())
        return bootstrap.widened(estimate.difference, estimate.difference_interval, self.question.confidence, tests)

    def failures(self, metric: str, overall: Subset, slices: Mapping[str, Subset]) -> list[str]:
        """Why the gate is shut. Every model after the reference must pass it."""
        gate, tolerance, sign, failures = self.question.gate, self.question.tolerance, self.signs[metric], []
        worse = f"worse by more than {tolerance:g}" if tolerance else "worse"
        for model, estimate in list(overall.metrics[metric].items())[1:]:
            if not (bounds := estimate.difference_interval):
                raise InputError(
                    f"The gate cannot judge {model}, since these rows give no interval for {metric}. That takes "
                    f"{bootstrap.FEWEST_UNITS} rows or units, and several of each class. Give more, or another metric."
                )
            rounding = _ROUNDING * abs(estimate.value or 0.0)
            least, most = sorted(sign * bound for bound in bounds)
            problem = None
            if most < -tolerance - rounding:
                problem = f"is {worse}"
            elif gate == "as-good" and least < -tolerance - rounding:
                problem = f"may be {worse}"
            elif gate == "better" and estimate.verdict != "better":
                problem = "is not shown to be better"
            if problem:
                failures.append(f"{model} {problem}: its difference is {shown_interval(bounds)}.")
            for name, subset in slices.items():
                own = subset.metrics[metric][model]
                if own.verdict == "worse" and max(sign * bound for bound in self._widened(own, slices)) < -tolerance:
                    failures.append(f"{model} is {worse} where {self.question.by} is {name}.")
        return failures


def _verdict(bounds: Bounds, sign: int, value: float) -> Verdict:
    least, most = sorted(sign * bound for bound in bounds)
    rounding = _ROUNDING * abs(value)
    return "better" if least > rounding else "worse" if most < -rounding else "unclear"


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
