"""What a user should know about the columns before trusting a score."""

import numpy as np

from scarabs.data import values
from scarabs.errors import counted, quoted
from scarabs.features.encoder import TableEncoder
from scarabs.features.inference import FEW_VALUES, MOSTLY, share_matching
from scarabs.features.profile import Profile, are_serial_days
from scarabs.metrics import roc_auc
from scarabs.settings import features as settings

LEAK_AUC = 0.99
_ENOUGH_ROWS = 50
_ENOUGH_REPEATS = 10


def is_unique_per_row(profile: Profile) -> bool:
    rows = profile.tally["rows"]
    return not profile.lengths and rows >= _ENOUGH_ROWS and len(profile.counts) >= 0.98 * rows


def _auc_alone(profile: Profile) -> float:
    """How well the column predicts the label alone, by its order or by groups of its values."""
    tally, histogram = profile.tally, profile.histogram
    if profile.lengths or tally["rows"] < _ENOUGH_ROWS:
        return 0.0
    found = [_auc_of_groups(profile.counts.counts(), profile.counts.positives(), tally["rows"])]
    if histogram.total and not tally["words"]:
        by_order = roc_auc(histogram.values, histogram.positives, histogram.counts - histogram.positives)
        if by_order is not None and histogram.total >= tally["rows"] / 2:
            found.append(max(by_order, 1 - by_order))
        size = max(histogram.total / 64, 2 * _ENOUGH_REPEATS)
        bucket = ((np.cumsum(histogram.counts) - histogram.counts) // size).astype(int)
        # Gaps are a group too: a price that is filled in only after a purchase gives the purchase away.
        counts = np.append(np.bincount(bucket, histogram.counts), tally["rows"] - histogram.total)
        positives = np.append(np.bincount(bucket, histogram.positives), tally["positives"] - histogram.positives.sum())
        found.append(_auc_of_groups(counts, positives, tally["rows"]))
    return max(found)


def _auc_of_groups(counts: np.ndarray, positives: np.ndarray, rows: int) -> float:
    """Ranks groups by their own rate, where they are too large and too few to fit the labels by chance."""
    large = counts >= _ENOUGH_REPEATS
    counts, positives = counts[large], positives[large]
    rarer = min(positives, counts - positives, key=np.sum)
    if counts.sum() < rows / 2 or rarer.sum() < 3 * np.count_nonzero(rarer):
        return 0.0
    return roc_auc(positives / counts, positives, counts - positives) or 0.0


def warnings(encoder: TableEncoder, profiles: dict[str, Profile], listed: set[str]) -> list[str]:
    found = []
    for column in encoder.columns:
        name, profile = quoted(column.name), profiles[column.name]
        ignore = "add it to data.ignore"
        if (auc := _auc_alone(profile)) >= LEAK_AUC:
            found.append(
                f"Column {name} gives the label away: alone it reaches an AUC of {auc:.3f}. "
                f"If it is not known at prediction time, {ignore}."
            )
        elif is_unique_per_row(profile):
            found.append(f"Column {name} is unique per row. If it only identifies the row, {ignore}.")
        if column.name not in listed and isinstance(column.feature, settings.Category):
            found += _doubts_about_a_category(column.name, profile)
        if column.name not in listed and isinstance(column.feature, settings.Timestamp):
            found += _doubts_about_times(column.name, profile)
    return found


def _doubts_about_times(name: str, profile: Profile) -> list[str]:
    if are_serial_days(name, profile.histogram):
        return [f"Column {quoted(name)} is read as a spreadsheet's days. If it is a quantity, give it the kind number."]
    if profile.tally["short_years"] == profile.tally["either_way"] > 0:
        return [
            f"Column {quoted(name)} is read as dates that end in their year. If they start with it, set "
            f"data.features.{name}={{kind: timestamp, format: '%y/%m/%d'}}."
        ]
    return []


def _doubts_about_a_category(name: str, profile: Profile) -> list[str]:
    tally, texts = profile.tally, profile.counts.values()
    if not tally["singles"]:
        return [f"Column {quoted(name)} is empty in every training row."]
    if tally["words"] and tally["numbers"] >= tally["singles"] / 2:
        words = texts.filter(values.parse_numbers(texts)[1])
        if len(words) < (1 - MOSTLY) * len(texts) or tally["fractions"]:
            return [
                f"Column {quoted(name)} mixes numbers with words such as {quoted(min(words.to_pylist()))}, so it is "
                "read as a category. If it is a quantity, leave those cells empty."
            ]
    if tally["either_way"] >= MOSTLY * tally["singles"]:
        return [
            f"Column {quoted(name)} holds dates that could have the day or the month first, so it is read as a "
            "category. To use them as times, set data.day_first to true or false."
        ]
    date = r"^(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?\.?[- ]\pL{3,9}[- ]\d{2,4}|\pL{3,9} \d\d?,? \d{4})([ T,]|$)"
    if tally["words"] and share_matching(profile, date, b"/", b".", b"-", b" ") >= MOSTLY:
        return [
            f"Column {quoted(name)} looks like dates in an unknown form, and is read as a category. To use them as "
            f"times, give the format: data.features.{name}={{kind: timestamp, format: '%d.%m.%y'}}."
        ]
    if len(texts) > FEW_VALUES and share_matching(profile, r"^-?[\d.,]*\d \pL{1,4}$", b" ") >= MOSTLY:
        return [
            f"Column {quoted(name)} holds numbers with a unit, such as {quoted(max(texts.to_pylist()))}, so it is read "
            "as a category. If it is a quantity, remove the unit."
        ]
    return []


def overview(encoder: TableEncoder, listed: set[str], otherwise: str = "inferred") -> list[list[str]]:
    """A table of the features, header first."""
    rows = [["Column", "Kind", "Encoding", "Kind from"]]
    for column in encoder.columns:
        feature, details = column.feature, []
        if isinstance(feature, settings.Sequence):
            details.append(f"the {feature.keep} {feature.length}")
        if column.owner not in (None, column.name):
            details.append(f"table of {column.owner}")
        elif isinstance(feature, settings.Ids) and feature.hash_buckets:
            details.append(f"{feature.hash_buckets:,} hash buckets")
        elif column.owner:
            details.append(counted(encoder.lookups[column.owner].rows - 1, "value"))
        if "edges" in column.fitted:
            details.append(counted(len(column.fitted["edges"]) + 1, "bucket"))
        if isinstance(feature, settings.Timestamp):
            details += feature.parts
        if isinstance(feature, settings.Vector):
            details.append(f"{feature.size} numbers")
        rows.append([column.name, feature.kind, ", ".join(details), "job" if column.name in listed else otherwise])
    return rows
