"""One replica in the command's own process. Ray Serve would spend more on passing a request on than a model on it."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import Thread

import uvicorn
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from scarabs.inference.serving.options import KEEP_ALIVE_SECONDS
from scarabs.inference.serving.routes import Routes


@contextmanager
def answering(routes: Routes, listener: socket.socket) -> Iterator[None]:
    """At its end, open requests get the server's timeout to finish."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
    config = uvicorn.Config(
        partial(_handle, routes),
        interface="asgi3",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        access_log=False,
        log_config=None,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=max(int(routes.options.timeout), 1),
    )
    server = uvicorn.Server(config)
    thread = Thread(target=server.run, args=([listener],), name="server", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


async def _handle(routes: Routes, scope: Scope, receive: Receive, send: Send) -> None:
    """Cancels the answer when its client goes, as Ray Serve does."""
    parts: asyncio.Queue[Message] = asyncio.Queue(1)

    async def answer() -> None:
        response = await routes.respond(Request(scope, parts.get))
        await response(scope, parts.get, send)

    async def watch() -> None:
        while (message := await receive())["type"] != "http.disconnect":
            await parts.put(message)
        answer_task.cancel()

    async with asyncio.TaskGroup() as tasks:
        watch_task, answer_task = tasks.create_task(watch()), tasks.create_task(answer())
        answer_task.add_done_callback(lambda _: watch_task.cancel())
