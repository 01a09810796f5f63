"""Which tokens a masked language model must guess, and a pass that computes its head only there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from scarabs.core.hashing import seeded
from scarabs.pretrained.text.batches import IGNORED

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Masker:
    """BERT's masking (Devlin et al. 2019). Special tokens are never chosen, and never put in."""

    rate: float
    mask: int
    is_ordinary: np.ndarray  # for each token of the vocabulary
    ordinary: np.ndarray  # the ids of those

    @classmethod
    def of(cls, tokenizer: Any, rate: float) -> Masker:
        is_ordinary = np.ones(len(tokenizer), bool)
        is_ordinary[tokenizer.all_special_ids] = False
        return cls(rate, tokenizer.mask_token_id, is_ordinary, np.flatnonzero(is_ordinary))

    def count(self, tokens: np.ndarray) -> int:
        """How many are chosen, whatever the seeds. Even the shortest text has one."""
        candidates = int(self.is_ordinary[tokens].sum())
        return min(max(round(self.rate * candidates), 1), candidates)

    def masked(self, tokens: np.ndarray, *seeds: int) -> dict[str, np.ndarray]:
        """Of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""
        candidates = np.flatnonzero(self.is_ordinary[tokens])
        chosen = candidates[np.argsort(seeded(candidates, *seeds, 0))[: self.count(tokens)]]
        tenths = seeded(chosen, *seeds, 1) % np.uint64(10)
        random = self.ordinary[seeded(chosen, *seeds, 2) % np.uint64(len(self.ordinary))]
        inputs, targets = tokens.copy(), np.full(len(tokens), IGNORED)
        inputs[chosen] = np.select([tenths < 8, tenths == 8], [self.mask, random], tokens[chosen])
        targets[chosen] = tokens[chosen]
        return {"tokens": inputs, "targets": targets}


class ChosenLogits:
    """Gives a model the keyword `chosen`, which marks places of the batch. With it, the output is their logits.

    A head over the whole vocabulary costs half as much as DistilBERT's layers, so it is given only those states.
    """

    def __init__(self, model: Any) -> None:
        self.forward = model.forward
        self.encoder = (model.get_base_model() if hasattr(model, "peft_config") else model).base_model
        self.spares_the_rest = self._passes_trial(model)
        self.__wrapped__ = self.forward  # for those who read the signature
        model.forward = self

    def __call__(self, *inputs: Any, chosen: Tensor | None = None, **keys: Any) -> Any:
        if chosen is None:
            return self.forward(*inputs, **keys)
        return self._only_at(chosen, keys) if self.spares_the_rest else self.forward(**keys).logits[chosen]

    def _only_at(self, chosen: Tensor, inputs: dict[str, Any]) -> Tensor:
        def select(encoder: Any, _: Any, output: Any) -> None:
            output["last_hidden_state"] = output["last_hidden_state"][chosen][None]

        with self.encoder.register_forward_hook(select):
            return self.forward(**inputs).logits[0]

    def _passes_trial(self, model: Any) -> bool:
        """Whether the head reads nothing but each place's own last state."""
        import torch

        tokens = torch.tensor([[5, 6, 7, 8], [9, 8, 7, 6]], device=model.device)
        inputs, chosen = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, tokens % 2 == 0
        was_training = model.training
        model.eval()
        try:
            with torch.no_grad():
                whole, found = self.forward(**inputs).logits[chosen], self._only_at(chosen, inputs)
        except (KeyError, TypeError, IndexError, RuntimeError, ValueError):
            return False
        finally:
            model.train(was_training)
        return found.shape == whole.shape and torch.allclose(found, whole, rtol=1e-3, atol=1e-3)
