"""How far a trained model may trail the one that it started from, on rows that its run has held out itself.

A tenth of a day's rows is few, and chance must not throw the day away. Rows of `data.valid` decide alone.
"""

import math
from collections.abc import Sequence

import numpy as np

from scarabs.training.progress import Progress
from scarabs.training.scoring import Observed, metrics_of
from scarabs.training.tasks.abilities import can_calibrate
from scarabs.training.tasks.objective import Objective

_JACKKNIFE_PARTS = 10
_RUINED_LOSS = 1.3  # times the starting model's


def replicates(objective: Objective, observed: Observed, metric: str, own: Sequence[str]) -> list[float | None]:
    """The jackknife's: the metric without each tenth of the rows in turn."""
    places = np.arange(len(next(iter(observed.values()))))
    kept = (places % _JACKKNIFE_PARTS != part for part in range(min(_JACKKNIFE_PARTS, len(places) - 1)))
    return [
        metrics_of(objective, {name: rows[keep] for name, rows in observed.items()}, own).get(metric) for keep in kept
    ]


def allowance(
    objective: Objective,
    uncalibrated: Observed,
    observed: Observed,
    metric: str,
    own: Sequence[str],
    progress: Progress,
) -> float:
    """Two standard errors of the difference, or minus infinity for a model that must not win."""
    # Labels that were lost leave the ranking of new ids intact, and calibration would hide what they did to the rest.
    loss, start_loss = objective.metrics(uncalibrated).get("log_loss"), (progress.start or {}).get("log_loss")
    if can_calibrate(objective) and loss and start_loss and loss > _RUINED_LOSS * start_loss:
        return -math.inf
    pairs = zip(replicates(objective, observed, metric, own), progress.start_replicates, strict=False)
    differences = [one - other for one, other in pairs if one is not None and other is not None]
    return 2 * float(np.sqrt((len(differences) - 1) * np.var(differences))) if differences else 0.0
