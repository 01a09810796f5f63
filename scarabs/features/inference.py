"""The kind of a column that the job does not list."""

from scarabs.data import values
from scarabs.features.profile import COMPACT_TIMES, Profile, are_serial_days, name_words
from scarabs.settings import features as settings
from scarabs.settings.features import Feature

_ID_WORDS = {"id", "ids", "uid", "iid", "uuid", "guid", "key", "code", "hash", "idx", "sku", "zip", "zipcode"}
_ID_WORDS |= {"user", "userid", "item", "itemid", "ad", "adid", "product", "category", "type", "city", "country"}
_HISTORY_WORDS = {"hist", "history", "seq", "sequence", "list", "past", "recent", "last", "prev", "clicked", "viewed"}
# Prices, shares and decimal commas: taking these for names would silently lose their order.
_DRESSED_NUMBER = r"^[-+(−]?[$€£¥]? ?[-−]?(\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+|\d+)([.,]\d+)? ?[$€£¥%)]?$"  # noqa: RUF001
FEW_VALUES = 12
MOSTLY = 0.9


def infer_kind(name: str, profile: Profile) -> Feature:
    tally = profile.tally
    present = tally["singles"]
    if tally["lists"] > present or (tally["opened"] and not present):
        # One-hot and count vectors are whole numbers, but their meaning lies in their places.
        numbers, lengths = profile.histogram.values, set(profile.lengths) - {0}
        is_positional = len(lengths) == 1 and lengths != {1} and len(numbers) <= FEW_VALUES and 0 in numbers
        is_measured = (tally["fractions"] or is_positional) and not tally["words"]
        return settings.Vector() if is_measured else settings.Sequence()
    if not present:
        return settings.Category()
    for pattern in COMPACT_TIMES.values():
        if tally[pattern] >= MOSTLY * present:
            return settings.Timestamp(format=pattern)
    if tally["times"] + tally["epochs"] >= MOSTLY * present:
        if tally["either_way"] and not (tally["day_first"] or tally["month_first"]):
            return settings.Category()  # with a warning
        return settings.Timestamp(serial_days=True)
    if not tally["words"] and are_serial_days(name, profile.histogram):
        return settings.Timestamp(serial_days=True)
    is_id = bool(_ID_WORDS.intersection(name_words(name)[-1:]))
    if tally["words"]:
        return _infer_words(profile, is_id)
    if tally["fractions"]:
        return settings.Number()
    if is_id or tally["codes"]:
        return settings.Category()
    return _infer_whole_numbers(profile)


def share_matching(profile: Profile, pattern: str, *marks: bytes) -> float:
    """The share of a column's values that match a pattern, which cannot match without one of `marks`."""
    texts = profile.counts.values()
    if not values.any_text_has(texts, *marks):
        return 0.0
    return profile.counts.counts()[values.matches(texts, pattern)].sum() / max(profile.tally["singles"], 1)


def _infer_words(profile: Profile, is_id: bool) -> Feature:
    tally = profile.tally
    if share_matching(profile, r"[^|]\|[^|]", b"|") >= 0.1:
        return settings.Sequence(separator="|")
    if is_id or tally["lists"]:
        return settings.Category()
    # The encoder then stops at the first odd value, and names it.
    if tally["fractions"] and tally["numbers"] >= MOSTLY * tally["singles"]:
        return settings.Number()
    texts = profile.counts.values()
    if values.any_text_has(texts, b",", b"%", b"$", b"'", b" ", b"(", b"\xc2", b"\xe2"):
        dressed = values.matches(texts, _DRESSED_NUMBER) & values.parse_numbers(texts)[1]
        if profile.counts.counts()[dressed].sum() >= MOSTLY * tally["words"] and len(texts) > FEW_VALUES:
            return settings.Number()
    return settings.Category()


def _infer_whole_numbers(profile: Profile) -> Feature:
    """Nothing in the values tells a city's number from an age, so a column that repeats is read both ways."""
    histogram = profile.histogram
    if len(histogram.bins) <= FEW_VALUES and not histogram.shift:
        return settings.Category()
    if profile.tally["epochs"]:  # times among other numbers, which were not all counted
        return settings.Number()
    counts = profile.counts.counts()[~values.gap_words(profile.counts.values())]
    repeated = counts[counts >= settings.INTEGER_MIN_COUNT].sum()
    return settings.Integer() if repeated >= 0.1 * counts.sum() else settings.Number()


def infer_owner(name: str, categories: list[str]) -> str | None:
    """The category whose values a list holds, going by its name: `hist_item_id` holds `item_id`s."""
    words = [word for word in name.split("_") if word not in _HISTORY_WORDS]
    held = "_".join(words)
    is_history = len(words) < len(name.split("_"))
    return next((other for other in categories if is_history and held in (other, f"{other}s")), None)
