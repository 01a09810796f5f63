"""Features from the past: a history, counts, label rates and the time since the last event."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from scarabs.core.arrays import first_of_group
from scarabs.core.settings.events import Past, window_length
from scarabs.tables.events.index import NO_KEY, Answers, Questions, order_by
from scarabs.tables.events.log import CHOSEN, EVENTS, FIRST_LABEL, Clock
from scarabs.tables.events.timeline import Rows, Timeline, no_names

HISTORY = "past_user_history"
_WHOLE_LOG = np.uint64(1)  # the only key of the timeline that gives the prior


def by_tick(rows: Rows, clock: Clock) -> Rows:
    """The counts of all keys together, in one row for each tick and kind."""
    ticks = clock.ticks(rows.time)
    order = order_by(ticks, rows.kind)
    starts = np.flatnonzero(first_of_group(ticks[order], rows.kind[order]))
    counts, firsts = np.add.reduceat(rows.counts.take(order, axis=0), starts), order[starts]
    counts[:, CHOSEN] = 0
    keys = np.full(len(starts), _WHOLE_LOG)
    return Rows(keys, ticks[firsts], keys, rows.kind[firsts], counts, no_names(len(starts)))


def past_columns(past: Past, side: str, labels: Sequence[str]) -> list[str]:
    """In the order of `PastLookup.answer`."""
    statistics, names = getattr(past, side), []
    for span in ("", *(f"_{window}" for window in past.windows or ())):
        if "count" in statistics:
            names.append(f"count{span}")
        if "rate" in statistics:
            names += [f"{label}_rate{span}" if len(labels) > 1 else f"rate{span}" for label in labels]
    if "since_last" in statistics:
        names.append("since_last")
    if side == "user" and past.history:
        names.append("history")
    return [f"past_{side}_{name}" for name in names]


@dataclass(frozen=True)
class PastLookup:
    past: Past
    side: str
    key_columns: Sequence[str]
    labels: Sequence[str]
    timeline: Timeline
    whole_log: Timeline
    clock: Clock

    @cached_property
    def columns(self) -> list[str]:
        return past_columns(self.past, self.side, self.labels)

    @property
    def part_count(self) -> int:
        return self.timeline.part_count

    @property
    def row_bytes(self) -> int:
        """While it is worked out, a number takes several words, and an item of a history more."""
        return 32 * len(self.columns) + (64 * self.past.history if HISTORY in self.columns else 0)

    def answer(self, questions: Questions) -> Answers:
        keys, moments, statistics = questions.keys, questions.moments, getattr(self.past, self.side)
        lengths = np.array([0, *map(window_length, self.past.windows or ())])
        totals, latest = self.timeline.totals(keys, moments[:, None] - lengths)
        totals[:, 1:] = totals[:, :1] - totals[:, 1:]
        by_span = [totals[:, :, EVENTS : EVENTS + 1]] if "count" in statistics else []
        if "rate" in statistics:
            labelled, positive = totals[:, :, FIRST_LABEL::2], totals[:, :, FIRST_LABEL + 1 :: 2]
            weight = self.past.smoothing
            by_span.append((positive + weight * self._prior(moments)) / (labelled + weight))
        numbers = [np.concatenate(by_span, axis=2).reshape(len(keys), -1)] if by_span else []
        if "since_last" in statistics:
            numbers.append(np.where(latest > -np.inf, moments - latest, np.nan)[:, None])
        arrays = []
        if numbers:
            matrix = np.hstack(numbers).T.astype(np.float32, order="C")
            matrix[:, keys == NO_KEY] = np.nan
            arrays = [pa.array(column, from_pandas=True) for column in matrix]
        if HISTORY in self.columns:
            histories = self.timeline.histories(keys, moments, self.past.history)
            arrays.append(pa.LargeListArray.from_arrays(histories.offsets, histories.items))
        return Answers(pa.Table.from_arrays(arrays, self.columns))

    def _prior(self, moments: np.ndarray) -> np.ndarray:
        """Each label's rate in the whole log, up to the last tick before the moment."""
        ticks = self.clock.ticks(moments)
        if not len(ticks) or ticks.min() < ticks.max():
            ticks, which = np.unique(ticks, return_inverse=True)
            return self._rates(ticks)[which]
        if (rates := self._last_rates.get(ticks[0])) is None:
            self._last_rates.clear()
            rates = self._last_rates[ticks[0]] = self._rates(ticks[:1])
        return rates

    @cached_property
    def _last_rates(self) -> dict[float, np.ndarray]:
        """By their tick, which a server's requests share for a long time."""
        return {}

    def _rates(self, ticks: np.ndarray) -> np.ndarray:
        totals, _ = self.whole_log.totals(np.full(len(ticks), _WHOLE_LOG), ticks[:, None])
        return (totals[:, :, FIRST_LABEL + 1 :: 2] + 1) / (totals[:, :, FIRST_LABEL::2] + 2)
