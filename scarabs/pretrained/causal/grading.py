"""How generated answers are scored: a job's settings for that."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from scarabs.core import plugins
from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job import Job, Train
from scarabs.core.job_paths import located
from scarabs.core.settings.base import parse
from scarabs.data.source import Source
from scarabs.pretrained.causal.matching import MATCHES
from scarabs.pretrained.causal.other_models import is_reward_model

MAX_NEW_TOKENS = 256
_ALWAYS_GIVEN = ("completion", "prompt", "answer")  # to a reward function, with or without such columns


@dataclass(frozen=True)
class Grading:
    """Its fields are JSON values."""

    rewards: Sequence[str] = ()
    weights: Sequence[float] = ()
    pattern: str | None = None
    matches: Sequence[str] = ()  # those of `MATCHES` that are only metrics
    max_new_tokens: int = MAX_NEW_TOKENS
    # Workers that only encode do not have the user's functions, so this is what those take.
    needed_columns: Sequence[str] = ()
    optional_columns: Sequence[str] = ()
    takes_all_columns: bool = False

    @classmethod
    def of(cls, job: Job) -> Self | None:
        """`None` if the job scores no generated answers."""
        train = job.train
        metrics = [*train.metrics, *([train.metric] if train.metric in MATCHES else [])]
        if not (train.rewards or metrics):
            return None
        grading = cls(max_new_tokens=train.max_new_tokens or MAX_NEW_TOKENS)
        return grading.with_rewards(train, "train.").with_metrics(metrics)

    @classmethod
    def with_options(cls, grading: Self | None, options: dict[str, Any]) -> Self | None:
        """Removes those that only grading takes."""
        if given := {key: options.pop(key) for key in ("rewards", "reward_weights", "pattern") if key in options}:
            train = parse(Train, given)
            train.rewards = [located(name) if is_reward_model(name) else name for name in train.rewards]
            grading = (grading or cls()).with_rewards(train, "")
            return grading if grading.rewards or grading.matches else None
        return grading

    def with_metrics(self, names: Sequence[str]) -> Self:
        asked = [name for name in names if name in MATCHES and name not in (*plugins.METRICS, *self.rewards)]
        return replace(self, matches=list(dict.fromkeys([*self.matches, *asked])))

    def with_rewards(self, train: Train, section: str) -> Self:
        _check_rewards(train, section)
        functions = [plugins.REWARDS[name] for name in train.rewards if name in plugins.REWARDS]
        arguments = [one for function in functions for one in inspect.signature(function).parameters.values()]
        named = [one for one in arguments if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        needed = {one.name for one in named if one.default is one.empty}.difference(_ALWAYS_GIVEN)
        return replace(
            self,
            rewards=train.rewards,
            weights=train.reward_weights or [1.0] * len(train.rewards),
            pattern=train.pattern,
            needed_columns=sorted(needed),
            optional_columns=sorted({one.name for one in named} - needed - {"completion"}),
            takes_all_columns=any(one.kind is one.VAR_KEYWORD for one in arguments),
        )

    @property
    def score_names(self) -> list[str]:
        """Of the rewards and then the other matches, as metrics."""
        models = [name for name in self.rewards if is_reward_model(name)]
        numbered = {name: f"reward_model_{number}" for number, name in enumerate(models, 1)}
        names = numbered if len(models) > 1 else dict.fromkeys(models, "reward_model")
        return [names.get(name, name) for name in (*self.rewards, *self.matches)]

    @property
    def metric_signs(self) -> dict[str, int]:
        return dict.fromkeys([*(["reward"] if self.rewards else []), *self.score_names], 1)

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        """From what `Answerer.observe` gives."""
        scores, is_asked = observed["scores"], observed["lengths"] > 0
        values = {"reward": self.total(scores)} if self.rewards else {}
        values |= dict(zip(self.score_names, scores.T, strict=True))
        values |= {"answer_length": observed["lengths"], "unfinished": observed["unfinished"]}
        return {name: float(own[is_asked].mean()) if is_asked.any() else None for name, own in values.items()}

    def total(self, scores: np.ndarray) -> np.ndarray:
        """The weighted sum of the rewards, from scores in the order of `score_names`."""
        return scores[..., : len(self.rewards)] @ np.array(self.weights)

    @property
    def takes_cells(self) -> bool:
        return bool(self.needed_columns or self.optional_columns or self.takes_all_columns)

    def takes(self, column: str, ignored: Collection[str]) -> bool:
        is_named = column in (*self.needed_columns, *self.optional_columns)
        return is_named or (self.takes_all_columns and column not in ignored)

    def columns_in(self, source: Source, ignored: Collection[str]) -> list[str]:
        """Those that the rewards take. The source is asked for their cells as they were written."""
        source.adds_written_rows |= self.takes_cells
        source.adopt([*self.needed_columns, *self.optional_columns])
        if absent := source.lacks(self.needed_columns):
            raise InputError(
                f"A reward takes the argument {absent[0]}, and {source.name} has no such column. It has "
                f"{listed(source.columns, 20)}. Rename one of the two."
            )
        return [name for name in source.columns if self.takes(name, ignored)]


def check_grading_keys(job: Job) -> None:
    if Grading.of(job):
        is_scored = job.data.valid is not None or job.data.holds_out or job.data.test is not None
        if job.train.rewards and not is_scored and job.task != "grpo":
            raise InputError("train.rewards has no effect: there are no validation or test rows. Remove it.")
        return
    for key in ("train.max_new_tokens", "train.pattern", "train.reward_weights"):
        if not job.is_default(key):
            raise InputError(f"{key} has no effect: neither train.rewards nor train.metrics is set. Remove it.")


def _check_rewards(train: Train, section: str) -> None:
    functions = [name for name in train.rewards if not is_reward_model(name)]
    try:
        plugins.require(functions, dict.fromkeys([*plugins.BUILT_IN_REWARDS, *plugins.REWARDS]), f"{section}rewards")
    except InputError as error:
        raise InputError(f"{error} Name the file of your own with code=FILE, or a model's folder as ./NAME.") from None
    if twice := [name for name in train.rewards if train.rewards.count(name) > 1]:
        raise InputError(f"{section}rewards names {quoted(twice[0])} twice. Remove one, and set its weight.")
    if train.reward_weights and len(train.reward_weights) != len(train.rewards):
        raise InputError(f"{section}reward_weights needs one number for each of the {len(train.rewards)} rewards.")
    if ("pattern_match" in train.rewards) != bool(train.pattern):
        raise InputError(f"The reward pattern_match and {section}pattern go together. Add the one that is missing.")
    try:
        re.compile(train.pattern or "")
    except re.error as error:
        raise InputError(f"{section}pattern is no regular expression: {error}. Correct it.") from None
