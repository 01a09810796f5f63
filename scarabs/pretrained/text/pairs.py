"""The columns of pairs and triplets, under the names that public sets give them; and a batch's candidates."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from scarabs.core.errors import quoted
from scarabs.data.cells import Cells, written

_USUAL_NAMES = {
    "sentence1": ("sentence1", "anchor", "query", "question", "premise"),
    "sentence2": ("sentence2", "positive", "answer", "document", "passage", "hypothesis"),
}
QUERY_NAMES = ("query", "question")
MATCH_NAMES = ("positive", "answer")  # a second text by such a name needs no label to say that it matches
_NEGATIVE = re.compile(r"(hard_)?negatives?(_?\d+)?", re.IGNORECASE)
_END = -1  # follows each negative's tokens


def text_columns(stated: Mapping[str, str], columns: Sequence[str]) -> dict[str, str]:
    """The column of each of the two texts. `stated` is `data.columns`."""
    free = [name for name in columns if name not in stated.values()]
    found = {role: next((name for name in names if name in free), role) for role, names in _USUAL_NAMES.items()}
    return {role: stated.get(role, name) for role, name in found.items()}


def negative_columns(stated: Mapping[str, str], columns: Iterable[str]) -> list[str]:
    found = [name for name in columns if _NEGATIVE.fullmatch(name) and name not in stated.values()]
    return sorted({*found, stated["negative"]} if "negative" in stated else set(found))


def negatives_in(cells: Cells, role: str) -> list[str]:
    """A cell holds one text, a list of them, or none."""
    value, nested = cells.get(role), cells.nested(role)
    is_list = isinstance(nested, list) and all(isinstance(item, str | None) for item in nested)
    if not (is_list or isinstance(value, str | int | float | None)):
        raise cells.bad(role, f"{quoted(value)} is neither text nor a list of texts. Store it as one of those.")
    texts = [written(item) for item in (nested if is_list else [value]) if item is not None]
    return [text for text in texts if text.strip()]


def flattened(negatives: Iterable[Sequence[int]]) -> list[int]:
    """The tokens of a row's negatives as one list, since the cache holds no lists of lists."""
    return [token for tokens in negatives for token in (*tokens, _END)]


def unflattened(tokens: Sequence[int] | None) -> list[list[int]]:
    return [list(run) for is_end, run in groupby(tokens or (), lambda token: token == _END) if not is_end]


def candidates_of(whole: Sequence[Mapping[str, Any]], own: range) -> tuple[np.ndarray, np.ndarray]:
    """A batch's candidates are the second texts of all its rows, and then all their negatives.

    `own` are this worker's rows of the `whole` batch. Gives the places of their second texts and negatives among the
    candidates; and for each of those rows, the candidates that are left out since they match it too.
    """
    numbers: dict[Hashable, int] = {}

    def numbered(texts: Iterable[Sequence[int]]) -> np.ndarray:
        return np.array([numbers.setdefault(tuple(tokens), len(numbers)) for tokens in texts], np.int64)

    firsts, seconds = numbered(row["tokens"] for row in whole), numbered(row["second"] for row in whole)
    by_row = [unflattened(row.get("negatives")) for row in whole]
    negatives = numbered(tokens for of_row in by_row for tokens in of_row)
    starts = len(whole) + np.cumsum([0, *map(len, by_row)])
    barred = np.zeros((len(own), len(whole) + len(negatives)), bool)
    for line, row in zip(barred, own, strict=True):
        has_same_first = firsts == firsts[row]
        line[: len(whole)] = has_same_first | (seconds == seconds[row])
        line[len(whole) :] = np.isin(negatives, seconds[has_same_first])
        line[row] = False
    return np.concatenate([own, np.arange(starts[own.start], starts[own.stop])]), barred
