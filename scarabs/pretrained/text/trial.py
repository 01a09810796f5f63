"""Trial passes through a user's own encoder-decoder: how it wants to be called, and what is wrong with it."""

import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from scarabs.core.errors import InputError
from scarabs.models.custom.calls import differ, named_failure, refuse_probabilities, trial_mode
from scarabs.models.loading import quietly
from scarabs.pretrained.text.decoding import Convention

# All differ, so that no axis can pass for another.
_ROWS, _SOURCE_LENGTH, _TARGET_LENGTH = 2, 5, 4


@dataclass(frozen=True)
class Tried:
    convention: Convention
    longest_source: int
    longest_target: int


def try_model(model: Any, special: Convention, vocabulary: int, source_length: int, target_length: int) -> Tried:
    """`special` has the special tokens. The model is tried on sources and targets of up to these lengths."""
    model.set_unpadded(False)
    with trial_mode(model), quietly(), warnings.catch_warnings(action="ignore"):
        trial = _Trial(model, special, vocabulary)
        trial.find_arguments()
        trial.find_shift()
        trial.check()
        convention = replace(trial.convention, unpadded=trial.sees_padding())
        return Tried(
            replace(convention, generates=not convention.unpadded and trial.generates()),
            _longest(lambda length: trial.takes(length, _TARGET_LENGTH), _SOURCE_LENGTH, source_length),
            _longest(lambda length: trial.takes(_SOURCE_LENGTH, length), _TARGET_LENGTH, target_length),
        )


def _longest(takes: Callable[[int], bool], least: int, most: int) -> int:
    """A table of positions may have a size that no config tells."""
    if most <= least or takes(most):
        return most
    return least + bisect_left(range(least + 1, most), True, key=lambda length: not takes(length))


