"""Reading a text's entities, triples and answers, with or without their offsets."""

from collections.abc import Iterable
from itertools import chain, product
from typing import Any

from scarabs.core.errors import quoted
from scarabs.data.cells import Cells, written
from scarabs.pretrained.text.spans.offsets import Mark, spans_of
from scarabs.pretrained.text.spans.words import Span, occurrences

UNTYPED = "entity"  # a triple's subject or object that is not among the entities
_FORMS = {
    "entities": '{"text": "Paris", "type": "City", "start": 0}',
    "triples": '{"subject": "Paris", "predicate": "in", "object": "France"}',
    "answers": '{"text": "Paris", "answer_start": 17}',
}
Part = Mark | str  # without an offset, its text is looked up
Entity = tuple[Span, str]
Triple = tuple[Span, str, Span]


def _word(cells: Cells, role: str, item: dict[str, Any], *keys: str) -> str:
    value = next((item[key] for key in keys if item.get(key) is not None), "")
    if not (isinstance(value, str | int | float) and written(value).strip()):
        raise cells.bad(role, f"{quoted(item)} has no {keys[0]} as text. Write it as {_FORMS[role]}.")
    return written(value)


def _offset(cells: Cells, role: str, item: dict[str, Any], *keys: str) -> int | None:
    return cells.offset(role, next((item[key] for key in keys if item.get(key) is not None), None))


def _entities(cells: Cells) -> list[tuple[Part, str]]:
    found: list[tuple[Part, str]] = []
    for item in cells.objects("entities", _FORMS["entities"]):
        start, end = (_offset(cells, "entities", item, key, f"{key}_offset") for key in ("start", "end"))
        if start is not None and end is not None and item.get("text") is None:
            part: Part = Mark("entities", start, end, None)
        else:
            text = _word(cells, "entities", item, "text")
            part = text if start is None else Mark("entities", start, end, text)
        found.append((part, _word(cells, "entities", item, "type", "label").strip()))
    return found


def _triples(cells: Cells) -> list[tuple[Part, str, Part]]:
    found = []
    for item in cells.objects("triples", _FORMS["triples"]):
        if "from_id" in item:
            found.append(_relation(cells, item))
            continue
        sides: list[Part] = []
        for side in ("subject", "object"):
            text, start = _word(cells, "triples", item, side), _offset(cells, "triples", item, f"{side}_start")
            sides.append(text if start is None else Mark("triples", start, None, text))
        found.append((sides[0], _word(cells, "triples", item, "predicate", "relation").strip(), sides[1]))
    return found


def _relation(cells: Cells, item: dict[str, Any]) -> tuple[Part, str, Part]:
    """Between the ids of two entities, as Doccano writes it."""
    ids = [entity.get("id") for entity in cells.objects("entities", _FORMS["entities"])]
    parts = {number: part for number, (part, _) in zip(ids, _entities(cells), strict=True) if number is not None}
    if not (item["from_id"] in parts and item.get("to_id") in parts):
        raise cells.bad("triples", f"{quoted(item)} names an id that none of the entities has. Correct it.")
    return parts[item["from_id"]], _word(cells, "triples", item, "type", "label").strip(), parts[item["to_id"]]


def _marks(parts: Iterable[object]) -> list[Mark]:
    return [part for part in parts if isinstance(part, Mark)]


def marks_of_annotations(cells: Cells) -> tuple[str, list[Mark]]:
    return cells.text("text"), _marks(chain(*_entities(cells), *_triples(cells)))


def annotations_in(cells: Cells, text: str) -> tuple[list[Entity], list[Triple]]:
    """An entity without an offset stands for all its occurrences, and such a triple for the nearest two."""
    given_entities, given_triples = _entities(cells), _triples(cells)
    marked = spans_of(cells, text, _marks(chain(*given_entities, *given_triples)))

    def places(role: str, part: Part) -> list[Span]:
        if not (found := [marked[part]] if isinstance(part, Mark) else occurrences(part, text)):
            raise cells.bad(role, f"the text does not hold {quoted(part)}. Copy it from there.")
        return [_trimmed(text, *span) for span in found]

    entities = [(span, kind) for part, kind in given_entities for span in places("entities", part)]
    triples, listed = [], {span for span, _ in entities}
    for subject_part, predicate, object_part in given_triples:
        sides = [places("triples", part) for part in (subject_part, object_part)]
        sides = [[span for span in side if span in listed] or side for side in sides]
        subject, target = min(product(*sides), key=lambda pair: (pair[0] == pair[1], abs(pair[0][0] - pair[1][0])))
        triples.append((subject, predicate, target))
        entities += [(span, UNTYPED) for span in (subject, target) if span not in listed]
    return sorted(set(entities)), sorted(set(triples))


def _trimmed(text: str, start: int, end: int) -> Span:
    part = text[start:end]
    return start + len(part) - len(part.lstrip()), start + len(part.rstrip())


def _answers(cells: Cells) -> list[Part]:
    cell = cells.nested("answers")
    plain = [cell] if isinstance(cell, str | int | float) else cell
    if isinstance(plain, list) and all(isinstance(item, str | int | float) for item in plain):
        given: list[dict[str, Any]] = [{"text": item} for item in plain]
    else:
        given = cells.objects("answers", _FORMS["answers"])
    found: list[Part] = []
    for answer in given:
        if not isinstance(answer.get("text"), str | int | float):
            raise cells.bad("answers", f"{quoted(answer)} has no text. Write it as {_FORMS['answers']}.")
        if (text := written(answer["text"])).strip():
            is_unlocated = answer.get("answer_start") == -1  # as CMRC writes it
            start = None if is_unlocated else _offset(cells, "answers", answer, "answer_start", "start")
            found.append(text if start is None else Mark("answers", start, None, text))
    return found


def marks_of_answers(cells: Cells) -> tuple[str, list[Mark]]:
    return cells.text("context"), _marks(_answers(cells))


def answers_in(cells: Cells, context: str) -> tuple[list[str], Span | None]:
    """All their texts, which are scored, and the span of the first that is in the context, which is learnt."""
    answers = _answers(cells)
    marked = spans_of(cells, context, _marks(answers))
    texts = [str(answer.text) if isinstance(answer, Mark) else answer for answer in answers]
    for answer in answers:
        if found := [marked[answer]] if isinstance(answer, Mark) else occurrences(answer, context):
            return texts, found[0]
    if texts:
        raise cells.bad("answers", f"the context does not hold {quoted(texts[0])}. Copy the answer from it.")
    return [], None
