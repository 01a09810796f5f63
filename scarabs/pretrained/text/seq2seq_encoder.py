"""Sources and targets as tokens, and the trial of a user's own encoder-decoder."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from scarabs.core import plugins
from scarabs.core.errors import InputError, optional
from scarabs.core.job import Job
from scarabs.core.settings.base import Count, Settings, parse
from scarabs.core.storage import Place
from scarabs.data.cells import Cells
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.named import settled_length
from scarabs.pretrained.text.encoder import TextEncoder, training_sizes
from scarabs.pretrained.text.spans.words import WORD
from scarabs.training.tasks.encoder import Findings, Roles, Tallies, Use
from scarabs.training.tasks.rows import Example

if TYPE_CHECKING:
    from scarabs.pretrained.text.decoding import Convention


_BLEU_ORDER = 4  # BLEU is 0 for outputs of fewer words, also for perfect ones
_TOKENIZING = threading.Lock()  # a tokenizer switches to its target language and back


class _Search(Settings):
    beams: Count
    max_new_tokens: Count


class Seq2SeqEncoder(TextEncoder):
    roles = Roles(inputs=("source",), labels=("target",))
    stored = (*TextEncoder.stored, "prefix", "max_target_length", "beams", "max_new_tokens")
    prefix: str
    max_target_length: int
    beams: int
    max_new_tokens = 0
    has_short_targets = False
    convention: dict[str, Any] | None = None  # how a user's own model is called

    def check_config(self, job: Job, config: Any) -> None:
        optional("sacrebleu")
        super().check_config(job, config)

    def longest(self, config: Any) -> int | None:
        """A trial pass measures it for a user's own model."""
        return None if own_class(config) else super().longest(config)

    def text_columns(self) -> list[str]:
        return list(self.names.values())

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        data = job.data
        limit = self.longest(self.model_source.start_config(job))
        self.max_target_length = settled_length(
            data.max_target_length, limit, 256, self.model_source.start(job).name, "max_target_length"
        )
        self.prefix, self.beams = data.prefix, data.beams or 4
        summary = self.fit_tokenizer(job, shares, mapper, findings)
        if own_class(self.model_source.start_config(job)):
            self._try_own_model(job, findings)
        findings.add_columns(summary | {"Length": f"{self.max_length:,}"})

    def _try_own_model(self, job: Job, findings: Findings) -> None:
        """With new weights, since only its code is on trial."""
        from scarabs.models.custom.heads import padding_warning
        from scarabs.pretrained.building import drawn
        from scarabs.pretrained.text.decoding import Convention
        from scarabs.pretrained.text.trial import try_model

        tokenizer = self.tokens.tokenizer
        named, overrides = self.model_source.start(job), self.model_source.model_of(job)[1]
        if not self.model_source.is_trained:
            overrides = self.config_keys(self.model_source.start_config(job)) | overrides
        model = drawn(named, overrides)
        special = Convention(self._start_token(model.config), tokenizer.eos_token_id, tokenizer.pad_token_id, [])
        vocabulary = len(tokenizer)
        if self.model_source.is_trained:
            vocabulary -= len(self.tokens.new)  # their rows are added later
        tried = try_model(model, special, vocabulary, self.max_length, self.max_target_length)
        for key, longest in ("max_length", tried.longest_source), ("max_target_length", tried.longest_target):
            setattr(self, key, settled_length(getattr(job.data, key), longest, longest, named.name, key))
        tokenizer.model_max_length = self.max_length
        self.convention = asdict(tried.convention)
        if tried.convention.unpadded:
            findings.warnings.append(padding_warning(type(model).__name__))

    def _start_token(self, config: Any) -> int:
        """Of a user's own model: the one that its config names, if any."""
        from scarabs.models.custom.config import own_names

        names = ["decoder_start_token_id", *own_names(config, "bos_token_id")]
        stated = [token for name in names if (token := getattr(config, name, None)) is not None]
        return stated[0] if stated else self._new_start_token()

    def _new_start_token(self) -> int:
        """Not the padding, as in T5, since a model may mask that wherever it stands."""
        tokenizer = self.tokens.tokenizer
        tokens = tokenizer.bos_token_id, tokenizer.cls_token_id
        return next((token for token in tokens if token not in (None, tokenizer.pad_token_id)), tokenizer.eos_token_id)

    def _tokens(self, cells: Cells, text: str, is_target: bool) -> list[int]:
        """They end with the end token, whether or not the tokenizer adds it."""
        tokenizer = self.tokens.tokenizer
        key = "text_target" if is_target else "text"
        with _TOKENIZING:
            tokens = tokenizer(**{key: text}, verbose=False)["input_ids"]
            if tokenizer.eos_token_id not in tokens[-2:]:
                tokens = tokenizer(**{key: text}, add_special_tokens=False, verbose=False)["input_ids"]
                tokens.append(tokenizer.eos_token_id)
        most = self.max_target_length if is_target else self.max_length
        cells.tally["long target" if is_target else "truncated"] += len(tokens) > most
        self.count_unknown(tokens, cells.tally)
        return tokens if len(tokens) <= most else [*tokens[: most - 1], tokens[-1]]

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        example: Example = {"tokens": self._tokens(cells, self.prefix + cells.text("source"), False)}
        if use == "predict":
            return [example]
        if cells.get("target") is None:
            raise cells.bad("target", "the target is missing. Fill it in.")
        example["second"] = self._tokens(cells, target := cells.text("target"), True)
        cells.tally[f"target of {len(example['second'])}"] += 1
        cells.tally["short target"] += len(WORD.findall(target)) < _BLEU_ORDER
        return [example | {"about": json.dumps(target) if use == "score" else None}]

    def remarks(self) -> Mapping[str, str]:
        cut = f"targets lose their end to data.max_target_length ({self.max_target_length:,})"
        return {**super().remarks(), "long target": cut}

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        """A model that never ends its answer then wastes little time."""
        super().review_tallies(tallies, findings)
        if sizes := training_sizes(tallies, "target"):
            self.max_new_tokens = min(max(sizes) * 3 // 2 + 4, self.max_target_length - 1)
            self.has_short_targets = 2 * tallies["train"]["short target"] >= sum(sizes.values())

    def fill_defaults(self, job: Job) -> Job:
        job = super().fill_defaults(job)
        return job.updated(data={"max_target_length": self.max_target_length, "beams": self.beams})

    def config_keys(self, config: Any) -> dict[str, Any]:
        keys, tokenizer = super().config_keys(config), self.tokens.tokenizer
        if own_class(config):
            return keys | self._own_config_keys(config)
        forced = {"forced_eos_token_id": tokenizer.eos_token_id} if hasattr(config, "forced_eos_token_id") else {}
        rotates = config.model_type in ("mbart", "plbart")  # they move a target's last token to its start
        return keys | forced | {"decoder_start_token_id": tokenizer.eos_token_id if rotates else tokenizer.pad_token_id}

    def _own_config_keys(self, config: Any) -> dict[str, Any]:
        from scarabs.models.custom.config import own_names

        tokenizer, start = self.tokens.tokenizer, self._new_start_token()
        values = {"vocab_size": len(tokenizer), "bos_token_id": start}
        values |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        keys = {name: value for key, value in values.items() for name in own_names(config, key)}
        return keys | {"decoder_start_token_id": start}

    def own_convention(self) -> Convention | None:
        from scarabs.pretrained.text.decoding import Convention

        return Convention(**self.convention) if self.convention else None

    def take_options(self, options: dict[str, Any]) -> None:
        super().take_options(options)
        if any(key in options for key in _Search.model_fields):
            search = parse(_Search, {key: options.pop(key, getattr(self, key)) for key in _Search.model_fields})
            self.beams, self.max_new_tokens = search.beams, search.max_new_tokens
            if self.convention and not self.convention["generates"] and self.max_new_tokens > self.max_target_length:
                raise InputError(
                    f"max_new_tokens is {self.max_new_tokens:,}, but this model has been tried on targets of "
                    f"{self.max_target_length:,} tokens at most. Lower it."
                )

    def describe(self, folder: Place) -> dict[str, Any]:
        described = super().describe(folder) | {"has_short_targets": self.has_short_targets}
        return described | ({"convention": self.convention} if self.convention else {})

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        super().restore(described, folder)
        self.convention = described.get("convention")
        self.has_short_targets = described.get("has_short_targets", False)


def own_class(config: Any) -> type | None:
    """The user's model, if the config is that of one."""
    return plugins.MODELS[config.model_type][0] if config.model_type in plugins.MODELS else None
