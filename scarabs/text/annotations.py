"""Reading a text's entities and triples, with or without their offsets."""

from itertools import product
from typing import Any

from scarabs.data.cells import Cells, written
from scarabs.errors import quoted
from scarabs.text.words import Span, occurrences

LONGEST_ENTITY = 64  # in tokens
UNTYPED = "entity"  # a triple's subject or object that is not among the entities
_FORMS = {
    "entities": '{"text": "Paris", "type": "City", "start": 0}',
    "triples": '{"subject": "Paris", "predicate": "in", "object": "France"}',
}
Entity = tuple[Span, str]
Triple = tuple[Span, str, Span]


def _word(cells: Cells, role: str, item: dict[str, Any], *keys: str) -> str:
    value = next((item[key] for key in keys if item.get(key) is not None), "")
    if not (isinstance(value, str | int | float) and written(value).strip()):
        raise cells.bad(role, f"{quoted(item)} has no {keys[0]} as text. Write it as {_FORMS[role]}.")
    return written(value)


def _places(cells: Cells, role: str, text: str, part: str, start: int | None) -> list[Span]:
    if start is not None and not text.startswith(part, start):
        there = quoted(text[start : start + len(part)])
        raise cells.bad(role, f"the text has {there} at {start}, not {quoted(part)}. Correct the offset.")
    if not (found := occurrences(part, text) if start is None else [(start, start + len(part))]):
        raise cells.bad(role, f"the text does not hold {quoted(part)}. Copy it from there.")
    return [(start + len(part) - len(part.lstrip()), start + len(part.rstrip())) for start, _ in found]


def annotations_in(cells: Cells, text: str) -> tuple[list[Entity], list[Triple]]:
    """An entity without an offset stands for all its occurrences, and such a triple for the nearest two."""
    entities: list[Entity] = []
    for item in cells.objects("entities", _FORMS["entities"]):
        start, end = (cells.offset("entities", item.get(key)) for key in ("start", "end"))
        if start is not None and end is not None:
            item = {**item, "text": text[start:end] if item.get("text") is None else item["text"]}
        part, kind = _word(cells, "entities", item, "text"), _word(cells, "entities", item, "type", "label").strip()
        if start is not None and end not in (None, start + len(part)):
            raise cells.bad(
                "entities", f"{quoted(part)} from {start} cannot end at {end}. The end is after its last letter."
            )
        entities += [(span, kind) for span in _places(cells, "entities", text, part, start)]
    triples, listed = [], {span for span, _ in entities}
    for item in cells.objects("triples", _FORMS["triples"]):
        sides = []
        for side in ("subject", "object"):
            start = cells.offset("triples", item.get(f"{side}_start"))
            places = _places(cells, "triples", text, _word(cells, "triples", item, side), start)
            sides.append([span for span in places if span in listed] or places)
        subject, target = min(product(*sides), key=lambda pair: (pair[0] == pair[1], abs(pair[0][0] - pair[1][0])))
        triples.append((subject, _word(cells, "triples", item, "predicate", "relation").strip(), target))
        entities += [(span, UNTYPED) for span in (subject, target) if span not in listed]
    return sorted(set(entities)), sorted(set(triples))
