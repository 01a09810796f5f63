"""Lets any causal model score chosen tokens without its full logits.

The work happens inside the head's own call, where ZeRO-3 has gathered its weights, and the result leaves as the
model's output, where DDP looks for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from scarabs.pretrained.causal.attention import boundaries, uses_flash
from scarabs.pretrained.causal.loss import Squash, chunk_rows, log_probabilities
from scarabs.pretrained.causal.packing import with_shared_prompts
from scarabs.pretrained.compact_layers import plain_matrix
from scarabs.training.world import on_device

_ATTENTION = {"full_attention", "sliding_attention"}


class Wanted(NamedTuple):
    places: Tensor  # in the flattened batch
    targets: Tensor
    summed: bool
    term_of: Callable[[Any], Tensor] | None = None  # from the model's own output: a term to return beside them
    needs_logits: bool = False  # whether that reads the full logits
    temperature: float = 1.0  # divides the logits
    # From some of the places, as a slice, and their logits in fp32: what to return in place of the log-probabilities.
    of_logits: Callable[[slice, Tensor], Tensor] | None = None

    def found_in(self, rows: slice, logits: Tensor) -> Tensor:
        if self.of_logits:
            return self.of_logits(rows, logits)
        return -nn.functional.cross_entropy(logits / self.temperature, self.targets[rows], reduction="none")


class Scoring:
    """Gives a model the keyword `wanted`. With it, the output is those tokens' log-probabilities."""

    def __init__(self, model: Any) -> None:
        self.head: Any = model.get_output_embeddings()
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
            found = wanted.found_in(slice(None), output.logits.flatten(0, 1)[wanted.places].float())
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
        if (weight := plain_matrix(head)) is not None and not wanted.of_logits:
            squash = squash.cooled(wanted.temperature)
            return log_probabilities(hidden, weight, head.bias, wanted.targets, squash, wanted.summed)[None, None]

        def of_chunk(rows: slice, states: Tensor) -> Tensor:
            return wanted.found_in(rows, squash(plain(states).float()))

        # Under ZeRO-3 each call of a head that peft has wrapped is a collective, so every worker must make as many.
        if weight is None and is_sharded(head):
            found = of_chunk(slice(None), hidden)
        else:
            size = max(chunk_rows(self.vocabulary, hidden.device) // 4, 1)  # autograd makes several copies
            chunks = [(slice(at * size, (at + 1) * size), states) for at, states in enumerate(hidden.split(size))]
            found = torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
        return (found.sum(0, keepdim=True) if wanted.summed else found)[None, None]

    def logits_by_slice(self, run: Callable[[], Any], places: Tensor) -> Callable[[slice], Tensor]:
        """Runs the model as far as its head. The result computes the logits of some of the places, in fp32."""
        if (squash := self.squash) is None:
            logits = run().logits.flatten(0, 1)[places]
            return lambda rows: logits[rows].float()
        states: list[Tensor] = []

        def keep(hidden: Tensor) -> Tensor:
            states.append(hidden.flatten(0, 1)[places])
            return hidden[..., :1]

        with self._head_as(keep):
            run()
        return lambda rows: squash(self.head(states[0][rows]).float())


def is_sharded(module: nn.Module) -> bool:
    """By ZeRO-3, under which every forward pass gathers the weights from all workers."""
    return any(hasattr(parameter, "ds_id") for parameter in module.parameters())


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


def windows_of(config: Any) -> list[int | None]:
    """For each layer, how many tokens it looks back over, if not all."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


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


@torch.no_grad()
def takes_shared_prompts(model: Any) -> bool:
    """Whether it follows the mask by which answers read one copy of their prompt. That has no sliding window."""
    if any(windows_of(model.config.get_text_config())):
        return False
    arrays = with_shared_prompts([np.array([~5, ~6, 3, 4, 9]), np.array([~5, ~6, 7, 8])])
    inputs = {name: torch.tensor(arrays[name]) for name in ("input_ids", "position_ids", "attention_mask")}
    shared = model(**on_device(inputs, model.device), use_cache=False).logits[0, -1].float()
    alone = _logits(model, [[5, 6, 7]], [0, 1, 2])[0, -1]
    return bool((shared - alone).std() <= 1e-3 * alone.std())
