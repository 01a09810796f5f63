"""Preparation's parallel passes, on Ray Data."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa
import ray.data

from scarabs.core.errors import InputError, TrainingError
from scarabs.core.machine import keep_freed_memory

T = TypeVar("T")
R = TypeVar("R")


def map_on_ray_data(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Workers read their own input, and only what `function` returns comes back."""
    return stream_on_ray_data(lambda item: [function(item)], items)


def stream_on_ray_data(
    function: Callable[[T], Iterable[R]], items: Sequence[T], most_at_once: int | None = None, **resources: float
) -> Iterator[R]:
    """All that `function` yields for each item, in order. Workers wait for whoever takes the results."""
    if not items:
        return

    def prepare(batch: pa.Table) -> Iterator[pa.Table]:
        keep_freed_memory()
        try:
            for index in batch["id"].to_pylist():
                yield from map(_packed, function(items[index]))
        except (InputError, TrainingError, OSError) as error:  # handed back whole, without Ray's retries and traceback
            yield _packed(error)

    most_tasks = max(16 * int(ray.cluster_resources().get("CPU", 1)), 256)  # a corpus may be a million small files
    dataset = ray.data.range(len(items), override_num_blocks=min(len(items), most_tasks))
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    dataset.context.execution_no_progress_timeout_s = -1  # a compressed file is one item, and may take hours
    limit = ray.data.TaskPoolStrategy(size=most_at_once)
    results = dataset.map_batches(prepare, batch_size=None, batch_format="pyarrow", compute=limit, **resources)
    for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
        for pickled in batch["result"]:
            result = pickle.loads(pickled.as_buffer())  # made by the function above, never read from a file
            if isinstance(result, Exception):
                raise result
            yield result


def _packed(result: Any) -> pa.Table:
    return pa.table({"result": pa.array([pickle.dumps(result, protocol=5)], pa.large_binary())})
