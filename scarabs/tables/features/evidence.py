"""What the labels show: whether numbers are ids, whether words matter, and whether the latest times differ."""

import numpy as np

from scarabs.core.settings.features import INTEGER_MIN_COUNT
from scarabs.data import values
from scarabs.data.histogram import Histogram
from scarabs.tables.features.profile import Profile

_NEIGHBOURS = 24  # at least so many numbers in a row share a rate of positive labels
_DEVIATIONS = 3  # from what chance gives
_STRONG_CORRELATION = 0.15
_MANY_IDS = 200
_WORD_MIN_COUNT = 5
_RARE_RATE, _ENOUGH_POSITIVES = 0.2, 400  # so many give their rate to within 5%


def _rare_numbers(profile: Profile) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their counts, positives and occurrences, in the order of the numbers."""
    counts = profile.counts
    numbers = values.parse_numbers(counts.values())[0]
    order = np.argsort(numbers)[: np.count_nonzero(~np.isnan(numbers))]
    rare = order[counts.counts()[order] < INTEGER_MIN_COUNT]
    return counts.counts()[rare], counts.positives()[rare], counts.occurrences()[rare]


def _neighbourhoods(numbers: int) -> np.ndarray:
    return np.arange(numbers) // max(numbers // 64, _NEIGHBOURS)


def _label_correlation(profile: Profile) -> float:
    """Between two rows with the same rare number, beyond what its neighbours explain. 0 if it may be chance."""
    counts, positives, _ = _rare_numbers(profile)
    if len(counts) < _NEIGHBOURS:
        return 0.0
    group = _neighbourhoods(len(counts))
    rate = (np.bincount(group, positives) / np.bincount(group, counts))[group]
    pairs, variance = counts * (counts - 1), rate * (1 - rate)
    # The products of residuals over each number's pairs of rows. By chance they sum to zero.
    squares = positives * (1 - rate) ** 2 + (counts - positives) * rate**2
    products = ((positives - counts * rate) ** 2 - squares).sum()
    by_chance = (2 * pairs @ variance**2) ** 0.5
    return float(products / (pairs @ variance)) if products > _DEVIATIONS * by_chance > 0 else 0.0


def _order_matters(profile: Profile) -> bool:
    counts, positives, _ = _rare_numbers(profile)
    residuals = positives - counts * positives.sum() / counts.sum()
    # Where neighbours are unrelated, the squares of their sums add up to those of their own residuals.
    sums = np.bincount(_neighbourhoods(len(counts)), residuals)
    return bool(sums @ sums > (1 + _DEVIATIONS * (2 / len(sums)) ** 0.5) * (residuals @ residuals))


def behave_as_ids(profile: Profile) -> bool:
    """A quantity's rows agree a little too, where one customer has several. Without labels, repeating is enough."""
    counts, _, rows = _rare_numbers(profile)
    if rows.sum() < profile.tally["numbers"] / 10:  # rows of their own would add more noise than they can explain
        return False
    if not profile.tally["positives"]:
        return len(counts) >= _NEIGHBOURS and bool(rows[counts > 1].sum() >= rows.sum() / 2)
    correlation = _label_correlation(profile)
    return correlation > _STRONG_CORRELATION or (correlation > 0 and not _order_matters(profile))


def are_decisive_ids(profile: Profile) -> bool:
    """Whether the column has many rare numbers that each decide much of the label, while their order tells nothing."""
    counts, _, rows = _rare_numbers(profile)
    are_many = len(counts) >= _MANY_IDS and rows.sum() >= profile.tally["rows"] / 4
    return bool(are_many) and _label_correlation(profile) > _STRONG_CORRELATION and not _order_matters(profile)


def words_are_noise(profile: Profile) -> bool:
    """Whether the rates of positive labels differ among the words no more than by chance, as for people's names."""
    frequent = profile.counts.counts() >= _WORD_MIN_COUNT
    counts, positives = profile.counts.counts()[frequent], profile.counts.positives()[frequent]
    if not 0 < positives.sum() < counts.sum():
        return False
    rate = positives.sum() / counts.sum()
    chi_squared = ((positives - counts * rate) ** 2 / (counts * rate * (1 - rate))).sum()
    return bool(chi_squared < len(counts) + _DEVIATIONS * (2 * len(counts)) ** 0.5)


def start_of_last_period(times: Histogram, periods: int) -> float | None:
    """Where the time line should stop, if its last period alone has too few of a binary label's rarer class.

    Every later row counts as the latest, and would inherit the luck of those few. So earlier periods join the last, up
    to half of all rows, for as long as their rate is the same.
    """
    rarer = min(times.positives, times.counts - times.positives, key=np.sum)
    if not 0 < rarer.sum() < _RARE_RATE * times.total:
        return None
    last, *earlier = np.unique(times.quantiles(np.arange(periods // 2, periods) / periods))[::-1]
    start = last
    for candidate in earlier:
        found, rows = rarer[start:].sum(), times.counts[start:].sum()
        more, more_rows = rarer[candidate:start].sum(), times.counts[candidate:start].sum()
        rate = (found + more) / (rows + more_rows)
        by_chance = (rate * (1 - rate) * (1 / rows + 1 / more_rows)) ** 0.5
        if found >= _ENOUGH_POSITIVES or abs(found / rows - more / more_rows) > _DEVIATIONS * by_chance:
            break
        start = candidate
    return None if start == last else float(times.values[start])
