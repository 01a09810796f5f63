"""One replica: its routes, and the batching of requests that arrive together."""

import asyncio
import json

from ray import serve
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from scarabs.cluster.own_code import install
from scarabs.cluster.workarounds import keep_replica_on_loopback
from scarabs.errors import InputError
from scarabs.inference.opening import Opening
from scarabs.inference.predictor import Predictor
from scarabs.serving.openapi import described
from scarabs.serving.scoring import MOST_BYTES, Answer, Refusal, Scorer, too_large

MOST_BATCHED = 64
_METHODS = {"/predict": "POST", "/health": "GET", "/openapi.json": "GET"}


class Replica:
    def __init__(self, opening: Opening, code: bytes, threads: int) -> None:
        import torch

        keep_replica_on_loopback()
        install(code)
        torch.set_num_threads(threads)
        self.problem: str | None = None
        try:
            task = opening.task()
            self.scorer = Scorer(Predictor(opening.folder, task), task)
            self.pages = {"/health": '{"status": "ok"}', "/openapi.json": json.dumps(described(task))}
        except InputError as error:  # for the command to report, without Serve's retries and traceback
            self.problem = str(error)

    async def loading_problem(self) -> str | None:
        return self.problem

    async def __call__(self, request: Request) -> Response:
        try:
            status, text = await self._answer(request)
        except Refusal as refusal:
            status, text = refusal.answer
        return Response(text.encode(errors="replace"), status, media_type="application/json")

    async def _answer(self, request: Request) -> Answer:
        path = request.scope["path"].rstrip("/")
        if request.method != _METHODS.get(path):
            routes = ", ".join(f"{method} {route}" for route, method in _METHODS.items())
            raise Refusal(405 if path in _METHODS else 404, f"The routes are {routes}.")
        if self.problem:
            raise Refusal(503, "The model could not be loaded.")
        return (200, self.pages[path]) if path in self.pages else await self._batched(await _body_of(request))

    # No request waits for company: a batch is whatever arrived while the last one ran.
    @serve.batch(max_batch_size=MOST_BATCHED, batch_wait_timeout_s=0)
    async def _batched(self, bodies: list[bytes]) -> list[Answer]:
        return await asyncio.to_thread(self.scorer.answers, bodies)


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
