"""From a request to its response: the key, the route and the time limit. It knows no Ray."""

import asyncio
import json
from collections.abc import Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from scarabs.inference.predictor import Predictor
from scarabs.inference.serving.completions import responses
from scarabs.inference.serving.completions.batch import Batch
from scarabs.inference.serving.completions.reading import RequestReader
from scarabs.inference.serving.completions.requests import CHAT, MODELS, TEXT
from scarabs.inference.serving.openapi import described
from scarabs.inference.serving.options import ServerOptions
from scarabs.inference.serving.parsing import MOST_BYTES, Refusal, too_large
from scarabs.inference.serving.scoring import Scorer, Work, log_failure
from scarabs.inference.serving.turns import Turns
from scarabs.inference.snapshot import Snapshot
from scarabs.pretrained.causal.encoder import prompter_of

_METHODS = {"/predict": "POST", "/recommend": "POST", "/rank": "POST", "/health": "GET", "/openapi.json": "GET"}
_OF_OPENAI = {CHAT: "POST", TEXT: "POST", MODELS: "GET"}


class Routes:
    def __init__(
        self, predictor: Predictor, ranker: Predictor | None, options: ServerOptions, health: Mapping[str, str]
    ) -> None:
        """`health` is what /health says of the models."""
        self.options, self.methods = options, dict(_METHODS)
        scorer, batch = Scorer(predictor, ranker, options.candidates), None
        pages = {
            "/health": {"status": "ok", **health},
            "/openapi.json": described(predictor.task, scorer.by_id.recommender, needs_key=bool(options.key)),
        }
        if prompter := prompter_of(predictor.task):
            self.reader, batch = RequestReader(prompter, predictor.model, options.max_length), Batch(predictor.model)
            self.card = responses.model_card(options.model_name, self.reader.max_length)
            self.methods |= _OF_OPENAI | {f"{MODELS}/{self.card['id']}": "GET"}
            pages |= {MODELS: {"object": "list", "data": [self.card]}, f"{MODELS}/{self.card['id']}": self.card}
        self.pages = {route: json.dumps(page) for route, page in pages.items()}
        self.turns = Turns(scorer, batch)

    async def respond(self, request: Request) -> Response:
        """The caller cancels this, or the response, when the client goes."""
        path = request.scope["path"].rstrip("/")
        try:
            async with asyncio.timeout(self.options.timeout):
                return await self._respond(request, path)
        except TimeoutError:
            less = "Stream the answer" if path in _OF_OPENAI else "Send fewer rows"
            refusal = Refusal(
                504, f"The request took over {self.options.timeout:g} seconds. {less}, or raise --timeout."
            )
        except Refusal as raised:
            refusal = raised
        except Exception as error:
            log_failure("answered", error)
            refusal = Refusal(500, f"The request could not be answered: {type(error).__name__}.")
        is_openai = path in ("/v1", "/chat/completions", "/completions", "/models") or path.startswith("/v1/")
        response = json_response(*(responses.error(refusal) if is_openai else refusal.answer))
        if refusal.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    async def _respond(self, request: Request, path: str) -> Response:
        if self.options.key and not self.options.key.admits(request.headers.get("authorization", "")):
            if (request.method, path) == ("GET", "/health"):  # a load balancer's probe has no key
                return json_response(200, '{"status": "ok"}')
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise Refusal(401, message, code="invalid_api_key")
        if request.method != self.methods.get(path):
            refused = self.turns.scorer.by_id.refusals
            routes = ", ".join(f"{method} {route}" for route, method in self.methods.items() if route not in refused)
            raise Refusal(405 if path in self.methods else 404, f"The routes are {routes}.")
        if path in self.pages:
            return json_response(200, self.pages[path])
        body = await _body_of(request)
        if path not in _OF_OPENAI:
            return json_response(*await self.turns.answer(Work(body, path)))
        asked, completion = await asyncio.to_thread(self.reader.read, path, body)
        self.turns.start(completion)
        return await responses.Reply(asked, completion, self.card["id"]).response(self.options.timeout)


def loaded_routes(model: Snapshot, ranker: Snapshot | None, options: ServerOptions, device: str) -> Routes:
    health = {"model": str(model.opening.folder), "checksum": model.checksum}
    if ranker:
        health |= {"ranker": str(ranker.opening.folder), "ranker_checksum": ranker.checksum}
    return Routes(model.load(device), ranker.load(device) if ranker else None, options, health)


def json_response(status: int, text: str) -> Response:
    return Response(text.encode(errors="replace"), status, media_type="application/json")


async def _body_of(request: Request) -> bytes:
    body, stated = bytearray(), request.headers.get("content-length", "")
    if stated.isdecimal() and int(stated) > MOST_BYTES:
        raise too_large()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MOST_BYTES:
                raise too_large()
    except ClientDisconnect:
        raise Refusal(400, "The request ended early.") from None
    return bytes(body)
