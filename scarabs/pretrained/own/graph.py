"""A user's own task as a function of tensors, for ONNX. An export has no data, so its examples are made up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from scarabs.core import plugins
from scarabs.core.console import warn_once
from scarabs.core.errors import InputError
from scarabs.training.tasks.rows import Example

if TYPE_CHECKING:
    import torch

    from scarabs.training.tasks.objective import Batch

# Where the examples lie among the training rows, by length. The graph is traced on the first three, and then tried on
# the second alone and on all, which have other lengths.
_QUANTILES = (0.5, 0.0, 0.75, 0.25, 1.0)


def outline_of(examples: Sequence[Example]) -> dict[str, Any]:
    """For each field that `predict` gets: its lengths in a few rows, and the range of any whole numbers."""
    if not examples:
        return {}
    ordered = sorted(examples, key=lambda example: sum(map(len, example.values())))
    chosen = [ordered[round(quantile * (len(ordered) - 1))] for quantile in _QUANTILES]
    outline = {}
    for name in examples[0]:
        if all(name in example for example in examples):
            whole = [value for example in examples for value in example[name] if isinstance(value, int)]
            outline[name] = {
                "lengths": [len(example[name]) for example in chosen],
                "range": [min(whole, default=0), max(whole, default=0)],
            }
    return outline


def made_up_examples(outline: Mapping[str, Any], fields: Mapping[str, Any]) -> list[Example]:
    random, examples = np.random.default_rng(0), [dict[str, Any]() for _ in _QUANTILES]
    for name, field in outline.items():
        low, high = field["range"]
        if fields[name] is int:  # it may be a place in a list
            high = min(high, low + 1)
        for example, length in zip(examples, field["lengths"], strict=True):
            is_whole = fields[name] in (int, list[int])
            values = random.integers(low, high, length, endpoint=True) if is_whole else random.uniform(0.1, 1, length)
            example[name] = values.tolist()
    return examples


class _Returned(BaseException):
    """Leaves a task's `predict` once the model has run, past any `except Exception` in it."""


class _Watched:
    """Stands in for a model, and keeps what its calls return."""

    def __init__(self, model: Any, stops: bool) -> None:
        self._model, self._stops, self.outputs = model, stops, list[Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *arguments: Any, **keys: Any) -> Any:
        self.outputs.append(self._model(*arguments, **keys))
        if self._stops:
            raise _Returned
        return self.outputs[-1]


class Prediction:
    """The task's `predict` where that gives tensors. Else it ends in Python, and the graph ends with the model."""

    def __init__(self, own: plugins.Task, name: str) -> None:
        self.own, self.name = own, name
        self.gives_tensors: bool | None = None  # the first call decides, which is never a traced one

    def __call__(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        if self.gives_tensors is None:
            self.gives_tensors = self._gives_tensors(model, batch)
        if self.gives_tensors:
            return dict(self.own.predict(model, batch))

        with suppress(_Returned):
            self.own.predict(watched := _Watched(model, stops=True), batch)
        return _tensors_in(watched.outputs[0])

    def _gives_tensors(self, model: Any, batch: Batch) -> bool:
        import torch

        columns = self.own.predict(model, batch)
        if not (others := [name for name, values in columns.items() if not isinstance(values, torch.Tensor)]):
            return True
        problem = f"The method predict of {self.name} gives {others[0]!r} as {type(columns[others[0]]).__name__}"
        self.own.predict(watched := _Watched(model, stops=False), batch)
        outputs = watched.outputs
        if len(outputs) != 1 or not _tensors_in(outputs[0]):
            raise InputError(f"{problem}, and a graph holds only tensors. Return tensors, or use `scarabs serve`.")
        warn_once(
            f"{problem}, which a graph cannot hold, so its outputs are the model's own: "
            f"{', '.join(_tensors_in(outputs[0]))}. Return tensors to have the columns of predict instead."
        )
        return False


def _tensors_in(output: Any) -> dict[str, torch.Tensor]:
    import torch

    if isinstance(output, tuple | list):
        output = {f"output_{number}": value for number, value in enumerate(output)}
    named = output if isinstance(output, Mapping) else {"output": output}
    return {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
