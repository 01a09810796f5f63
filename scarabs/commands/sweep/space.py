"""The settings that a search varies: reading them, checking them against the job, and drawing from them."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import sample
from ray.tune.search.variant_generator import generate_variants

from scarabs.core.errors import InputError, nearest, quoted
from scarabs.core.job import Job
from scarabs.core.job_file import load_job
from scarabs.core.job_paths import LISTING_KINDS, anchored_value
from scarabs.core.location import Location
from scarabs.core.task_registry import new_task
from scarabs.core.zoo import ZOO

Space = dict[str, Any]
Settings = dict[str, Any]
DISTRIBUTIONS = ("uniform", "quniform", "loguniform", "qloguniform", "randint", "qrandint", "lograndint", "randn")
_KINDS = (*LISTING_KINDS, *DISTRIBUTIONS)
# Trials could not be compared, or would not be trials of one sweep.
_FIXED = ("task", "output_dir", "overwrite", "code", "tune", "cluster", "data.test", "data.cache_dir", "train.metric")
_DRAWS_CHECKED = 30


def read_space(given: Mapping[str, Any], prefix: str = "") -> Space:
    """Under dotted keys. A distribution is Ray Tune's own, or as in YAML, `{loguniform: [1e-4, 1e-2]}`."""
    space: Space = {}
    for name, spec in given.items():
        key = f"{prefix}{name}"
        if key.startswith(tuple(f"{fixed}." for fixed in _FIXED)) or key in _FIXED:
            raise InputError(f"A search cannot vary {key}. Remove it from the space.")
        if isinstance(spec, Mapping) and len(spec) == 1 and (kind := next(iter(spec))) in _KINDS:
            space[key] = _distribution(key, kind, spec[kind])
        elif isinstance(spec, Mapping) and spec:
            space |= read_space(spec, f"{key}.")
        elif is_drawn(spec):
            space[key] = spec
        elif isinstance(spec, list | tuple):
            hint = f"Did you mean {close!r}?" if prefix and (close := nearest(str(name), _KINDS)) else ""
            raise InputError(
                f"The space gives {key} a bare list. {hint or 'Write {choice: [...]}, or {uniform: [low, high]}.'}"
            )
        else:
            space[key] = spec
    return space


def _distribution(key: str, kind: str, values: Any) -> Any:
    if not (isinstance(values, list | tuple | range) and len(values)):
        raise InputError(f"The {kind} of {key} is {quoted(values)}, but must be a list that is not empty.")
    if kind not in DISTRIBUTIONS:
        return tune.choice(list(values)) if kind == "choice" else tune.grid_search(list(values))
    try:
        if not all(isinstance(value, int if "int" in kind else int | float) for value in values):
            raise ValueError("it takes whole numbers" if "int" in kind else "it takes numbers")
        return getattr(tune, kind)(*values)
    except (ValueError, TypeError, AssertionError, ZeroDivisionError) as error:
        raise InputError(f"{key} cannot be {kind} over {quoted(values)}: {str(error).rstrip('.')}.") from None


def anchored(space: Space, task: str) -> Space:
    """With absolute paths, since a trial's current folder is not the driver's."""

    def placed(key: str, spec: Any) -> Any:
        if is_grid(spec):
            return tune.grid_search([placed(key, value) for value in spec["grid_search"]])
        if isinstance(spec, sample.Categorical):
            return tune.choice([placed(key, value) for value in spec.categories])
        return anchored_value(key, spec, task, os.getcwd())

    return {key: placed(key, space[key]) for key in sorted(space)}  # the order of the keys decides the draws


def is_drawn(spec: Any) -> bool:
    """Whether it holds a distribution, at any depth."""
    inner = spec.values() if isinstance(spec, Mapping) else spec if isinstance(spec, list | tuple) else ()
    return isinstance(spec, sample.Domain) or is_grid(spec) or any(map(is_drawn, inner))


def is_grid(spec: Any) -> bool:
    return isinstance(spec, Mapping) and "grid_search" in spec


def as_grid(space: Space) -> Space:
    if ranges := [key for key, spec in space.items() if isinstance(spec, sample.Float | sample.Integer)]:
        raise InputError(f"A grid search needs lists of values, and {ranges[0]} is a range. Write it as a choice.")
    return {
        key: tune.grid_search(spec.categories) if isinstance(spec, sample.Categorical) else spec
        for key, spec in space.items()
    }


def grid_size(space: Space) -> int:
    return math.prod(len(spec["grid_search"]) for spec in space.values() if is_grid(spec))


