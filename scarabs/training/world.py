"""The workers of a run, and what they exchange. Every worker must reach each of these calls."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from scarabs.core.errors import InputError, TrainingError

T = TypeVar("T")
# While a save takes its time, the workers hear from each other this often. One that stays silent counts as lost.
BEAT_SECONDS, LONGEST_SILENCE = 5.0, timedelta(minutes=30)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def on_device(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The host is steps ahead of a GPU, so on a stream of its own a batch arrives while earlier ones are computed."""
    if device.type == "cpu":
        return batch
    tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        copies = {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in tensors.items()}
    computing.wait_stream(copying)
    for tensor in copies.values():
        tensor.record_stream(computing)  # or its memory could go to a later batch while it is still being read
    return batch | copies


def is_lost_peer(error: Exception) -> bool:
    """Whether an error only says that another worker has gone."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())


class _Added(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        dist.all_reduce(total := tensor.contiguous().clone())
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Added.forward(context, gradient)


def added_with_gradients(tensor: Tensor) -> Tensor:
    """The sum over the workers, inside a loss. Each one's own part gets the gradients of all their losses."""
    return _Added.apply(tensor) if dist.is_initialized() and dist.get_world_size() > 1 else tensor


class Agreement(NamedTuple):
    """What the workers know together about a step."""

    terms: int  # of the whole batch's loss
    tokens: int
    most_passes: int  # forward passes, of the worker that has the most
    must_stop: bool
    must_save: bool


class World:
    def __init__(self, device: torch.device, distributed: bool) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        # Counts travel between the hosts, so that reading them does not wait for a GPU.
        self._hosts = dist.new_group(backend="gloo") if self.size > 1 and device.type != "cpu" else None
        self._is_patient = False

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def _gather_counts(self, counts: Sequence[int]) -> list[list[int]]:
        """For each count, every worker's value in the order of their ranks. It takes one all-reduce."""
        if self.size == 1:
            return [[count] for count in counts]
        table = torch.zeros(len(counts), self.size, dtype=torch.int64)
        table[:, self.rank] = torch.tensor(counts)
        dist.all_reduce(table, group=self._hosts)
        return table.tolist()

    def add_counts(self, counts: Sequence[int]) -> list[int]:
        return [sum(values) for values in self._gather_counts(counts)]

    def is_true_anywhere(self, condition: bool) -> bool:
        return self.add_counts([condition])[0] > 0

    def agree(self, *, terms: int, tokens: int, passes: int, wants_stop: bool, wants_save: bool) -> Agreement:
        """From each worker's own figures, in one exchange, since every step waits for it."""
        counts = self._gather_counts([terms, tokens, passes, wants_stop, wants_save])
        all_terms, all_tokens, all_passes, stops, saves = counts
        return Agreement(sum(all_terms), sum(all_tokens), max(all_passes), any(stops), any(saves))

    def add(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, value, group=self._hosts)
        return gathered

    def merge(self, own: dict[str, T]) -> dict[str, T]:
        """All workers' entries in one dict."""
        return {name: value for part in self.gather(own) for name, value in part.items()}

    def gather_on_first(self, value: T) -> list[T]:
        """As `gather`, but the other workers get an empty list."""
        if self.size == 1:
            return [value]
        gathered: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(value, gathered or None, dst=0, group=self._hosts)
        return gathered

    def join(self, *tensors: Tensor) -> list[Tensor]:
        """Each tensor followed by the other workers', whose lengths may differ."""
        (lengths,) = self._gather_counts([len(tensors[0])])
        joined = []
        for tensor in tensors:
            padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
            padded[: len(tensor)] = tensor
            parts = [torch.empty_like(padded) for _ in lengths]
            dist.all_gather(parts, padded)
            joined.append(torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)]))
        return joined

    def copy_from_first(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def exchange_counts(self, counts: Sequence[int]) -> list[int]:
        """Send one number to each worker, and get one from each."""
        sent = torch.tensor(counts)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._hosts)
        return received.tolist()

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each worker its run of `rows`, and get a run from each. The lists have the runs' lengths."""
        found = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(found, rows.contiguous(), received, sent)
        return found

    def run_on_each(self, action: Callable[[], T]) -> T:
        """If it fails on one worker, as on a full disk, all raise that error. It must exchange nothing."""
        result: Any = None
        error = None
        with self._keeping_in_touch() if self._is_patient else nullcontext():
            try:
                result = action()
            except (OSError, InputError, TrainingError) as caught:
                error = caught
        for found in self.gather(error):
            if found:
                raise found
        return result

    @contextmanager
    def _keeping_in_touch(self) -> Iterator[None]:
        """Ends once all workers are through it. That may take hours, yet no one exchange does, so each can time out."""
        is_done, errors = threading.Event(), list[Exception]()

        def beat() -> None:
            try:
                while self.is_true_anywhere(not is_done.wait(BEAT_SECONDS)):
                    pass
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
        thread.join()
        if errors:
            raise errors[0]

    def run_on_first(self, action: Callable[[], T]) -> T:
        """The others wait, and get its result or raise its error."""
        result: Any = self.run_on_each(action if self.is_first else lambda: None)
        return self.gather(result)[0]

    def for_saving(self) -> "World":
        """The same workers on a connection of their own, which one thread may use beside training.

        Its `run_on_each` and `run_on_first` wait for as long as every worker is alive.
        """
        world = copy(self)
        if self.size > 1:
            world._hosts, world._is_patient = _saving_group(dist.group.WORLD), True
        return world


@cache
def _saving_group(workers: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=LONGEST_SILENCE)
