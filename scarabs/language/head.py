"""Lets any causal model score chosen tokens without its full logits.

The work happens inside the head's own call, where ZeRO-3 has gathered its weights, and the result leaves as the
model's output, where DDP looks for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from scarabs.language.loss import Squash, chunk_rows, log_probabilities

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


class Wanted(NamedTuple):
    places: Tensor  # in the flattened batch
    targets: Tensor
    summed: bool


class Scoring:
    """Gives a model the keyword `wanted`. With it, the output is those tokens' log-probabilities."""

    def __init__(self, model: Any) -> None:
        self.head: nn.Module = model.get_output_embeddings()
        self.vocabulary = model.config.get_text_config().vocab_size
        self.squash = self._find_squash(model)
        forward = model.forward

        def scoring_forward(*inputs: Any, wanted: Wanted | None = None, **keys: Any) -> Any:
            return (
                forward(*inputs, **keys) if wanted is None else self._score(partial(forward, *inputs, **keys), wanted)
            )

        scoring_forward.__wrapped__ = forward  # type: ignore[attr-defined]  # `generate` reads the signature
        model.forward = scoring_forward

    @contextmanager
    def _head_as(self, replacement: Callable[..., Tensor]) -> Iterator[None]:
        own = vars(self.head).get("forward")
        self.head.forward = replacement
        try:
            yield
        finally:
            del self.head.forward
            if own:
                self.head.forward = own

    @torch.no_grad()
    def _find_squash(self, model: Any) -> Squash | None:
        """What the config says is tried on the model itself. `None` if it does something else to its logits."""
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        squash = Squash(scale, getattr(config, "final_logit_softcapping", None))
        probe = torch.linspace(-60, 60, self.vocabulary, device=model.device).expand(1, 2, -1)
        with self._head_as(lambda hidden: probe.clone()):
            logits = model(input_ids=probe.new_zeros(1, 2, dtype=torch.long), use_cache=False).logits
        return (
            squash if logits.shape == probe.shape and torch.allclose(logits.float(), squash(probe), atol=1e-4) else None
        )

    def _score(self, run: Callable[[], Any], wanted: Wanted) -> Tensor:
        if self.squash is None:
            found = _picked(run().logits.flatten(0, 1)[wanted.places], wanted.targets)
            return found.sum(0, keepdim=True) if wanted.summed else found
        results: list[Tensor] = []
        # Added last, so that it sees the output after DeepSpeed's own hooks.
        with (
            self.head.register_forward_hook(lambda head, inputs, output: results.append(output)),
            self._head_as(partial(self._in_head, self.head.forward, self.squash, wanted)),
        ):
            run()
        return results[0][0, 0]

    def _in_head(self, plain: Callable[[Tensor], Tensor], squash: Squash, wanted: Wanted, hidden: Tensor) -> Tensor:
        head, hidden = self.head, hidden.flatten(0, 1).index_select(0, wanted.places)
        if type(head) is nn.Linear:
            return log_probabilities(hidden, head.weight, head.bias, wanted.targets, squash, wanted.summed)[None, None]

        def of_chunk(states: Tensor, targets: Tensor) -> Tensor:  # a head that peft has wrapped
            return _picked(squash(plain(states).float()), targets)

        # Under ZeRO-3 each call of the wrapped head is a collective, so every worker must make as many.
        is_sharded = any(hasattr(parameter, "ds_id") for parameter in head.parameters())
        if is_sharded:
            found = of_chunk(hidden, wanted.targets)
        else:
            size = chunk_rows(self.vocabulary, hidden.device)
            chunks = zip(hidden.split(size), wanted.targets.split(size), strict=True)
            found = torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
        return (found.sum(0, keepdim=True) if wanted.summed else found)[None, None]


def _picked(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")


@torch.no_grad()
def _logits(model: Any, tokens: list[int], positions: list[int]) -> Tensor:
    tokens_and_positions = (torch.tensor([row], device=model.device) for row in (tokens, positions))
    inputs = dict(zip(("input_ids", "position_ids"), tokens_and_positions, strict=True))
    return model(**inputs, use_cache=False).logits[0].float()


def sees_ahead(model: Any) -> bool:
    """transformers gives encoders such as BERT a language model's head too."""
    first, second = (_logits(model, [5, 6, last], [0, 1, 2]) for last in (7, 8))
    return bool((first[:2] - second[:2]).std() > 1e-4 * first.std())


def keeps_packed_examples_apart(model: Any) -> bool:
    """Whether positions that restart make the model treat what follows as alone. A recurrent layer would not."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    # New weights may pass on too little for the trial to see, and training would then make it more.
    if not _ATTENTION.issuperset(kinds) or any(isinstance(layer, nn.Conv1d) for layer in model.modules()):
        return False
    alone = _logits(model, [5, 6, 7], [0, 1, 2])
    first, second = (_logits(model, [*before, 5, 6, 7], [0, 1, 0, 1, 2])[2:] for before in ([3, 4], [8, 9]))
    return bool((first - second).std() <= 1e-4 * alone.std() and (first - alone).std() <= 0.05 * alone.std())
