"""The sections that say how work is spread over Ray: `cluster` and `tune`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from scarabs.core.settings.base import Count, Positive, Settings, Whole


class Cluster(Settings):
    workers: Whole | tuple[Count, Count] | None = None
    """How many processes train. 0 runs the same code in this one, without Ray. `[fewest, most]` is
    [elastic](clusters.md#lost-workers). Unset: one for each GPU, or else one."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs where there are any."""
    cpus_per_worker: Positive | None = None
    """A worker's cores, and its number of threads. Unset: an equal share."""
    max_restarts: Whole = 10
    """How often [lost workers](clusters.md#lost-workers) are replaced."""

    @field_validator("workers")
    @classmethod
    def _rising(cls, workers: Any) -> Any:
        if isinstance(workers, tuple) and workers[0] > workers[1]:
            raise ValueError("expected [fewest, most]")
        return workers


class Tune(Settings):
    """A search over the job's other keys. `scarabs train` passes it over."""

    space: dict[str, Any] | None = None
    """For each dotted key: `choice` or `grid` with its values, or `uniform`, `quniform`, `loguniform`, `qloguniform`,
    `randint`, `qrandint`, `lograndint` or `randn` with Ray Tune's arguments. Unset: [a few keys around the job's own
    values](tuning.md#the-search)."""
    trials: Count | None = None
    """How many trials to run, or how often to run a whole grid. Unset: 1 with a grid; else 16, or unlimited with
    `tune.minutes`."""
    minutes: Positive | None = None
    """After so long no trial starts, and the running ones stop. If none has finished, the best is trained to its
    end."""
    metric: str | None = None
    """The validation metric that ranks the trials. Its direction is known. Unset: `train.metric`."""
    searcher: Literal["random", "grid", "optuna"] = "random"
    """What proposes trials. `grid` makes a grid of every choice, and `optuna` needs the extra `tune`. `scarabs.tune`
    also takes any `Searcher`; one with a space of its own needs its `metric` and `mode`, and `space={}`."""
    scheduler: Literal["asha", "none"] | None = "asha"
    """What stops poor trials early. `scarabs.tune` also takes any scheduler but population-based training, whose winner
    no job could reproduce."""
    concurrent: Count | None = None
    """Trials at a time. Unset: as many as fit."""
    gpus_per_trial: Annotated[Positive, Field(le=1)] = 1.0
    """A fraction lets one-worker trials share a GPU."""
