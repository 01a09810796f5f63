"""SQuAD's nested JSON, of articles, paragraphs and questions, as a row for each question."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.data.cells import written
from scarabs.data.formats.json_lines import unique_keys
from scarabs.data.formats.memory import table_from_rows
from scarabs.data.formats.text import BLOCK_BYTES, Text, TextFile
from scarabs.data.source import Span

_QUESTIONS = re.compile(rb'"qas"\s*:\s*\[')
_ROWS_UNDER_DATA = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*\[')
_LEVELS = ("data", "paragraphs", "qas")
_CMRC_KEYS = {"context_text": "context", "query_text": "question", "query_id": "id"}
_QUESTIONS_AT_ONCE = 4096

Row = dict[str, Any]


def looks_like_squad(head: bytes) -> bool:
    return bool(_QUESTIONS.search(head) or _ROWS_UNDER_DATA.match(head))


class SquadFile(TextFile):
    """The outer levels may be missing, and a file may hold several articles or paragraphs, one after another."""

    has_fixed_types = False
    is_divisible = False

    def __init__(self, text: Text) -> None:
        super().__init__(text)
        self.header = list(dict.fromkeys(key for row in self._questions() for key in row))

    def is_empty(self) -> bool:
        return not self.header

    def name_row(self, row: int) -> str:
        question = next(islice(self._questions(), row, None))
        return f"{self.name}, question {quoted(question['id']) if 'id' in question else row + 1}"

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        questions = self._questions()
        while rows := list(islice(questions, _QUESTIONS_AT_ONCE)):
            yield table_from_rows([{key: row.get(key) for key in columns or self.header} for row in rows], self.name)

    def _questions(self) -> Iterator[Row]:
        for value in self._values():
            is_preface = isinstance(value, dict) and list(value) == ["header"]  # as in MRQA's files
            if not is_preface:
                yield from self._below(value, {})

    def _values(self) -> Iterator[Any]:
        text = self.decode(0, b"".join(self.text.read((0, None), BLOCK_BYTES))).removeprefix("\ufeff")
        decoder, position = json.JSONDecoder(object_pairs_hook=unique_keys), 0
        while found := re.compile(r"\S").search(text, position):
            try:
                value, position = decoder.raw_decode(text, found.start())
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self.name} is not valid JSON: {error}. Check that the file is whole.") from None
            yield value

    def _below(self, value: Any, inherited: Row) -> Iterator[Row]:
        if isinstance(value, list):
            for item in value:
                yield from self._below(item, inherited)
            return
        if not isinstance(value, dict):
            raise InputError(f"{self.name} has {quoted(value)} where SQuAD has an object. Correct it.")
        own: Row = {_CMRC_KEYS.get(str(key), str(key)): cell for key, cell in value.items()}
        level = next((key for key in _LEVELS if key in own), None)
        if "question" in own:
            yield _with_plain_answers(inherited | own)
        elif level:
            yield from self._below(
                own[level], inherited | {key: own[key] for key in ("title", "context") if key in own}
            )
        else:
            raise InputError(f"{self.name} has {quoted(value)}, with no 'paragraphs', 'qas' or 'question'. Correct it.")


def _with_plain_answers(row: Row) -> Row:
    """Each as an object with a text, since CMRC has numbers among its answers and a column has one type."""
    if row.get("is_impossible") is True:
        row["answers"] = []
    if isinstance(answers := row.get("answers"), list):
        answers = [{"text": answer} if isinstance(answer, str | int | float) else answer for answer in answers]
        row["answers"] = [_with_text(answer) for answer in answers]
    return row


def _with_text(answer: Any) -> Any:
    if isinstance(answer, dict) and isinstance(answer.get("text"), int | float):
        return answer | {"text": written(answer["text"])}
    return answer
