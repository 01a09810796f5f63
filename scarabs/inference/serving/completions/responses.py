"""Answers in OpenAI's forms: whole, or as a stream of server-sent events."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from scarabs.inference.serving.completions.batch import Completion
from scarabs.inference.serving.completions.choices import Piece
from scarabs.inference.serving.completions.requests import ChatRequest, TextRequest
from scarabs.inference.serving.parsing import Answer, Refusal
from scarabs.pretrained.causal.chats.calls import ID_LENGTH, Call


def model_card(name: str, max_length: int) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "scarabs",
        "max_model_len": max_length,
    }


def error(refusal: Refusal) -> Answer:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    found = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    return refusal.status, json.dumps({"error": found})


class Reply:
    def __init__(self, request: ChatRequest | TextRequest, completion: Completion, model: str) -> None:
        self.request, self.completion, self.is_chat = request, completion, isinstance(request, ChatRequest)
        self.echoes = [prompt.echo for prompt in completion.prompts for _ in prompt.choices]
        self.unfinished = len(self.echoes)
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self.head = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def response(self, timeout: float) -> Response:
        """A stream begins after its first step, so that it can still be refused. `timeout` is for each later one."""
        try:
            if self.request.stream:
                return _Stream(self._events(await self._next_pieces(), timeout), self.completion)
            return JSONResponse(await self._whole())
        except BaseException:  # also the cancellation when the client goes or its time is up
            self.completion.is_abandoned = True
            raise

    async def _next_pieces(self) -> list[Piece]:
        completion = self.completion
        await completion.progress.wait()
        completion.progress.clear()
        if completion.failure:
            raise completion.failure
        pieces = [completion.pieces.popleft() for _ in range(len(completion.pieces))]
        self.unfinished -= sum(bool(piece.finish_reason) for piece in pieces)
        return pieces

    def _usage(self) -> dict[str, int]:
        prompts = self.completion.prompts
        read = sum(len(prompt.tokens) for prompt in prompts)
        written = sum(choice.count for prompt in prompts for choice in prompt.choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def _whole(self) -> dict[str, Any]:
        texts, choices = list(self.echoes), {}
        while self.unfinished:
            for piece in await self._next_pieces():
                texts[piece.choice] += piece.text
                if piece.finish_reason:
                    choices[piece.choice] = self._whole_choice(piece, texts[piece.choice])
        return self.head | {"choices": [choices[index] for index in sorted(choices)], "usage": self._usage()}

    def _whole_choice(self, last: Piece, text: str) -> dict[str, Any]:
        if not self.is_chat:
            return _choice(last.choice, last.finish_reason, text=text)
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if last.calls:
            message |= {"content": text or None, "tool_calls": list(map(_tool_call, last.calls))}
        return _choice(last.choice, last.finish_reason, message=message)

    async def _events(self, first: list[Piece], timeout: float) -> AsyncIterator[str]:
        if self.is_chat:
            starts = [_choice(index, delta={"role": "assistant", "content": ""}) for index in range(len(self.echoes))]
        else:
            starts = [_choice(index, text=echo) for index, echo in enumerate(self.echoes) if echo]
        yield "".join(self._chunk([start]) for start in starts) + self._chunks(first)
        try:
            while self.unfinished:
                async with asyncio.timeout(timeout):
                    pieces = await self._next_pieces()
                if pieces:
                    yield self._chunks(pieces)
        except TimeoutError:
            yield _event(error(Refusal(504, f"No token came for {timeout:g} seconds. Raise --timeout."))[1])
        except Refusal as refusal:
            yield _event(error(refusal)[1])
        else:
            usage = self._chunk([], self._usage()) if self.request.stream_options.include_usage else ""
            yield usage + _event("[DONE]")

    def _chunks(self, pieces: Sequence[Piece]) -> str:
        choices = []
        for index, text, finish_reason, calls in pieces:
            if not self.is_chat:
                choices.append(_choice(index, finish_reason, text=text))
                continue
            if text:
                choices.append(_choice(index, delta={"content": text}))
            for number, call in enumerate(calls):
                choices.append(_choice(index, delta={"tool_calls": [{"index": number} | _tool_call(call)]}))
            if finish_reason:
                choices.append(_choice(index, finish_reason, delta={}))
        return "".join(self._chunk([choice]) for choice in choices)

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
        counted = {"usage": usage} if self.request.stream_options.include_usage else {}
        return _event(json.dumps(self.head | {"choices": choices} | counted))


class _Stream(StreamingResponse):
    def __init__(self, events: AsyncIterator[str], completion: Completion) -> None:
        # Without the second header, nginx would hold the events back.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self.completion = completion

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        finally:
            self.completion.is_abandoned = True


def _choice(index: int, finish_reason: str | None = None, **content: Any) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _tool_call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": secrets.token_hex(ID_LENGTH)[:ID_LENGTH], "type": "function", "function": function}


def _event(data: str) -> str:
    return f"data: {data}\n\n"
