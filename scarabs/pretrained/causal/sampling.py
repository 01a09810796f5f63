"""Answers from a model that is being trained: greedy ones, or groups that are sampled."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from scarabs.pretrained.causal.decoding import Decoder, Group
from scarabs.pretrained.causal.head import is_sharded
from scarabs.pretrained.named import longest_sequence

# Their keys, values and logits are in memory together. Further groups join as these finish.
_ANSWERS_AT_ONCE, _PROMPT_TOKENS_AT_ONCE = 256, 4096
_BLOCK = 256


def answer(
    decoder: Decoder,
    groups: Sequence[Group],
    stops: Collection[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    seeds: Sequence[Sequence[int]] = (),
) -> None:
    """Extends each answer up to a stop token or the limit. A group's samples follow from its own seed alone."""
    limit = longest_sequence(decoder.model.config)
    randoms = {id(group): np.random.default_rng(seed) for group, seed in zip(groups, seeds, strict=False)}
    waiting, running = deque(groups), list[Group]()
    with unequal_passes(decoder.model):
        while running := _filled(running, waiting):
            for group, logits in zip(running, decoder.logits(running), strict=True):
                chosen = _sampled(logits / temperature, group, randoms[id(group)]) if temperature else logits.argmax(1)
                length = group.length + 1
                is_full = length == max_new_tokens or bool(limit and len(group.prompt) + length >= limit)
                group.extend(tokens := chosen.tolist(), [is_full or token in stops for token in tokens])


def _filled(groups: Sequence[Group], waiting: deque[Group]) -> list[Group]:
    running, prompt_tokens = [group for group in groups if group.running], 0
    answers = sum(len(group.running) for group in running)
    while waiting and answers < _ANSWERS_AT_ONCE and prompt_tokens < _PROMPT_TOKENS_AT_ONCE:
        running.append(group := waiting.popleft())
        answers, prompt_tokens = answers + len(group.running), prompt_tokens + len(group.prompt)
    return running


def _sampled(logits: Tensor, group: Group, random: np.random.Generator) -> Tensor:
    """A block of the vocabulary, and then a token in it, each as the largest probability over an exponential number.

    Noise for every token would cost as much as a small model's pass. A running sum would cost little, but a rounding
    error in one probability would shift all those after it.
    """
    blocks = nn.functional.pad(logits.softmax(1), (0, -logits.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    drawn = random.standard_exponential((len(group.answers), blocks.shape[1] + _BLOCK))[group.running]
    noise = torch.tensor(drawn.clip(min=1e-30), dtype=torch.float32, device=logits.device)
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1)
    within = (blocks[torch.arange(len(block)), block] / noise[:, :_BLOCK]).argmax(1)
    return block * _BLOCK + within


@contextmanager
def unequal_passes(model: Any) -> Iterator[None]:
    """Under ZeRO-3 each pass needs all workers, so one that has finished makes dummy passes until the last has."""
    if not (is_sharded(model) and dist.get_world_size() > 1):
        yield
        return

    def is_needed_anywhere(is_needed: bool) -> bool:
        dist.all_reduce(count := torch.tensor([int(is_needed)], device=model.device))
        return bool(count)

    def announce(*_: Any) -> None:
        is_needed_anywhere(True)

    with model.register_forward_pre_hook(announce, prepend=True):
        yield
    while is_needed_anywhere(False):
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
