"""The description of a model's routes, in OpenAPI 3.1."""

from collections.abc import Sequence
from typing import Any

import scarabs
from scarabs.core.errors import listed
from scarabs.inference.by_id.fields import MOST_ITEMS, MOST_LISTED
from scarabs.inference.by_id.recommender import Recommender, can_recommend
from scarabs.inference.serving.completions.requests import CHAT, MODELS, TEXT
from scarabs.inference.serving.parsing import FORMS, MOST_ROWS
from scarabs.pretrained.causal.encoder import prompter_of
from scarabs.tables.encoder import FeatureEncoder
from scarabs.tables.tabular import TabularObjective
from scarabs.training.tasks.task import Task

_SINGLE, _LIST = ["string", "number", "boolean", "null"], ["array", "string", "null"]
_TYPES = {"sequence": _LIST, "vector": _LIST, "object": ["object", *_LIST]}
_TEXT, _ID = {"type": "string"}, {"type": ["integer", "string"]}


def _row(task: Task) -> dict[str, Any]:
    columns = needed = task.encoder.columns(labelled=False)
    if events := task.encoder.events:  # a row may bring what would be looked up, but need not
        needed = events.inputs_for(columns)
        columns = [*needed, *columns, *filter(None, [events.log.time])]
    kinds = task.encoder.column_kinds() if isinstance(task.encoder, FeatureEncoder) else {}
    fields: dict[str, Any] = {
        name: {"type": _TYPES.get(kinds[name], _SINGLE), "description": kinds[name]} if name in kinds else {}
        for name in columns or task.encoder.alternative_inputs()
    }
    if can_recommend(task):
        fields = {"top_k": {"type": ["integer", "null"]}, "exclude": {"type": _LIST}, "among": {"type": _LIST}} | fields
    return _object(fields, needed)


def _object(properties: dict[str, Any], required: Sequence[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def _closed(properties: dict[str, Any], required: Sequence[str]) -> dict[str, Any]:
    return _object(properties, required) | {"additionalProperties": False}


def _list(of: dict[str, Any], most: int) -> dict[str, Any]:
    return {"type": "array", "items": of, "maxItems": most}


def _with_json(description: str, **properties: dict[str, Any]) -> dict[str, Any]:
    schema = _object(properties, list(properties))
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _post(route: str, known: dict[str, Any], answer: dict[str, Any], also_needs: Sequence[str] = ()) -> dict[str, Any]:
    """`known` has the schema of each key that the model can use."""
    required, optional, _ = FORMS[route]
    request = _closed({key: known[key] for key in (*required, *optional) if key in known}, [*required, *also_needs])
    refusals = {"400": "Not JSON", "413": "Too large", "422": "A bad row or field", "504": "Out of time"}
    answers = {status: _with_json(meaning, error=_TEXT) for status, meaning in refusals.items()}
    body = {"required": True, "content": {"application/json": {"schema": request}}}
    return {route: {"post": {"requestBody": body, "responses": {"200": answer, **answers}}}}


def _by_id(recommender: Recommender) -> dict[str, Any]:
    def entries(fields: Sequence[str]) -> dict[str, Any]:
        row = _closed({name: {} for name in fields}, [recommender.item])
        return _list({"anyOf": [_ID, row]}, MOST_ITEMS)

    known = {
        "user": {"type": [*_ID["type"], "null"], "description": "The user's id, or null for an unknown visitor"},
        "top_k": {"type": "integer", "minimum": 1, "description": "How many items to return"},
        "exclude": _list(_ID, MOST_LISTED) | {"description": "Items that are never returned"},
        "among": _list(_ID, MOST_LISTED) | {"description": "The only items that may be returned"},
        "items": entries(recommender.item_fields) | {"description": "Ids, or objects with values of their own"},
    }
    if any(model.uses_events for model in recommender.models):
        known["events"] = entries(recommender.event_fields) | {"description": "The user's newest, oldest first"}
    scores = {"type": "array", "items": {"type": ["number", "null"]}}
    answer = _with_json("The best item first", items={"type": "array", "items": _ID}, scores=scores)
    routes = {"/rank": recommender.models[-1:]}
    fields: dict[str, Any] = {name: {} for name in recommender.context_fields}
    if recommender.retriever:
        routes["/recommend"] = recommender.models
    paths: dict[str, Any] = {}
    for route, models in routes.items():
        needed = list(dict.fromkeys(name for model in models for name in model.required))
        context = _closed(fields, needed if route == "/recommend" else [])  # in /rank, the items may bring them
        if needed:
            context["description"] = f"The model reads {listed(needed, len(needed))}"
        asks_context = needed and route == "/recommend"
        paths |= _post(route, known | {"context": context}, answer, ["context"] if asks_context else [])
    return paths


def _of_openai() -> dict[str, Any]:
    answers = {"responses": {"200": {"description": "As in OpenAI's API"}}}
    body = {"requestBody": {"required": True} | _with_json("As in OpenAI's API")}
    return {CHAT: {"post": body | answers}, TEXT: {"post": body | answers}, MODELS: {"get": answers}}


def described(task: Task, recommender: Recommender | None = None, needs_key: bool = False) -> dict[str, Any]:
    known = {"rows": _list(_row(task), MOST_ROWS)}
    if isinstance(task.encoder, FeatureEncoder) and task.encoder.events and task.encoder.events.keeps_events:
        known["events"] = _list({"type": "object"}, MOST_ITEMS) | {"description": "Newer rows of the log"}
    if isinstance(task.objective, TabularObjective):
        known["explain"] = {"type": "boolean", "description": "Adds each column's contribution"}
        kinds = {head["kind"] for head in task.objective.encoder.heads()}
        if kinds != {"number"}:
            known["probabilities"] = {"type": "boolean", "description": "Adds every class's probability"}
        if "binary" in kinds:
            known["threshold"] = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
    predictions = _with_json("One for each row, in order", predictions={"type": "array", "items": {"type": "object"}})
    health = {"/health": {"get": {"responses": {"200": _with_json("The model is loaded", status=_TEXT)}}}}
    paths = _post("/predict", known, predictions) | (_by_id(recommender) if recommender else {})
    bearer = {
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}],
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": f"scarabs: {task.name}", "version": scarabs.__version__},
        "paths": paths | (_of_openai() if prompter_of(task) else {}) | health,
        **(bearer if needs_key else {}),
    }
