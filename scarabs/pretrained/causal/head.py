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

from scarabs.pretrained.causal.attention import boundaries, uses_flash
from scarabs.pretrained.causal.loss import Squash, chunk_rows, log_probabilities
from scarabs.pretrained.compact_layers import plain_matrix
from scarabs.training.world import on_device

_ATTENTION = {"full_attention", "sliding_attention"}


class Wanted(NamedTuple):
    places: Tensor  # in the flattened batch
    targets: Tensor
    summed: bool
    term_of: Callable[[Any], Tensor] | None = None  # from the model's own output: a term to return beside them
    needs_logits: bool = False  # whether that reads the full logits


class Scoring:
    """Gives a model the keyword `wanted`. With it, the output is those tokens' log-probabilities."""

    def __init__(self, model: Any) -> None:
        self.head: nn.Module = model.get_output_embeddings()
        self.vocabulary = model.config.get_text_config().vocab_size
        self.squash = self._find_squash(model)
        forward = model.forward

        def scoring_forward(*inputs: Any, wanted: Wanted | None = None, **keys: Any) -> Any:
            if wanted is None:
                return forward(*inputs, **keys)
            return self._score(partial(forward, *inputs, **keys), wanted)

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
        agrees = logits.shape == probe.shape and torch.allclose(logits.float(), squash(probe), atol=1e-4)
        return squash if agrees else None

    def _score(self, run: Callable[[], Any], wanted: Wanted) -> Tensor | tuple[Tensor, Tensor]:
        if self.squash is None or wanted.needs_logits:
            output = run()
            found = _picked(output.logits.flatten(0, 1)[wanted.places], wanted.targets)
            found = found.sum(0, keepdim=True) if wanted.summed else found
        else:
            results: list[Tensor] = []
            # Added last, so that it sees the output after DeepSpeed's own hooks.
            with (
                self.head.register_forward_hook(lambda head, inputs, output: results.append(output)),
                self._head_as(partial(self._in_head, self.head.forward, self.squash, wanted)),
            ):
                output = run()
            found = results[0][0, 0]
        return (found, wanted.term_of(output)) if wanted.term_of else found

    def _in_head(self, plain: Callable[[Tensor], Tensor], squash: Squash, wanted: Wanted, hidden: Tensor) -> Tensor:
        head, hidden = self.head, hidden.flatten(0, 1).index_select(0, wanted.places)
        if (weight := plain_matrix(head)) is not None:
            return log_probabilities(hidden, weight, head.bias, wanted.targets, squash, wanted.summed)[None, None]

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
def _logits(model: Any, tokens: list[list[int]], positions: list[int]) -> Tensor:
    """Each row has the same `positions`."""
    inputs = {"input_ids": torch.tensor(tokens), "position_ids": torch.tensor([positions] * len(tokens))}
    if uses_flash(model) and positions.count(0) > 1:
        inputs |= boundaries(inputs["position_ids"].numpy())
    return model(**on_device(inputs, model.device), use_cache=False).logits.float()


def sees_ahead(model: Any) -> bool:
    """transformers gives encoders such as BERT a language model's head too."""
    # In one pass, since under ZeRO-3 the first may round the weights otherwise than the next.
    first, second = _logits(model, [[5, 6, 7], [5, 6, 8]], [0, 1, 2])
    return bool((first[:2] - second[:2]).std() > 1e-4 * first.std())


def has_only_attention(model: Any) -> bool:
    """A recurrent layer carries its state along a row, and chunked attention counts its chunks from the row's start."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return _ATTENTION.issuperset(kinds) and not any(isinstance(layer, nn.Conv1d) for layer in model.modules())


def keeps_packed_examples_apart(model: Any) -> bool:
    """Whether, under the attention that the model has now, what follows a restart of the positions is as if alone."""
    # New weights may pass on too little for the trial to see, and training would then make it more.
    if not has_only_attention(model):
        return False
    rows = 1 if uses_flash(model) else 2  # as training has one, or several
    alone = _logits(model, [[5, 6, 7]], [0, 1, 2])
    first, second = (_logits(model, [[*before, 5, 6, 7]] * rows, [0, 1, 0, 1, 2])[:, 2:] for before in ([3, 4], [8, 9]))
    rounding = 0.05 if uses_flash(model) else 1e-3  # the former is in half precision
    return bool((first - second).std() <= 1e-4 * alone.std() and (first - alone).std() <= rounding * alone.std())
