"""Scoring answers with a job's rewards."""

import inspect
import numbers
import traceback
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from scarabs.core import plugins
from scarabs.core.errors import InputError, quoted
from scarabs.pretrained.causal import matching
from scarabs.pretrained.causal.grading import Grading
from scarabs.pretrained.causal.other_models import is_reward_model
from scarabs.pretrained.causal.questions import Question
from scarabs.pretrained.heads import TEXTS
from scarabs.pretrained.named import Named

_Reward = Callable[[Question, Sequence[str]], Sequence[float]]  # of several answers to one question


class Grader:
    def __init__(self, grading: Grading, beside: Any, precision: str, is_trusted: bool) -> None:
        """Reward models go to the device of the model that they stand `beside`."""
        self.grading, self.rewards = grading, list[_Reward]()
        for name in (*grading.rewards, *grading.matches):
            if is_reward_model(name):
                from scarabs.pretrained.causal.reward import RewardModel

                self.rewards.append(RewardModel(Named(name, is_trusted, TEXTS), beside, precision).scores)
            else:
                self.rewards.append(self._function(name))

    def _function(self, name: str) -> _Reward:
        if name in plugins.REWARDS:
            return partial(_called, name, plugins.REWARDS[name])
        if name in matching.MATCHES:
            return partial(_matched, matching.MATCHES[name])
        if name == "pattern_match":
            pattern = str(self.grading.pattern)
            return lambda question, completions: [matching.pattern_match(one, pattern) for one in completions]
        raise InputError(
            f"This model's answers are scored by the reward {quoted(name)}. Import its code or pass code=FILE, or "
            "name others with rewards=[...]."
        )

    def scores(self, question: Question, completions: Sequence[str]) -> np.ndarray:
        """(answers, `score_names`)."""
        found = np.array([reward(question, completions) for reward in self.rewards], np.float64)
        found = found.reshape(len(self.rewards), len(completions)).T
        if not np.isfinite(found).all():
            answer, number = np.argwhere(~np.isfinite(found))[0]
            name = (*self.grading.rewards, *self.grading.matches)[number]
            raise _refusal(name, question, completions[answer], f"gave {found[answer, number]}")
        return found


def _matched(match: Callable[[str, str], float], question: Question, completions: Sequence[str]) -> list[float]:
    assert question.answer is not None
    return [match(question.opening + completion, question.answer) for completion in completions]


def _called(name: str, function: Callable[..., Any], question: Question, completions: Sequence[str]) -> list[float]:
    given, found = _arguments(function, question), []
    for completion in completions:
        try:
            # A copy, since a function may use up a list as it checks one answer.
            reward = function(completion=completion, **deepcopy(given))
        except Exception as error:
            raised = f"raised {type(error).__name__}: {error}{_line_in(function, error)}"
            raise _refusal(name, question, completion, raised) from error
        if not (isinstance(reward, numbers.Real | np.bool_) or getattr(reward, "shape", None) == ()):
            raise _refusal(name, question, completion, f"gave {quoted(reward)}")
        found.append(float(reward))
    return found


def _arguments(function: Callable[..., Any], question: Question) -> dict[str, Any]:
    """An empty cell leaves an argument at its default."""
    wanted = inspect.signature(function).parameters
    takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in wanted.values())
    optional = {name for name, argument in wanted.items() if argument.default is not argument.empty}
    return {
        name: cell
        for name, cell in question.cells.items()
        if name != "completion" and (takes_all or name in wanted) and not (cell is None and name in optional)
    }


def _line_in(function: Callable[..., Any], error: Exception) -> str:
    file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f" ({file}, line {lines[-1]})" if lines else ""


def _refusal(name: str, question: Question, completion: str, what: str) -> InputError:
    return InputError(
        f"{question.place}: the reward {name} {what} for the answer {quoted(completion)}. Make it return a finite "
        "number for any text. The same command then continues the run."
    )
