"""The sections that say how work is spread over Ray: `cluster` and `tune`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from scarabs.core.settings.base import Count, Positive, Settings, Whole


class Cluster(Settings):
    workers: Whole | tuple[Count, Count] | None = None
    """The number of training processes. 0 trains without Ray, and `[fewest, most]` is
    [elastic](clusters.md#lost-workers). Unset: one for each GPU, or else one."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` uses GPUs if there are any."""
    cpus_per_worker: Positive | None = None
    """Each worker's cores and threads. Unset: an equal share."""
    max_restarts: Whole = 10
    """How many times [lost workers](clusters.md#lost-workers) are replaced, and an object store is tried again."""

    @field_validator("workers")
    @classmethod
    def _rising(cls, workers: Any) -> Any:
        if isinstance(workers, tuple) and workers[0] > workers[1]:
            raise ValueError("expected [fewest, most]")
        return workers


class Tune(Settings):
    """A search over the job's other keys. `scarabs train` passes it over."""

    space: dict[str, Any] | None = None
    """Maps each dotted key to `choice` or `grid` with a list of values, or to `uniform`, `quniform`, `loguniform`,
    `qloguniform`, `randint`, `qrandint`, `lograndint` or `randn` with Ray Tune's arguments. Unset: [a default
    space](tuning.md#the-search)."""
    trials: Count | None = None
    """The number of trials, or of repeats of a grid. Unset: 1 for a grid, unlimited with `tune.minutes`, or else 16."""
    minutes: Positive | None = None
    """A time limit for the search. If no trial has finished by then, the best one is trained to its end."""
    metric: str | None = None
    """The validation metric that ranks the trials. Unset: `train.metric`."""
    searcher: Literal["random", "grid", "optuna"] = "random"
    """The search algorithm. `optuna` needs the extra `tune`. `scarabs.tune` also takes any Ray Tune `Searcher`; if that
    has its own space, give it `metric` and `mode`, and pass `space={}`."""
    scheduler: Literal["asha", "none"] | None = "asha"
    """Stops poor trials early. `scarabs.tune` also takes any Ray Tune scheduler except population-based training."""
    concurrent: Count | None = None
    """The number of trials that run at once. Unset: as many as fit."""
    gpus_per_trial: Annotated[Positive, Field(le=1)] = 1.0
    """A fraction lets one-worker trials share a GPU."""
