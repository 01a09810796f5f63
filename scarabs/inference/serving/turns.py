"""The one thread that runs a replica's model, and the order in which requests get it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from scarabs.inference.serving.completions.batch import Batch, Completion
from scarabs.inference.serving.parsing import Answer
from scarabs.inference.serving.scoring import Scorer, Work, failure

MOST_BATCHED = 64


class Turns:
    """No request waits for company: a batch is whatever arrived while the last one ran."""

    def __init__(self, scorer: Scorer, batch: Batch | None) -> None:
        self.scorer, self.batch = scorer, batch
        self._thread = ThreadPoolExecutor(1, "model")
        self._works: deque[tuple[Work, asyncio.Event]] = deque()
        self._running: asyncio.Task[None] | None = None

    async def answer(self, work: Work) -> Answer:
        is_answered = asyncio.Event()
        self._works.append((work, is_answered))
        self._keep_running()
        try:
            await is_answered.wait()
        finally:  # the task is cancelled when its client goes, but nothing can cancel the thread
            work.is_abandoned = True
        assert work.answer
        return work.answer

    def start(self, completion: Completion) -> None:
        assert self.batch
        self.batch.add(completion)
        self._keep_running()

    def _keep_running(self) -> None:
        if not self._running or self._running.done():
            self._running = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._works or (self.batch and self.batch.is_busy):
            began = time.monotonic()
            if self._works:
                await self._score()
            # A slice of /predict may be whole answers, and a step is one token. So both get the same time.
            until = time.monotonic() + (time.monotonic() - began)
            while self.batch and self.batch.is_busy:
                for completion in await self._in_thread(self.batch.step):
                    completion.progress.set()
                if time.monotonic() >= until:
                    break

    async def _score(self) -> None:
        taken = [self._works.popleft() for _ in range(min(len(self._works), MOST_BATCHED))]
        try:
            await self._in_thread(self.scorer.take_turn, [work for work, _ in taken])
        except Exception as error:
            answer = failure(error, "scored")
            for work, _ in taken:
                work.answer = work.answer or answer
        for work, is_answered in taken:
            if work.answer:
                is_answered.set()
            elif not work.is_abandoned:
                self._works.append((work, is_answered))

    async def _in_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
