"""Continuing prompts, up to a token that ends the answer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from scarabs.core.job import Generation
from scarabs.pretrained.named import longest_sequence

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


class _Stream:
    """What `generate` calls with the prompt, and then with each new token."""

    def __init__(self, decoder: "_Decoder", write: Callable[[str], object]) -> None:
        self.decoder, self.write, self.written = decoder, write, 0
        self.tokens: list[int] | None = None

    def put(self, tokens: torch.Tensor) -> None:
        self.tokens = [] if self.tokens is None else self.tokens + tokens.flatten().tolist()
        self._catch_up(self.decoder.decode(self.tokens).rstrip("\ufffd"))  # a letter's bytes may not all be there yet

    def end(self) -> None:
        self._catch_up(self.decoder.decode(self.tokens or []))

    def _catch_up(self, text: str) -> None:
        self.write(text[self.written :])
        self.written = max(self.written, len(text))


class _Decoder:
    """Decodes after the prompt's last tokens, since some tokenizers drop a space that stands first."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[int]) -> None:
        self.backend, self.stops, self.context = tokenizer.backend_tokenizer, stops, list(prompt[-8:])
        while self.backend.decode(self.context, False).startswith("\ufffd"):  # the end of a letter's bytes
            self.context.pop(0)

    def decode(self, tokens: Sequence[int]) -> str:
        end = next((at for at, token in enumerate(tokens) if token in self.stops), len(tokens))
        before, after = (self.backend.decode(self.context + list(tokens[:at]), False) for at in (0, end))
        return after[len(before) :]


def _search_keys(own: GenerationConfig, settings: Generation) -> dict[str, Any]:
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
    search = _search_keys(model.generation_config, settings)
    # Alone, each prompt gets all the room that it has, and no padding counts as an n-gram.
    if len(prompts) > 1 and (width + settings.max_new_tokens > limit or search.get("no_repeat_ngram_size")):
        return [continued(model, tokenizer, [prompt], stops, settings)[0] for prompt in prompts]
    # A repetition penalty counts the padding too, so that is a token which the prompt has anyway.
    inputs = torch.tensor([[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    can_stream = search.get("num_beams", 1) == 1
    decoders = [_Decoder(tokenizer, prompt, stops) for prompt in prompts]
    # transformers would fill in the rest of the model's own settings.
    own, model.generation_config = model.generation_config, GenerationConfig()
    devices = [model.device] if model.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices, enabled=settings.seed is not None):
            if settings.seed is not None:
                torch.manual_seed(settings.seed)
            tokens = model.generate(
                input_ids=inputs.to(model.device),
                attention_mask=mask.long().to(model.device),
                max_new_tokens=min(settings.max_new_tokens, limit - width),
                eos_token_id=stops,
                pad_token_id=stops[0],
                use_cache=True,
                streamer=_Stream(decoders[0], write) if write and can_stream else None,
                **search,
            )
    finally:
        model.generation_config = own
    answers = [decoder.decode(row) for decoder, row in zip(decoders, tokens[:, width:].tolist(), strict=True)]
    if write and not can_stream:
        write(answers[0])
    return answers
