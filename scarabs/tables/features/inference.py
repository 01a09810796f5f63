"""The kind of a column that the job does not list."""

import numpy as np
import pyarrow.compute as pc

from scarabs.core.errors import InputError, quoted
from scarabs.core.settings import features as settings
from scarabs.core.settings.features import Feature
from scarabs.data import values
from scarabs.data.histogram import Histogram
from scarabs.tables.features import amounts
from scarabs.tables.features.evidence import behave_as_ids
from scarabs.tables.features.forms import FEW_VALUES, MOSTLY, list_form, number_form, sample, words_among_times
from scarabs.tables.features.lists import ListForm, read_lists
from scarabs.tables.features.objects import WRITTEN_OBJECT
from scarabs.tables.features.profile import (
    COMPACT_TIMES,
    FIRST_PAIRS,
    LAST_PAIRS,
    Profile,
    are_serial_days,
    is_named_as_time,
    name_words,
)
from scarabs.tables.features.words import split_words

_ID_WORDS = {"id", "ids", "uid", "iid", "uuid", "guid", "key", "code", "hash", "idx", "sku", "zip", "zipcode"}
_ID_WORDS |= {"user", "userid", "item", "itemid", "ad", "adid", "product", "category", "type", "city", "country"}
_HISTORY_WORDS = {"hist", "history", "seq", "sequence", "list", "past", "recent", "last", "prev", "clicked", "viewed"}
_LIKE_A_DATE = r"^(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?\.?[- ]\pL{3,9}[- ]\d{2,4}|\pL{3,9} \d\d?,? \d{4})([ T,_]|$)"
_LIKE_A_PRICE = r"^-?([$€£¥] ?[\d.,]+|[\d.,]+ ?[$€£¥])$"


def infer_kind(name: str, profile: Profile, decimal: str | None) -> Feature:
    tally = profile.tally
    present = tally["singles"]
    if tally["objects"]:
        return settings.Object()
    if tally["spans"]:
        unit = amounts.CLOCK if tally["clocks"] else amounts.SECONDS
        is_few = tally["clocks"] and len(profile.histogram.bins) <= FEW_VALUES  # as the same in text would be
        return settings.Category() if is_few else settings.Number(unit=unit)
    if tally["lists"] > present or (tally["opened"] and not present):
        if max(profile.lengths) == 1 and tally["words"] and (form := list_form(name, profile, is_list=False)):
            return _infer_written_lists(profile, form._replace(wrapped=True))  # as in `[a b c]`
        is_vector = not tally["words"] and _are_vectors(profile.histogram.values, set(profile.lengths))
        return settings.Vector() if is_vector else settings.Sequence()
    if not present:
        return settings.Category()
    for pattern in COMPACT_TIMES.values():
        if tally[pattern] >= MOSTLY * present:
            return settings.Timestamp(format=pattern)
    if words := words_among_times(profile):
        return settings.Timestamp(serial_days=True, words=words)
    if tally["times"] + tally["epochs"] >= MOSTLY * present:
        return settings.Timestamp(serial_days=True)
    if not tally["words"] and are_serial_days(name, profile.histogram):
        return settings.Timestamp(serial_days=True)
    is_id = bool(_ID_WORDS.intersection(name_words(name)[-1:]))
    if tally["words"]:
        return _infer_words(name, profile, is_id, decimal)
    if tally["fractions"] or (not is_id and _are_long_epochs(profile)):
        return settings.Number()
    if is_id or tally["codes"]:
        return settings.Category()
    return _infer_whole_numbers(profile)


def _share_matching(profile: Profile, pattern: str, *marks: bytes) -> float:
    """The share of a column's values that match a pattern, which cannot match without one of `marks`."""
    texts = profile.counts.values()
    if not values.any_text_has(texts, *marks):
        return 0.0
    return profile.counts.occurrences()[values.matches(texts, pattern)].sum() / max(profile.tally["singles"], 1)


def _infer_words(name: str, profile: Profile, is_id: bool, decimal: str | None) -> Feature:
    tally = profile.tally
    if _share_matching(profile, rf"{WRITTEN_OBJECT}|^(\{{\}}|\[\])$", b":") >= MOSTLY:
        return settings.Object()
    if not (is_id or tally["lists"] or tally["codes"]) and (quantity := _infer_quantity(profile, decimal)):
        return quantity
    if form := list_form(name, profile, is_list=bool(tally["lists"])):
        return _infer_written_lists(profile, form)
    _refuse_unreadable(name, profile)
    return settings.Text() if _is_free_text(profile) else settings.Category()


def _infer_quantity(profile: Profile, decimal: str | None) -> Feature | None:
    """Numbers with separators or a unit, or with a few words among them."""
    tally, words, numbers = profile.tally, profile.words(), len(profile.histogram.bins)
    if len(words) + numbers > FEW_VALUES and (form := number_form(profile, decimal)):
        if not form["unit"] and _are_listed_ids(profile):
            return None
        texts = sample(words)
        has_fractions = (amounts.parse(texts, **form) % 1 > 0).any() or tally["fractions"]
        repeats = words.occurrences()[words.counts() > 1].sum() >= words.occurrences().sum() / 2
        return (settings.Integer if repeats and not has_fractions else settings.Number).model_validate(form)
    if len(words) <= FEW_VALUES < numbers:
        return settings.Number() if tally["fractions"] else _infer_whole_numbers(profile)
    # The encoder then stops at the first odd value, and names it.
    return settings.Number() if tally["fractions"] and tally["numbers"] >= MOSTLY * tally["singles"] else None


