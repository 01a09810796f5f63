"""A language model behind `scarabs serve` and OpenAI's client: its answers, its rate, and a client that leaves."""

import asyncio
import time
from typing import Any

import openai
import psutil
from common import arguments, cpu_seconds, report, server

import scarabs

TOPICS = ["a lighthouse", "an old clock", "a river", "a beetle", "a long winter", "a market", "a violin", "a bridge"]
CHATS = [[{"role": "user", "content": f"Write a long story about {topic}."}] for topic in TOPICS]
SETTINGS = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.1}]


async def streamed(client: openai.AsyncOpenAI, chat: Any, tokens: int, settings: dict[str, Any]) -> tuple[str, int]:
    """The answer, and its number of tokens."""
    keys = {"max_tokens": tokens, "stream_options": {"include_usage": True}, "extra_body": settings}
    chunks = [
        chunk async for chunk in await client.chat.completions.create(model="", messages=chat, stream=True, **keys)
    ]
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]), chunks[-1].usage.completion_tokens


async def load(
    client: openai.AsyncOpenAI, process: psutil.Process, chats: list[Any], tokens: int, settings: dict[str, Any]
) -> tuple[list[str], float, float]:
    """A client for each chat, all at once. Their answers, and the tokens a second and a CPU second of the server."""
    began, used = time.perf_counter(), cpu_seconds(process)
    answers, counts = zip(
        *await asyncio.gather(*(streamed(client, chat, tokens, settings) for chat in chats)), strict=True
    )
    return list(answers), sum(counts) / (time.perf_counter() - began), sum(counts) / (cpu_seconds(process) - used)


async def seconds_after_leaving(client: openai.AsyncOpenAI, process: psutil.Process) -> float:
    """Of the server's CPU, in the three seconds after a client has left a long answer."""
    async with await client.chat.completions.create(
        model="", messages=CHATS[0], max_tokens=1000, stream=True
    ) as chunks:
        for _ in range(5):
            await anext(chunks)
    used = cpu_seconds(process)
    await asyncio.sleep(3)
    return cpu_seconds(process) - used


async def measured(name: str, url: str, process: psutil.Process, tokens: int, compared: int) -> list[list[Any]]:
    client, model, rows = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none"), scarabs.load(name), []
    await load(client, process, CHATS, 2, {})
    for settings in SETTINGS:
        _, *alone = await load(client, process, CHATS[:1], tokens, settings)
        answers, *together = await load(client, process, CHATS, tokens, settings)
        predicted = [model.predict({"messages": chat}, max_new_tokens=tokens, **settings) for chat in CHATS[:compared]]
        equal = sum(found[0]["prediction"] == answer for found, answer in zip(predicted, answers, strict=False))
        rates = [f"{one:.1f}; {eight:.1f}; {eight / one:.2f}" for one, eight in zip(alone, together, strict=True)]
        rows.append([" ".join(f"{key}={value}" for key, value in settings.items()), *rates, f"{equal} of {compared}"])
    print(f"CPU seconds of the server after a client left: {await seconds_after_leaving(client, process):.2f}")
    return rows


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    parser.add_argument("--compared", type=int, default=2, help="how many answers predict gives too")
    parser.add_argument("--replicas", type=int, default=1)
    options = parser.parse_args()
    with server(options.model, "--replicas", options.replicas) as (address, serving):
        table = asyncio.run(measured(options.model, address, serving, options.tokens, options.compared))
    report(["Settings", "Tokens a second: one client; eight; ratio", "A CPU second", "Equal to predict's"], table)