def default_space(stated: Job, settled: Job) -> Space:
    """Around the job's own values. Of what it states, only the learning rate is varied."""
    train, config = settled.train, settled.model.config
    rate, batch = train.learning_rate or 1e-3, train.batch_size or 1
    space: Space = {"train.learning_rate": tune.loguniform(rate / 4, rate * 4)}
    if (settled.model.name, train.optimizer, stated.train.optimizer) == ("deepfm", "muon", "auto"):
        space["train.optimizer"] = tune.choice([train.optimizer])  # a trial's stated rate would mean AdamW
    if train.embedding_l2 and stated.train.embedding_l2 is None:
        space["train.embedding_l2"] = tune.loguniform(train.embedding_l2 / 10, train.embedding_l2 * 3)
    if settled.model.name in ZOO:
        sizes = [config.get("embedding_size", 0) * times for times in (1, 2, 3)]
        choices = {"embedding_size": sizes, "dropout": [0.0, 0.1, 0.2]}
        space |= {
            f"model.config.{key}": tune.choice(choices[key])
            for key in choices
            if key in config.keys() - stated.model.config
        }
        if ZOO[settled.model.name].is_for_small_tables and "penalty" not in stated.model.config and config["penalty"]:
            space["model.config.penalty"] = tune.loguniform(config["penalty"] / 5, config["penalty"] * 5)
    elif stated.train.batch_size is None:
        space["train.batch_size"] = tune.choice([max(batch // 2, 1), batch, 2 * batch])
    if train.beta and stated.train.beta is None and "train.beta" not in _defining_keys(settled):
        space["train.beta"] = tune.choice([round(train.beta * times, 6) for times in (0.3, 1, 3)])
    return space


def _defining_keys(settled: Job) -> Sequence[str]:
    return new_task(settled.task).objective.defining_keys.get(str(settled.train.metric), ())


def refuse_incomparable(space: Space, settled: Job) -> None:
    """The largest weights would give the highest reward, whatever the model had learnt."""
    if varied := [key for key in _defining_keys(settled) if is_drawn(space.get(key))]:
        raise InputError(
            f"{varied[0]} changes what {settled.train.metric} measures, so the trials could not be ranked by that. "
            "Name another tune.metric, or remove the key from the space."
        )


def plain(value: Any) -> Any:
    """As JSON has it."""
    return json.loads(json.dumps(value, default=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd)))


def draws(space: Space, seed: int) -> Iterator[Settings]:
    """Without end: each pass over the grid, with the rest drawn anew. The same seed gives the same sequence."""
    random = np.random.default_rng(seed)
    while True:
        yield from (plain(settings) for _, settings in generate_variants(space, random_state=random))


def locations_in(space: Space) -> dict[str, list[Location]]:
    """The URIs with secrets that a space lists. A trial's settings are stored, and so hold them without."""

    def found(spec: Any) -> list[Location]:
        if isinstance(spec, sample.Categorical):
            return found(spec.categories)
        if isinstance(spec, Mapping):
            return found(list(spec.values()))
        if isinstance(spec, list | tuple):
            return [location for item in spec for location in found(item)]
        return [spec] if isinstance(spec, Location) else []

    return {key: found(spec) for key, spec in space.items()}


def with_settings(job: Job, settings: Settings) -> Job:
    known = {one: one.with_secrets for listed in locations_in(job.tune.space or {}).values() for one in listed}

    def opened(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: opened(item) for key, item in value.items()}
        return list(map(opened, value)) if isinstance(value, list) else known.get(value, value)

    return load_job(job, [f"{key}={json.dumps(opened(value), ensure_ascii=False)}" for key, value in settings.items()])


def _extremes(key: str, spec: Any) -> list[Any]:
    if is_grid(spec) or isinstance(spec, sample.Categorical):
        values = spec["grid_search"] if is_grid(spec) else spec.categories
        if not len(values):
            raise InputError(f"The space gives {key} nothing to choose from.")
        return [value for value in values if not is_drawn(value)]
    if not isinstance(spec, sample.Float | sample.Integer) or not math.isfinite(spec.upper - spec.lower):
        return []
    if spec.lower >= spec.upper:
        raise InputError(f"The range of {key} runs from {spec.lower:g} to {spec.upper:g}. Put the lower end first.")
    if isinstance(spec.sampler, sample.Quantized):
        return [spec.lower, spec.upper]
    return [spec.lower, spec.upper - 1 if isinstance(spec, sample.Integer) else math.nextafter(spec.upper, spec.lower)]


def check_space(job: Job, space: Space) -> None:
    """Each value must make a sound job with some of the others. One model may lack a setting that another has."""
    extremes = {key: plain(_extremes(key, spec)) for key, spec in space.items()}
    others = list(islice(draws(space, job.seed), _DRAWS_CHECKED))
    for change in [{}, *({key: value} for key, values in extremes.items() for value in values)]:
        problems = []
        for settings in others:
            try:
                with_settings(job, settings | change)
                break
            except InputError as error:
                problems.append(str(error))
        else:
            raise InputError(f"In the space of the search: {problems[0]}")


def described(spec: Any) -> Any:
    """What tells one space from another."""
    if isinstance(spec, sample.Function):
        return "a function"
    if isinstance(spec, sample.Domain | sample.Sampler):
        return [type(spec).__name__, described(vars(spec))]
    if isinstance(spec, Mapping):
        return {key: described(value) for key, value in spec.items()}
    return list(map(described, spec)) if isinstance(spec, list | tuple) else plain(spec)
