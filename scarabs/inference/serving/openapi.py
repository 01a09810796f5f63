"""The description of a model's routes, in OpenAPI 3.1."""

from typing import Any

import scarabs
from scarabs.inference.serving.parsing import MOST_ROWS
from scarabs.tables.encoder import FeatureEncoder
from scarabs.training.tasks.task import Task

_SINGLE, _LIST = ["string", "number", "boolean", "null"], ["array", "string", "null"]
_TYPES = {"sequence": _LIST, "vector": _LIST, "object": ["object", *_LIST]}


def _row(task: Task) -> dict[str, Any]:
    needed = task.encoder.columns(labelled=False)
    kinds = task.encoder.column_kinds() if isinstance(task.encoder, FeatureEncoder) else {}
    fields = {
        name: {"type": _TYPES.get(kinds[name], _SINGLE), "description": kinds[name]} if name in kinds else {}
        for name in needed or task.encoder.alternative_inputs()
    }
    return {"type": "object", "properties": fields, "required": needed}


def _with_json(description: str, key: str, schema: dict[str, Any]) -> dict[str, Any]:
    body = {"type": "object", "properties": {key: schema}, "required": [key]}
    return {"description": description, "content": {"application/json": {"schema": body}}}


def described(task: Task) -> dict[str, Any]:
    rows, text = {"type": "array", "items": _row(task), "maxItems": MOST_ROWS}, {"type": "string"}
    refusals = {"400": "Not JSON", "413": "Too large", "422": "A bad row or field", "504": "Out of time"}
    answers = {status: _with_json(meaning, "error", text) for status, meaning in refusals.items()}
    predictions = _with_json(
        "One for each row, in order", "predictions", {"type": "array", "items": {"type": "object"}}
    )
    predict = {
        "requestBody": _with_json("Raw rows", "rows", rows) | {"required": True},
        "responses": {"200": predictions, **answers},
    }
    health = {"responses": {"200": _with_json("The model is loaded", "status", text)}}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"scarabs: {task.name}", "version": scarabs.__version__},
        "paths": {"/predict": {"post": predict}, "/health": {"get": health}},
    }
