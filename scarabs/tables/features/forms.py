"""How a column writes its lists or its numbers, found from its counted values."""

import numpy as np
import pyarrow as pa

from scarabs.core.hashing import hash_text
from scarabs.core.settings import features as settings
from scarabs.data import dates, values
from scarabs.tables.features import amounts
from scarabs.tables.features.counts import Counts
from scarabs.tables.features.lists import ListForm, detect_form
from scarabs.tables.features.profile import FORM_KEYS, Profile, name_words

FEW_VALUES = 12
MOSTLY = 0.9
_LIST_WORDS = {"hist", "history", "seq", "sequence", "list", "ids", "tags", "genres"}
SAMPLE = 1000


def sample(counts: Counts) -> pa.Array:
    """Some of the distinct values, without gaps. The same ones in whatever order the rows came."""
    texts = counts.values()
    texts = texts.filter(~values.gap_words(texts))
    hashes = hash_text(texts)
    chosen = np.argpartition(hashes, SAMPLE)[:SAMPLE] if len(texts) > SAMPLE else np.arange(len(texts))
    return texts.take(chosen[np.argsort(hashes[chosen])])


def list_form(name: str, profile: Profile, is_list: bool) -> ListForm | None:
    if not values.any_text_has(profile.counts.values(), *(bytes([mark]) for mark in b"|^;,#>:/-_ \t\n\1\2\3({\xe3")):
        return None
    texts = sample(profile.counts).to_pylist()
    is_named = bool(_LIST_WORDS.intersection(name_words(name)))
    return detect_form(texts, is_list, is_named) if texts else None


def number_form(profile: Profile, decimal: str | None) -> dict[str, str | None] | None:
    """The `unit` and `decimal` under which most of a column's words are numbers."""
    words = sample(profile.words())
    if not len(words) or not (values.matches(words, r"\d").any() and values.matches(words, amounts.START).any()):
        return None
    for unit, mark in amounts.candidate_forms(words, decimal):
        is_read = ~np.isnan(amounts.parse(words, unit, mark))
        # What is left may be a few words such as `free`, but not numbers in another unit.
        has_digits = values.matches(words, r"\d")
        if is_read.sum() >= MOSTLY * has_digits.sum() and (~has_digits).sum() <= FEW_VALUES:
            return {"unit": unit, "decimal": mark}
    return None


def with_form(name: str, feature: settings.Feature, profile: Profile, decimal: str | None) -> settings.Feature:
    """A stated feature, with the form of its cells filled in if the job leaves that open."""
    if any(getattr(feature, key, None) is not None for key in FORM_KEYS):
        return feature
    if isinstance(feature, settings.Quantity) and profile.tally["spans"]:
        return feature.model_copy(update={"unit": amounts.SECONDS})
    if isinstance(feature, settings.Quantity) and profile.tally["words"]:
        return feature.model_copy(update=number_form(profile, decimal))
    if isinstance(feature, settings.Sequence | settings.Vector) and max(profile.lengths, default=0) == 1:
        form = list_form(name, profile, is_list=True)
        return feature.model_copy(update=form._asdict()) if form else feature
    return feature


def words_among_numbers(profile: Profile) -> list[str] | None:
    """A few words that stand in for a number. One that occurs once among measurements is rather a slip."""
    words = profile.words()
    if not 0 < len(words) <= FEW_VALUES:
        return None
    is_whole = bool(profile.histogram.total) and not (profile.histogram.values % 1).any()
    return sorted(words.values().to_pylist()) if is_whole or words.counts().max() > 1 else None


def words_among_times(profile: Profile) -> list[str] | None:
    """A few words that recur in a column of many dates, such as `never`."""
    if not 0 < profile.tally["times"] < profile.tally["words"]:
        return None
    words = profile.words()
    others = words.where(~(values.looks_like_time(words.values()) | dates.are_local(words.values())))
    if not len(others) <= FEW_VALUES < len(words) - len(others) or values.matches(others.values(), r"\d").any():
        return None
    return sorted(others.values().to_pylist()) if others.counts().max(initial=0) > 1 else None
