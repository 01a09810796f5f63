"""The sections that say how work is spread over Ray: `cluster` and `tune`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from scarabs.settings.base import Count, Positive, Settings, Whole


class Cluster(Settings):
    workers: Whole | tuple[Count, Count] | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    cpus_per_worker: Positive | None = None
    max_restarts: Whole = 10

    @field_validator("workers")
    @classmethod
    def _rising(cls, workers: Any) -> Any:
        if isinstance(workers, tuple) and workers[0] > workers[1]:
            raise ValueError("expected [fewest, most]")
        return workers


class Tune(Settings):
    """A search over the job's other keys. `scarabs train` passes it over."""

    space: dict[str, Any] | None = None
    trials: Count | None = None
    minutes: Positive | None = None
    metric: str | None = None
    searcher: Literal["random", "grid", "optuna"] = "random"
    scheduler: Literal["asha", "none"] | None = "asha"
    concurrent: Count | None = None
    gpus_per_trial: Annotated[Positive, Field(le=1)] = 1.0
