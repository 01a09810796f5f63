"""The columns of pairs and triplets, under the names that public sets give them; and a batch's candidates."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.data.cells import Cells, written
from scarabs.data.source import Source
from scarabs.data.splits import Share
from scarabs.pretrained import classifier
from scarabs.training.tasks.encoder import Roles

_USUAL_NAMES = {
    "sentence1": ("sentence1", "anchor", "query", "question", "premise"),
    "sentence2": ("sentence2", "positive", "answer", "document", "passage", "hypothesis"),
}
QUERY_NAMES = ("query", "question")
_MATCH_NAMES = ("positive", "answer")  # a second text by such a name needs no label to say that it matches
_NEGATIVE = re.compile(r"(hard_)?negatives?(_?\d+)?", re.IGNORECASE)
_END = -1  # follows each negative's tokens


def _text_columns(stated: Mapping[str, str], columns: Sequence[str]) -> dict[str, str]:
    """The column of each of the two texts. `stated` is `data.columns`."""
    free = [name for name in columns if name not in stated.values()]
    found = {role: next((name for name in names if name in free), role) for role, names in _USUAL_NAMES.items()}
    return {role: stated.get(role, name) for role, name in found.items()}


def _named_as_negatives(stated: Mapping[str, str], columns: Iterable[str]) -> list[str]:
    found = [name for name in columns if _NEGATIVE.fullmatch(name) and name not in stated.values()]
    return sorted({*found, stated["negative"]} if "negative" in stated else set(found))


class PairRoles(classifier.ClassifierRoles):
    def columns(self, job: Job, source: Source) -> dict[str, str]:
        """Only pairs that all match, for the loss in_batch, need neither a label nor a score."""
        given = job.data.columns
        texts = _text_columns(given, source.columns)
        names = super().columns(job, source) | texts
        if job.data.labels or "label" in given or ("score" not in given and not source.lacks(["label"])):
            return names
        if "score" in given or not source.lacks(["score"]):
            return texts | {"score": given.get("score", "score")}
        all_match = texts["sentence2"] in _MATCH_NAMES or _named_as_negatives(given, source.columns)
        may_be_in_batch = job.train.loss is None and job.model.two_towers is not False
        return texts if job.train.loss == "in_batch" or (all_match and may_be_in_batch) else names

    def label_columns(self, job: Job, source: Source) -> list[str]:
        return Roles(labels=("label", "score")).label_columns(job, source)


PAIRS = PairRoles(inputs=("sentence1", "sentence2"), labels=("label",), optional=("negative", "score"))


def negative_columns(names: Mapping[str, str], job: Job, shares: Sequence[Share]) -> list[str]:
    """Those of any of the training files."""
    columns = {name for share in shares for name in share.piece.source.columns}
    found = _named_as_negatives(job.data.columns, columns.difference(names.values()))
    if missing := [name for name in found if name not in columns]:
        raise InputError(f"data.columns.negative is {quoted(missing[0])}, which is not a column. Correct it.")
    return found


def refuse_negatives(names: Mapping[str, str], job: Job, shares: Sequence[Share], learner: str) -> None:
    if found := negative_columns(names, job, shares):
        raise InputError(
            f"The column {quoted(found[0])} holds negatives, which {learner} cannot use. Set train.loss=in_batch, "
            "or write each negative as a pair of its own and remove the column."
        )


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
