"""Choosing an answer's tokens from their logits, one by one, as transformers' `generate` chooses them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import logits_process as steps

from scarabs.pretrained.causal.generation import SEEDS


@dataclass(frozen=True)
class Penalties:
    """OpenAI's. They are added to the logits, and count the answer's tokens but not the prompt's."""

    presence: float = 0
    frequency: float = 0
    bias: Mapping[int, float] = field(default_factory=dict)

    def applied(self, logits: Tensor, answer: Tensor) -> Tensor:
        if self.presence or self.frequency:
            counts = torch.bincount(answer, minlength=len(logits))
            logits = logits - self.frequency * counts - self.presence * (counts > 0)
        if self.bias:
            tokens = torch.tensor(list(self.bias), device=logits.device)
            logits = logits.index_add(0, tokens, logits.new_tensor(list(self.bias.values())))
        return logits


@dataclass(frozen=True)
class QuickTopP:
    """transformers' `top_p` for one row. Sorting the scores without their tokens is many times as fast on a CPU."""

    top_p: float

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        rising = torch.from_numpy(np.sort(scores[0].numpy()))
        dropped = int((rising.softmax(0).cumsum(0)[:-1] <= 1 - self.top_p).sum())
        is_dropped = scores[0] < rising[dropped]
        if int(is_dropped.sum()) != dropped:  # the line runs between equal scores, and torch's sort decides which go
            return steps.TopPLogitsWarper(self.top_p)(tokens, scores)
        return scores.masked_fill(is_dropped, -torch.inf)


class Chooser:
    """For one answer. It has a generator of its own, so no other answer changes what a seed gives."""

    def __init__(
        self,
        search: Mapping[str, Any],
        penalties: Penalties,
        prompt: Sequence[int],
        stops: list[int],
        seed: int | None,
        device: torch.device,
    ) -> None:
        """`search` is from `search_keys`."""
        self.penalties, self.start, self.samples = penalties, len(prompt), bool(search.get("do_sample"))
        self.tokens = torch.tensor([prompt], device=device)
        self.processors = list(_processors(search, len(prompt), stops, str(device)))
        self.generator = torch.Generator(device)
        if seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(seed % SEEDS)

    def choose(self, logits: Tensor) -> int:
        scores = self.penalties.applied(logits, self.tokens[0, self.start :])[None].clone()
        for processor in self.processors:
            scores = processor(self.tokens, scores)
        if self.samples:
            token = torch.multinomial(scores.softmax(1), 1, generator=self.generator)
        else:
            token = scores.argmax(1, keepdim=True)
        self.tokens = torch.cat([self.tokens, token], 1)
        return int(token)


def _processors(search: Mapping[str, Any], start: int, stops: list[int], device: str) -> Iterator[Any]:
    """In the order of `generate`. `start` is the prompt's length."""
    # For each key: the value that has no effect, if that is not zero, and what applies any other.
    table: dict[str, tuple[float | None, Callable[[Any], Any]]] = {
        "sequence_bias": (None, steps.SequenceBiasLogitsProcessor),
        "repetition_penalty": (1, steps.RepetitionPenaltyLogitsProcessor),
        "no_repeat_ngram_size": (None, steps.NoRepeatNGramLogitsProcessor),
        "bad_words_ids": (None, lambda words: steps.NoBadWordsLogitsProcessor(words, stops)),
        "min_new_tokens": (None, lambda least: steps.MinNewTokensLengthLogitsProcessor(start, least, stops, device)),
        "exponential_decay_length_penalty": (
            None,
            lambda pair: steps.ExponentialDecayLengthPenalty(pair, stops, start),
        ),
        "suppress_tokens": (None, lambda tokens: steps.SuppressTokensLogitsProcessor(tokens, device)),
        "begin_suppress_tokens": (
            None,
            lambda tokens: steps.SuppressTokensAtBeginLogitsProcessor(tokens, start, device),
        ),
        "temperature": (1, steps.TemperatureLogitsWarper),
        "top_h": (None, steps.TopHLogitsWarper),
        "top_k": (None, steps.TopKLogitsWarper),
        "top_p": (1, QuickTopP if device == "cpu" else steps.TopPLogitsWarper),
        "min_p": (None, steps.MinPLogitsWarper),
        "typical_p": (1, steps.TypicalLogitsWarper),
        "epsilon_cutoff": (None, steps.EpsilonLogitsWarper),
        "eta_cutoff": (None, lambda eta: steps.EtaLogitsWarper(eta, device=device)),
    }
    if search.get("do_sample"):
        search = {"top_k": 50, **search}  # transformers' default
    for key, (neutral, build) in table.items():
        if (value := search.get(key)) and value != neutral:
            yield build(value)
