"""A binary label, in the user's own spelling."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from scarabs.data import values
from scarabs.data.source import BadValue, Chunk, Piece, column_of, in_column
from scarabs.errors import InputError, quoted

_CLASS_OF = {"0": 0, "-1": 0, "false": 0, "no": 0, "1": 1, "+1": 1, "true": 1, "yes": 1}
_TYPED: dict[str, int | bool] = {"0": 0, "-1": -1, "1": 1, "+1": 1, "false": False, "true": True}
_FIX = "A binary label is 0/1, -1/1, true/false or yes/no. Correct or remove such rows."


def _classes(found: values.Keys, barred: str | None = None) -> np.ndarray:
    known = [-1 if text == barred else _CLASS_OF.get(text.lower(), -1) for text in found.texts.to_pylist()]
    classes = np.array(known, np.int8)
    if (classes < 0).any():
        row, text = found.first_row(classes < 0)
        problem = "the label is missing" if text == values.GAP else f"the label {quoted(text)} is neither class"
        raise BadValue(row, f"{problem}. {_FIX}")
    return classes[found.codes]


@dataclass
class LabelProfile:
    """Each spelling in each file: how often it occurs, and where first."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    first: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)  # a piece's number and a row in it

    def observe(self, chunk: Chunk, name: str, piece_number: int) -> np.ndarray:
        with in_column(name):
            found = values.keys(column_of(chunk.table, name))
            classes = _classes(found)
        for code, text in enumerate(found.texts.to_pylist()):
            rows = chunk.rows[found.codes == code]
            self.counts[chunk.piece.source.name, text] += len(rows)
            self.first.setdefault((chunk.piece.source.name, text), (piece_number, int(rows[0])))
        return classes

    def __add__(self, other: "LabelProfile") -> "LabelProfile":
        return LabelProfile(self.counts + other.counts, other.first | self.first)


@dataclass(frozen=True)
class BinaryLabel:
    name: str
    negative: int | bool | str
    positive: int | bool | str
    positive_rate: float

    @staticmethod
    def fit(name: str, profile: LabelProfile, pieces: list[Piece]) -> "BinaryLabel":
        _refuse_third_value(name, profile, pieces)
        spellings: Counter[str] = Counter()
        for (_, text), count in profile.counts.items():
            spellings[text] += count
        ranked = sorted(spellings, key=lambda text: (-spellings[text], text))
        negatives, positives = ([text for text in ranked if _CLASS_OF[text.lower()] == side] for side in (0, 1))
        if not (negatives and positives):
            raise InputError(
                f"The label {quoted(name)} is {quoted(ranked[0])} in every training row. Training needs both classes."
            )
        pair = [_TYPED.get(texts[0].lower(), texts[0]) for texts in (negatives, positives)]
        negative, positive = pair if type(pair[0]) is type(pair[1]) else (0, 1)
        return BinaryLabel(name, negative, positive, sum(spellings[text] for text in positives) / spellings.total())

    def encode(self, table: pa.Table) -> np.ndarray:
        # Beside 0/1, -1 usually marks a row without a label, and the other way round.
        barred = {"0": "-1", "-1": "0"}.get(str(self.negative))
        with in_column(self.name):
            return _classes(values.keys(column_of(table, self.name)), barred).astype(np.float32)

    def decode(self, is_positive: np.ndarray) -> pa.Array:
        return pa.array([self.negative, self.positive]).take(is_positive.astype(np.int8))


def _refuse_third_value(name: str, profile: LabelProfile, pieces: list[Piece]) -> None:
    """Files may each spell the classes their own way, but a file has one word for each, and 0 never meets -1."""
    rivals: dict[tuple[str, int] | None, dict[str, list[tuple[str, str]]]] = {}
    for file, text in profile.counts:
        word = text.lower().removeprefix("+")
        for group in [(file, _CLASS_OF[word]), *([None] if word in ("0", "-1") else [])]:
            rivals.setdefault(group, {}).setdefault(word, []).append((file, text))
    for words in rivals.values():
        if len(words) > 1:
            rarest, other, *_ = sorted(words.values(), key=lambda found: sum(profile.counts[key] for key in found))
            number, row = profile.first[rarest[0]]
            raise InputError(
                f"{pieces[number].locate(row)}, column {quoted(name)}: the label {quoted(rarest[0][1])} is a third "
                f"value beside {quoted(other[0][1])}. {_FIX}"
            )
