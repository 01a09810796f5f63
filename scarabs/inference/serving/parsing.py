"""A request's body as rows, within the server's limits."""

import json
from collections.abc import Iterator
from typing import Any

from scarabs.core.errors import quoted, suggestion
from scarabs.data.formats.json_lines import MOST_NESTING, unique_keys
from scarabs.data.formats.json_outline import deepest

MOST_BYTES, MOST_ROWS = 32 << 20, 10_000
MOST_ROW_LETTERS = 2_000_000  # one text is tokenized without a pause, in a hundred times its size
_SLICE_LETTERS = 500_000
_MOST_VALUES, _FREE_CELLS = 2_000_000, 200_000
_FORM = 'Send {"rows": [{...}, ...]}.'
# What a request may ask of a table's model. `background` names files, so only the server's own settings can.
ANSWERS = ("probabilities", "threshold", "explain")
# For each route: the keys that it needs, those that it also takes, and an example.
FORMS = {
    "/predict": (["rows"], ["events", *ANSWERS], _FORM),
    "/recommend": (["user"], ["top_k", "exclude", "among", "context", "events"], 'Send {"user": 7, "top_k": 10}.'),
    "/rank": (["user", "items"], ["context", "events", "top_k"], 'Send {"user": 7, "items": [12, 40]}.'),
}
Answer = tuple[int, str]  # a status and its JSON
Rows = list[dict[str, Any]]


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        """OpenAI's routes also give the `param` at fault, and a `code` that clients know."""
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.answer: Answer = status, json.dumps({"error": message})


def too_large() -> Refusal:
    return Refusal(413, f"A request may hold {MOST_BYTES >> 20} MB and {MOST_ROWS:,} rows. Send several.")


def object_in(body: bytes, form: str) -> dict[str, Any]:
    """`form` says what to send instead."""
    if len(body) > 2 * MOST_NESTING and deepest(body) > MOST_NESTING:
        raise Refusal(400, f"The body has over {MOST_NESTING} levels. {form}")
    if body.count(b"{") + body.count(b"[") > _MOST_VALUES:  # each would take a hundred times its bytes
        raise too_large()
    try:
        request = json.loads(body, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {error}. {form}") from None
    if not isinstance(request, dict):
        raise Refusal(422, f"The body is not an object. {form}")
    return request


def request_in(body: bytes, route: str) -> dict[str, Any]:
    """With the fields that the route needs, and no others than it takes."""
    required, optional, form = FORMS[route]
    request = object_in(body, form)
    if others := [key for key in request if key not in (*required, *optional)]:
        hint = suggestion(others[0][:200], [*required, *optional], "keys")
        raise Refusal(422, f"Unknown key {quoted(others[0])}. {hint} {form}")
    if absent := [key for key in required if key not in request]:
        raise Refusal(422, f"The body needs {quoted(absent[0])}. {form}")
    return request


def rows_in(request: dict[str, Any]) -> Rows:
    if not isinstance(rows := request["rows"], list):
        raise Refusal(422, f"The body needs a list under 'rows'. {_FORM}")
    if len(rows) > MOST_ROWS:
        raise too_large()
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise Refusal(422, f"The request, row {number} is {quoted(row)}, not an object. {_FORM}")
    # A table has a cell for every key in every row.
    keys = len({key for row in rows for key in row})
    if keys * len(rows) > max(_FREE_CELLS, 10 * sum(map(len, rows))):
        raise Refusal(
            422, f"The request has {keys:,} different keys, and each row only a few. Send the model's fields."
        )
    return rows


def slices_of(rows: Rows, has_images: bool) -> Iterator[tuple[int, Rows]]:
    """Runs of rows that are quick to encode, each with the number of rows before it."""
    start = letters = 0
    for end, row in enumerate(rows, 1):
        size = len(str(row))
        if size > MOST_ROW_LETTERS and not has_images:
            raise Refusal(413, f"The request, row {end} has over {MOST_ROW_LETTERS:,} characters. Shorten it.")
        letters += size
        if letters >= _SLICE_LETTERS or end == len(rows):
            yield start, rows[start:end]
            start, letters = end, 0
