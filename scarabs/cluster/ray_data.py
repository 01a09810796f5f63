"""Parallel passes over pieces of input, on Ray Data."""

import math
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa
import ray.data

from scarabs.cluster.hub_access import HubAccess
from scarabs.core.errors import InputError, TrainingError
from scarabs.core.machine import keep_freed_memory

T = TypeVar("T")
R = TypeVar("R")
_FEWEST_ROUNDS, _ITEMS_IN_A_TASK = 6, 4


def map_on_ray_data(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Workers read their own input, and only what `function` returns comes back."""
    if not items:
        return
    dataset = _ordered(ray.data.range(len(items), override_num_blocks=_tasks_for(len(items))))
    work, hub = _Work(lambda item: [function(item)], items), HubAccess()

    def prepare(batch: pa.Table) -> Iterator[pa.Table]:  # Ray Data runs a function in tasks, and a class in actors
        hub.install()
        yield from work(batch)

    yield from _results(dataset.map_batches(prepare, batch_size=None, batch_format="pyarrow"))


def stream_on_actors(
    function: Callable[[T], Iterable[R]], items: Sequence[T], first: int, most: int, **resources: Any
) -> Generator[R, None, None]:
    """All that `function` yields for each item, in order. Each actor has one copy of it, which may keep a model.

    The pool starts with `first` actors, and may grow to `most`. They wait for whoever takes the results.
    """
    # `ray.data.range` would need cores for its own tasks, and the actors may hold them all.
    numbers = [{"id": number} for number in range(len(items))]
    dataset = _ordered(ray.data.from_items(numbers, override_num_blocks=min(len(items), _most_tasks())))
    # Without a queue at each actor, the first to start takes no other's item. But only queues make a pool grow.
    pool = ray.data.ActorPoolStrategy(
        min_size=first, max_size=most, max_tasks_in_flight_per_actor=1 if first == most else None
    )
    yield from _results(
        dataset.map_batches(
            _Work,
            fn_constructor_args=(function, items),
            batch_size=1,
            batch_format="pyarrow",
            compute=pool,
            **resources,
        )
    )


class _Work:
    def __init__(self, function: Callable[[Any], Iterable[Any]], items: Sequence[Any]) -> None:
        self.function, self.items = function, items

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        keep_freed_memory()
        try:
            for index in batch["id"].to_pylist():
                yield from map(_packed, self.function(self.items[index]))
        except (InputError, TrainingError, OSError) as error:  # handed back whole, without Ray's retries and traceback
            yield _packed(error)


def _tasks_for(items: int) -> int:
    """A core idles for about 0.2 s between two tasks. So where each core has many items, a task takes a few."""
    cores = max(int(ray.cluster_resources().get("CPU", 1)), 1)
    rounds = max(_FEWEST_ROUNDS, math.ceil(items / cores / _ITEMS_IN_A_TASK))
    return min(items, rounds * cores, _most_tasks())


def _most_tasks() -> int:
    """A corpus may be a million small files."""
    return max(16 * int(ray.cluster_resources().get("CPU", 1)), 256)


def _ordered(dataset: ray.data.Dataset) -> ray.data.Dataset:
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    dataset.context.execution_no_progress_timeout_s = -1  # a compressed file is one item, and may take hours
    return dataset


def _results(results: ray.data.Dataset) -> Iterator[Any]:
    for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
        for pickled in batch["result"]:
            result = pickle.loads(pickled.as_buffer())  # made by `_packed`, never read from a file
            if isinstance(result, Exception):
                raise result
            yield result


def _packed(result: Any) -> pa.Table:
    return pa.table({"result": pa.array([pickle.dumps(result, protocol=5)], pa.large_binary())})
