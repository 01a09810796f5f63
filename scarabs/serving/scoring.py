"""From the bodies of requests to their answers. Each is read alone, so that a bad one fails no other."""

import json
import logging
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from scarabs.data.formats.json_lines import MOST_NESTING, unique_keys
from scarabs.data.formats.json_outline import deepest
from scarabs.data.formats.memory import MemoryTable, table_from_rows
from scarabs.data.source import Piece
from scarabs.errors import InputError, listed, quoted
from scarabs.inference.predictor import Predictor
from scarabs.inference.reading import encoded_chunks, encoded_few
from scarabs.inference.schema import as_json
from scarabs.tasks.base import Task

MOST_BYTES, MOST_ROWS = 32 << 20, 10_000
_MOST_VALUES = 2_000_000
_FORM = 'Send {"rows": [{...}, ...]}.'
Answer = tuple[int, str]  # a status and its JSON


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.answer: Answer = status, json.dumps({"error": message})


def too_large() -> Refusal:
    return Refusal(413, f"A request may hold {MOST_BYTES >> 20} MB and {MOST_ROWS:,} rows. Send several.")


def rows_in(body: bytes) -> list[dict[str, Any]]:
    if len(body) > 2 * MOST_NESTING and deepest(body) > MOST_NESTING:
        raise Refusal(400, f"The body has over {MOST_NESTING} levels. {_FORM}")
    if body.count(b"{") + body.count(b"[") > _MOST_VALUES:  # each would take a hundred times its bytes
        raise too_large()
    try:
        request = json.loads(body, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {error}. {_FORM}") from None
    if not isinstance(request, dict) or not isinstance(rows := request.get("rows"), list):
        raise Refusal(422, f"The body needs a list under 'rows'. {_FORM}")
    if others := [key for key in request if key != "rows"]:
        raise Refusal(422, f"Unknown key {quoted(others[0])}. {_FORM}")
    if len(rows) > MOST_ROWS:
        raise too_large()
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise Refusal(422, f"The request, row {number} is {quoted(row)}, not an object. {_FORM}")
    return rows


class Scorer:
    def __init__(self, predictor: Predictor, task: Task) -> None:
        self.predictor, self.task, self.names = predictor, task, task.known().names

    def answers(self, bodies: Sequence[bytes]) -> list[Answer]:
        answers, encoded = dict[int, Answer](), dict[int, pa.Table]()
        for at, body in enumerate(bodies):
            try:
                if rows := rows_in(body):
                    encoded[at] = self._encoded_or_blamed(rows)
                else:
                    answers[at] = 200, '{"predictions": []}'
            except Exception as error:
                answers[at] = _failure(error, "read")
        answers |= self._scored(encoded) if encoded else {}
        return [answers[at] for at in range(len(bodies))]

    def _encoded_or_blamed(self, rows: list[dict[str, Any]]) -> pa.Table:
        """One list among single values makes lists of them all, so the row at fault is found by halving."""
        try:
            return self._encoded(rows)
        except InputError as error:
            place = bisect_left(range(len(rows)), True, key=lambda last: bool(self._problem(rows[: last + 1])))
            alone = self._problem(rows[place : place + 1])
            raise InputError(alone.replace("row 1", f"row {place + 1}", 1) if alone else str(error)) from None

    def _problem(self, rows: list[dict[str, Any]]) -> str | None:
        try:
            self._encoded(rows)
        except InputError as error:
            return str(error)
        return None

    def _encoded(self, rows: list[dict[str, Any]]) -> pa.Table:
        if (few := encoded_few(self.task, rows)) is not None:
            return few
        source = MemoryTable(table_from_rows(rows, "The request"), "The request")
        source.folder = None  # a client must not make the server open its files
        source.adopt(self.names)
        for name in map(source.own_name, self.task.columns(labelled=False)):
            if number := next((number for number, row in enumerate(rows, 1) if name not in row), None):
                raise InputError(f"The request, row {number} has no field {quoted(name)}. Send null for a gap.")
        choices = list(map(source.own_name, self.task.alternative_inputs()))
        for number, row in enumerate(rows, 1) if choices else ():
            if all(row.get(name) is None for name in choices):
                raise InputError(f"The request, row {number} needs one of the fields {listed(choices)}.")
        self.task.check_sources([source], labelled=False)
        return pa.concat_tables(part for _, part in encoded_chunks(self.task, Piece(source)))

    def _scored(self, encoded: dict[int, pa.Table]) -> dict[int, Answer]:
        try:
            found = iter(self.predictor.predicted(pa.concat_tables(encoded.values())).to_pylist())
            return {
                at: (200, as_json({"predictions": [next(found) for _ in range(len(rows))]}))
                for at, rows in encoded.items()
            }
        except Exception as error:
            if len(encoded) == 1:
                return dict.fromkeys(encoded, _failure(error, "scored"))
        return {at: self._scored({at: rows})[at] for at, rows in encoded.items()}


def _failure(error: Exception, doing: str) -> Answer:
    if isinstance(error, Refusal):
        return error.answer
    if isinstance(error, InputError):
        return Refusal(422, str(error)).answer
    logging.getLogger("ray.serve").error("A request could not be %s", doing, exc_info=error)
    return Refusal(422 if doing == "read" else 500, f"The rows could not be {doing}: {type(error).__name__}.").answer
