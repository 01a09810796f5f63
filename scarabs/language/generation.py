"""Continuing prompts, up to a token that ends the answer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from scarabs.job import Generation
from scarabs.pretrained.sources import longest_sequence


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
    if len(prompts) > 1 and width + settings.max_new_tokens > limit:  # each gets all the room that it has
        return [continued(model, tokenizer, [prompt], stops, settings)[0] for prompt in prompts]
    inputs = torch.tensor([[stops[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    sampling = (
        {"temperature": max(settings.temperature, 1e-5), "top_p": settings.top_p, "top_k": 0}
        if settings.temperature
        else {}
    )
    decoders = [_Decoder(tokenizer, prompt, stops) for prompt in prompts]
    # transformers fills what is unset from the model's own settings, which would make these mean something else.
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with torch.random.fork_rng(
            [model.device] if model.device.type == "cuda" else [], enabled=settings.seed is not None
        ):
            if settings.seed is not None:
                torch.manual_seed(settings.seed)
            tokens = model.generate(
                input_ids=inputs.to(model.device),
                attention_mask=mask.long().to(model.device),
                max_new_tokens=min(settings.max_new_tokens, limit - width),
                do_sample=bool(sampling),
                eos_token_id=stops,
                pad_token_id=stops[0],
                use_cache=True,
                streamer=write and _Stream(decoders[0], write),
                **sampling,
            )
    finally:
        model.generation_config = own
    return [decoder.decode(row) for decoder, row in zip(decoders, tokens[:, width:].tolist(), strict=True)]
