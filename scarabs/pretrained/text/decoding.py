"""Teacher forcing and decoding for an encoder-decoder that has a `forward` and nothing more."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

IGNORED = -100
_TARGET_TOKENS_IN_A_PASS = 4096  # the model gives logits for all of them, though only the last are read


@dataclass(frozen=True)
class Convention:
    """How a model wants to be called, as a trial pass found it."""

    start: int
    end: int
    padding: int
    arguments: list[str]  # those that carry the target
    # What the first of them holds. "inputs": the start and all tokens but the last. "labels": the tokens, which the
    # model shifts. "whole": the start and the tokens, of which the model drops the last.
    holds: Literal["inputs", "labels", "whole"] = "inputs"
    unpadded: bool = False  # whether it must not be given padded sources
    generates: bool = False  # whether its own `generate` works

    def target_inputs(self, labels: Tensor) -> dict[str, Tensor]:
        """scarabs computes the loss, so the model never sees -100, which it might look up in its embeddings."""
        tokens = labels.masked_fill(labels == IGNORED, self.padding)
        whole = torch.nn.functional.pad(tokens, (1, 0), value=self.start)
        first = {"inputs": whole[:, :-1], "labels": tokens, "whole": whole}[self.holds].contiguous()
        values = {"labels": whole if self.holds == "whole" else tokens, self.arguments[0]: first}
        # The padding comes last, where no earlier token can see it.
        values["decoder_attention_mask"] = torch.ones_like(first)
        return {name: values[name] for name in self.arguments}

    def logits(self, model: Callable[..., Any], source: dict[str, Tensor], labels: Tensor) -> Tensor:
        """For each of the labels, given those before it."""
        return model(**source, **self.target_inputs(labels)).logits


class _Decoder(PreTrainedModel, GenerationMixin):
    """Passes for a causal model without a cache, so that transformers' own search can run on it."""

    def __init__(self, next_logits: Callable[[Tensor, Tensor], Tensor], device: torch.device, vocabulary: int) -> None:
        super().__init__(PreTrainedConfig(vocab_size=vocabulary))
        self.next_logits = next_logits
        self.anchor = torch.nn.Parameter(torch.zeros(1, device=device))  # `generate` asks a weight for the device

    def prepare_inputs_for_generation(self, input_ids: Tensor, rows: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"input_ids": input_ids, "rows": rows}

    def forward(self, input_ids: Tensor, rows: Tensor, **_: Any) -> CausalLMOutput:
        """`rows` says which source each sequence belongs to."""
        size = max(_TARGET_TOKENS_IN_A_PASS // input_ids.shape[1], 1)
        logits: Any = torch.cat(list(map(self.next_logits, input_ids.split(size), rows.split(size))))
        return CausalLMOutput(logits=logits[:, None])


def decode(model: Any, convention: Convention, source: dict[str, Tensor], beams: int, max_new_tokens: int) -> Tensor:
    """What `generate` would give: for each source the start token, and then the answer."""

    def next_logits(written: Tensor, rows: Tensor) -> Tensor:
        labels = torch.nn.functional.pad(written[:, 1:], (0, 1), value=convention.end)  # the last is never seen
        return convention.logits(model, {name: values[rows] for name, values in source.items()}, labels)[:, -1].clone()

    device = source["input_ids"].device
    rows = torch.arange(len(source["input_ids"]), device=device)
    starts = torch.full((len(rows), 1), convention.start, device=device)
    settings = GenerationConfig(
        num_beams=beams,
        max_new_tokens=max_new_tokens,
        eos_token_id=convention.end,
        pad_token_id=convention.padding,
        use_cache=False,
    )
    decoder: Any = _Decoder(next_logits, device, next_logits(starts[:1], rows[:1]).shape[-1])
    return decoder.generate(starts, generation_config=settings, rows=rows)