class _Trial:
    def __init__(self, model: Any, convention: Convention, vocabulary: int) -> None:
        self.model, self.name, self.convention, self.vocabulary = model, type(model).__name__, convention, vocabulary
        special = convention.start, convention.end, convention.padding
        # The highest ids, which a table that is too small lacks.
        self.words = torch.tensor([token for token in range(vocabulary) if token not in special][-7:])
        self.source, self.labels = self._tokens(_ROWS, _SOURCE_LENGTH), self._tokens(_ROWS, _TARGET_LENGTH, 3)

    def _tokens(self, rows: int, length: int, first: int = 0) -> Tensor:
        return self.words[(first + torch.arange(rows * length)) % len(self.words)].view(rows, length)

    def _logits(self, source: Tensor, labels: Tensor) -> Tensor:
        mask = (source != self.convention.padding).long()
        return self._run({"input_ids": source, "attention_mask": mask} | self.convention.target_inputs(labels))

    def _run(self, inputs: dict[str, Tensor]) -> Tensor:
        with named_failure(self.name, inputs):
            return self.model(**inputs).logits

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"In a trial pass, {self.name}.forward {problem}")

    def find_arguments(self) -> None:
        """It gets no labels unless it fails without them, since its own loss would be wasted work."""
        signature, failures = self.model.own_signature, list[InputError]()
        targets = [name for name in ("decoder_input_ids", "labels") if signature.name_for(name)]
        if not targets and not signature.takes_any:
            raise self._refusal("takes no target. Give it an argument decoder_input_ids, or choose another task.")
        mask = ["decoder_attention_mask"] if "decoder_attention_mask" in signature.names else []
        for arguments in targets[:1] or ["decoder_input_ids"], targets or ["labels"]:
            self.convention = replace(self.convention, arguments=arguments + mask)
            try:
                self._logits(self.source, self.labels)
            except InputError as error:
                failures.append(error)
            else:
                return
        raise failures[-1]

    def find_shift(self) -> None:
        """The last token of what it is given counts only if the model takes that as its decoder's input."""
        logits = self._logits(self.source, self.labels)
        if logits.isnan().any():
            raise self._refusal(
                "gives NaN, as attention does where all is masked. attention_mask holds 1 for a token, so torch's "
                "padding mask is attention_mask == 0. If the model masks config.pad_token_id, model.tokenizer needs a "
                "padding token that is not also its start token, or leave that key out."
            )
        if logits.ndim == 3 and logits.shape[:2] == (_ROWS, _TARGET_LENGTH - 1):
            self.convention = replace(self.convention, holds="whole")
            return
        if logits.ndim != 3 or logits.shape[:2] != (_ROWS, _TARGET_LENGTH):
            raise self._refusal(
                f"gives logits of the shape {tuple(logits.shape)} for {_ROWS} targets of {_TARGET_LENGTH} tokens. "
                "Return them as (batch, target length, vocabulary)."
            )
        inputs = {"input_ids": self.source, "attention_mask": torch.ones_like(self.source)}
        inputs |= self.convention.target_inputs(self.labels)
        first = self.convention.arguments[0]
        inputs[first] = self._changed(inputs[first], -1)
        if not differ(logits, self._run(inputs)):
            self.convention = replace(self.convention, holds="labels")

    def _changed(self, tokens: Tensor, place: int) -> Tensor:
        changed = tokens.clone()
        changed[:, place] = torch.where(tokens[:, place] == self.words[0], self.words[1], self.words[0])
        return changed

    def check(self) -> None:
        logits = self._logits(self.source, self.labels)
        if logits.shape[-1] < self.vocabulary:
            raise self._refusal(
                f"gives {logits.shape[-1]:,} logits for each place, and the tokenizer has {self.vocabulary:,} tokens. "
                "Size its last layer by config.vocab_size."
            )
        refuse_probabilities(logits, self.name)
        for place in range(_TARGET_LENGTH):
            changed = self._logits(self.source, self._changed(self.labels, place))
            if differ(logits[:, : place + 1], changed[:, : place + 1]):
                raise self._refusal(
                    "lets the decoder see the tokens that it is to predict, so it would learn to copy them and fail in "
                    "use. Give it a causal mask: tgt_mask=nn.Transformer.generate_square_subsequent_mask(length)."
                )
        if not differ(logits, self._logits(self._changed(self.source, 1), self.labels)):
            raise self._refusal(
                "gives the same logits for different sources. attention_mask holds 1 for a token, so torch's padding "
                "mask is attention_mask == 0."
            )
        if differ(logits[:1], self._logits(self.source[:1], self.labels[:1])):
            raise self._refusal(
                "mixes the rows of a batch. Batches come first, so give torch's layers batch_first=True."
            )

    def sees_padding(self) -> bool:
        padded = torch.nn.functional.pad(self.source, (0, 2), value=self.convention.padding)
        return differ(self._logits(self.source, self.labels), self._logits(padded, self.labels))

    def takes(self, source_length: int, target_length: int) -> bool:
        try:
            self._logits(self._tokens(1, source_length), self._tokens(1, target_length))
        except InputError:
            return False
        return True

    def generates(self) -> bool:
        """Inheriting `generate` is not enough: it would give a model that keeps no cache only the newest token."""
        if not self.model.can_generate():
            return False
        inputs = {"input_ids": self.source, "attention_mask": torch.ones_like(self.source)}
        lengths = {"min_new_tokens": _TARGET_LENGTH, "max_new_tokens": _TARGET_LENGTH}
        keys = {**inputs, **lengths, "use_cache": True, "do_sample": False}
        try:
            self.model.generate(**keys, num_beams=2)
            found = self.model.generate(**keys, num_beams=1, output_logits=True, return_dict_in_generate=True)
            forced = self.convention.logits(self.model, inputs, found.sequences[:, 1:])
            return not differ(forced, torch.stack(found.logits, 1))
        except Exception:  # whatever it lacks, scarabs decodes for it
            return False
