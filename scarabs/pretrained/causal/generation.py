"""Continuing prompts, up to a token that ends the answer."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from transformers import GenerationConfig

from scarabs.core.job import Generation
from scarabs.pretrained.named import longest_sequence

SEEDS = 1 << 64  # that torch takes
# What is followed of a model's generation_config. The rest concerns caches, lengths and the form of the output.
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_OF_BEAMS = ("num_beams", "length_penalty", "early_stopping")
_OF_ANY_SEARCH = (
    "repetition_penalty",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "sequence_bias",
    "suppress_tokens",
    "begin_suppress_tokens",
    "min_new_tokens",
    "exponential_decay_length_penalty",
    "renormalize_logits",
)


class AnswerText:
    """An answer's text, token by token. Each is decoded after those before it, since some tokenizers drop a space
    that stands first."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self.backend = tokenizer.backend_tokenizer
        self._go_on_from(prompt)

    def add(self, token: int) -> str:
        """The text that is new. It is empty while some of a letter's bytes are missing."""
        self.waiting.append(token)
        if (text := self.rest()).endswith("\ufffd"):
            return ""
        self._go_on_from(self.context + self.waiting)
        return text

    def rest(self) -> str:
        """What `add` has held back."""
        return self._decoded(self.context + self.waiting)[len(self._decoded(self.context)) :]

    def _go_on_from(self, tokens: Sequence[int]) -> None:
        self.context, self.waiting = list(tokens[-8:]), list[int]()
        while self._decoded(self.context).startswith("\ufffd"):  # the end of a letter's bytes
            self.context.pop(0)

    def _decoded(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens, False)


class _Stream:
    """What `generate` calls with the prompt, and then with each new token."""

    def __init__(self, text: AnswerText, stops: Sequence[int], write: Callable[[str], object]) -> None:
        self.text, self.stops, self.write, self.has_prompt = text, stops, write, False

    def put(self, tokens: torch.Tensor) -> None:
        if self.has_prompt and (token := int(tokens)) not in self.stops:
            self.write(self.text.add(token))
        self.has_prompt = True

    def end(self) -> None:
        self.write(self.text.rest())


def answer_text(tokenizer: Any, prompt: Sequence[int], tokens: Sequence[int], stops: Sequence[int]) -> str:
    """Up to the first of the `stops`."""
    text = AnswerText(tokenizer, prompt)
    return "".join(map(text.add, takewhile(lambda token: token not in stops, tokens))) + text.rest()


def search_keys(own: GenerationConfig, settings: Generation) -> dict[str, Any]:
    """How each token is chosen: by the model's own settings, with the stated ones laid over them."""
    names = (*_OF_SAMPLING, *_OF_BEAMS, *_OF_ANY_SEARCH)
    keys = {name: value for name in names if (value := getattr(own, name, None)) is not None}
    keys |= settings.model_dump(include=set(names), exclude_none=True)
    if settings.temperature == 0:
        return {name: keys[name] for name in _OF_ANY_SEARCH if name in keys}
    # Each of these would have no effect on a greedy search.
    asks_to_sample = settings.temperature or settings.top_k or settings.min_p or (settings.top_p or 1) < 1
    if not (own.do_sample or asks_to_sample) or keys.get("temperature") == 0:
        return {name: value for name, value in keys.items() if name not in _OF_SAMPLING}
    if not own.do_sample:
        keys.setdefault("top_k", 0)  # transformers would take 50, which neither the model nor the user has asked for
    return keys | {"do_sample": True, "temperature": max(float(keys.get("temperature", 1)), 1e-5)}


def continued(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Sequence[int]],
    stops: list[int],
    settings: Generation,
    write: Callable[[str], object] | None = None,
) -> list[str]:
    """`write` is given the text of a single prompt's answer as it comes."""
    width = max(map(len, prompts))
    limit = longest_sequence(model.config) or width + settings.max_new_tokens
    search = search_keys(model.generation_config, settings)
    # Alone, each prompt gets all the room that it has, and no padding counts as an n-gram.
    if len(prompts) > 1 and (width + settings.max_new_tokens > limit or search.get("no_repeat_ngram_size")):
        return [continued(model, tokenizer, [prompt], stops, settings)[0] for prompt in prompts]
    # A repetition penalty counts the padding too, so that is a token which the prompt has anyway.
    inputs = torch.tensor([[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    can_stream = search.get("num_beams", 1) == 1
    # transformers would fill in the rest of the model's own settings.
    own, model.generation_config = model.generation_config, GenerationConfig()
    devices = [model.device] if model.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices, enabled=settings.seed is not None):
            if settings.seed is not None:
                torch.manual_seed(settings.seed % SEEDS)
            tokens = model.generate(
                input_ids=inputs.to(model.device),
                attention_mask=mask.long().to(model.device),
                max_new_tokens=min(settings.max_new_tokens, limit - width),
                eos_token_id=stops,
                pad_token_id=stops[0],
                use_cache=True,
                streamer=_Stream(AnswerText(tokenizer, prompts[0]), stops, write) if write and can_stream else None,
                **search,
            )
    finally:
        model.generation_config = own
    rows = zip(prompts, tokens[:, width:].tolist(), strict=True)
    answers = [answer_text(tokenizer, prompt, row, stops) for prompt, row in rows]
    if write and not can_stream:
        write(answers[0])
    return answers