def _are_listed_ids(profile: Profile) -> bool:
    """Whether `101,205,333` is a list. In numbers, a tenth of the groups after the first start with 0."""
    texts = sample(profile.words())
    is_grouped = values.matches(texts, r"^\d{1,3}([, ]\d{3})+$")
    if is_grouped.mean() >= MOSTLY:
        return bool(is_grouped.sum() >= 50 and not values.matches(texts, "[, ]0").any())
    return False


def _infer_written_lists(profile: Profile, form: ListForm) -> Feature:
    lists = read_lists(sample(profile.counts), form)
    numbers, is_word = values.parse_numbers(values.keys(lists.items).texts)
    is_vector = not is_word.any() and _are_vectors(numbers[~np.isnan(numbers)], set(lists.lengths.tolist()))
    return (settings.Vector if is_vector else settings.Sequence).model_validate(form._asdict())


def _are_vectors(numbers: np.ndarray, lengths: set[int]) -> bool:
    """From the distinct numbers in a column's lists."""
    lengths, are_few = lengths - {0}, len(numbers) <= FEW_VALUES
    if (numbers % 1).any():
        return len(lengths) == 1 or not are_few  # a history of ratings has a few values, in lists of any length
    # One-hot and count vectors are whole numbers, but their meaning lies in their places.
    return len(lengths) == 1 and lengths != {1} and are_few and 0 in numbers


def _refuse_unreadable(name: str, profile: Profile) -> None:
    """As categories, such values would lose their order, and every later one would be unknown."""
    if len(profile.counts) <= FEW_VALUES:
        return
    example = quoted(sample(profile.words())[0].as_py())
    otherwise = f"If they are names, set data.features.{name}=category."
    if is_named_as_time(name) and _share_matching(profile, _LIKE_A_DATE, b"/", b".", b"-", b" ") >= MOSTLY:
        raise InputError(
            f"Column {quoted(name)} holds dates in an unknown form, such as {example}. Give it, as in "
            f"data.features.{name}={{kind: timestamp, format: '%d.%m.%y'}}. {otherwise}"
        )
    if _share_matching(profile, _LIKE_A_PRICE, b"$", b"\xc2", b"\xe2") >= MOSTLY:
        raise InputError(
            f"Column {quoted(name)} holds amounts in several currencies, such as {example}. Convert them, or give the "
            f"currency a column of its own. {otherwise}"
        )


def _is_free_text(profile: Profile) -> bool:
    """Whole values serve where they repeat, as titles do. Words serve where new rows often bring new values."""
    counts = profile.counts
    if len(counts) <= FEW_VALUES:
        return False
    texts = sample(counts)
    if values.matches(texts, r"[ /@]|[^\x00-\x7f]").mean() < 0.7:  # ids, which have no words to share
        return False
    words = pc.mean(pc.list_value_length(split_words(texts)).fill_null(0)).as_py()
    rare = counts.occurrences()[counts.counts() < (2 if words < 6 else 10)].sum()
    return bool(words >= 2 and rare >= 0.2 * profile.tally["singles"])


def _are_long_epochs(profile: Profile) -> bool:
    """Micro- and nanoseconds since 1970 have as many digits as the longest ids, but do not repeat."""
    seconds = values.epoch_seconds(profile.histogram.values)
    is_recent = seconds[0] > 1e9 and seconds[-1] < 2.2e9
    return bool(profile.tally["codes"] and is_recent and profile.counts.distinct() >= MOSTLY * profile.tally["numbers"])


def _infer_whole_numbers(profile: Profile) -> Feature:
    """Nothing in the values tells a city's number from an age, so a column that repeats is read both ways."""
    histogram = profile.histogram
    if len(histogram.bins) <= FEW_VALUES and not histogram.shift:
        return settings.Category()
    if profile.tally["epochs"]:  # times among other numbers, which were not all counted
        return settings.Number()
    numbers = profile.counts.where(~np.isnan(values.parse_numbers(profile.counts.values())[0]))
    rows = numbers.occurrences()
    repeated = rows[numbers.counts() >= settings.INTEGER_MIN_COUNT].sum()
    return settings.Integer() if repeated >= 0.1 * rows.sum() or behave_as_ids(profile) else settings.Number()


def may_start_with_year(profile: Profile) -> bool:
    """Of dates such as 25/01/31. Years vary less than days do."""
    if not profile.tally["short_years"] == profile.tally["either_way"] > 0:
        return False
    first, last = (profile.parts.get(key, Histogram()) for key in (FIRST_PAIRS, LAST_PAIRS))
    return len(last.bins) > max(len(first.bins), FEW_VALUES)


def infer_owner(name: str, categories: list[str]) -> str | None:
    """The category whose values a list holds, going by its name: `hist_item_id` holds `item_id`s."""
    words = [word for word in name.split("_") if word not in _HISTORY_WORDS]
    held = "_".join(words)
    is_history = len(words) < len(name.split("_"))
    return next((other for other in categories if is_history and held in (other, f"{other}s")), None)
