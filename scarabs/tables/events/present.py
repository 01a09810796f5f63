"""Where a log ends. A few events from a wrong clock must not move the present away from all the others."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.arrays import first_of_group
from scarabs.tables.events.log import Clock
from scarabs.tables.events.side_table import as_text

Newest = tuple[float, str]  # the moment of the newest event, and its time as the log writes it
_MOST_STRAYS = 0.001  # of the events
_LONG_PAUSE, _DAY = 6 * 3600, 86_400


def just_after(moment: float, steps: Any) -> Any:
    return moment + steps * max(2 * float(np.spacing(abs(moment))), 2.0**-30)


def next_day(newest: Newest, clock: Clock) -> Newest:
    moment, text = (newest[0] // _DAY + 1) * _DAY, newest[1]
    if text.isdecimal() and not clock.pattern:  # a model may read a count of seconds as a number, which no date is
        return moment, text
    return moment, datetime.fromtimestamp(moment, UTC).strftime(clock.pattern or "%Y-%m-%d")


class Activity(NamedTuple):
    """For each tick that has events, in order: their number, and the newest of them."""

    counts: np.ndarray = np.zeros(0, np.int64)
    moments: np.ndarray = np.zeros(0)
    texts: pa.Array = pa.array([], pa.large_string())

    @staticmethod
    def of(clock: Clock, moments: np.ndarray, cells: pa.Array) -> "Activity":
        counts, newest = _by_tick(clock, np.ones(len(moments), np.int64), moments)
        return Activity(counts, moments[newest], as_text(cells.take(newest)))

    def merged(self, other: "Activity", clock: Clock) -> "Activity":
        moments, texts = np.append(self.moments, other.moments), pa.concat_arrays([self.texts, other.texts])
        counts, newest = _by_tick(clock, np.append(self.counts, other.counts), moments)
        return Activity(counts, moments[newest], texts.take(newest))

    def has_dates_only(self, clock: Clock) -> bool:
        return clock.is_calendar and not (self.moments % _DAY).any()

    def end(self, clock: Clock) -> tuple[Newest, int]:
        """The newest event but for the strays, and their number.

        Strays are very few, and follow a pause that is far longer than any other in the log's second half.
        """
        total, pauses = self.counts.sum(), np.diff(self.moments)
        later = total - np.cumsum(self.counts)
        are_few = later[:-1] <= _MOST_STRAYS * total
        usual = pauses[~are_few & (later[:-1] < total / 2)].max(initial=0)
        breaks = np.flatnonzero(are_few & (pauses > max(4 * usual, _LONG_PAUSE)))
        last = int(breaks[0]) if len(breaks) and clock.is_calendar else len(pauses)
        return (float(self.moments[last]), self.texts[last].as_py()), int(later[last])


def _by_tick(clock: Clock, counts: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each tick's sum of the counts, and the place of its last moment."""
    order = np.argsort(moments)
    starts = np.flatnonzero(first_of_group(clock.ticks(moments[order])))
    return np.add.reduceat(counts[order], starts), order[np.append(starts, len(order))[1:] - 1]
