"""From one text to another, with any encoder-decoder."""

from __future__ import annotations

import json
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core import plugins
from scarabs.core.errors import InputError, optional
from scarabs.core.job import Job
from scarabs.core.settings.base import Count, Settings, parse
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.data.cells import Cells
from scarabs.data.loader import Examples
from scarabs.data.split_samples import cells_in
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.heads import SEQ2SEQ
from scarabs.pretrained.named import settled_length
from scarabs.pretrained.supervised import as_numbers, objects, table_of
from scarabs.pretrained.text.parts import IGNORED, TextTask, model_inputs, padded, training_sizes
from scarabs.pretrained.text.spans.overlap import bleu, rouge
from scarabs.pretrained.text.spans.words import WORD
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.checks import TEXT_METRICS
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Findings, Use

if TYPE_CHECKING:
    import torch

    from scarabs.pretrained.text.decoding import Convention
    from scarabs.training.tasks.task import Batch

_BLEU_ORDER = 4  # BLEU is 0 for outputs of fewer words, also for perfect ones
_TOKENIZING = threading.Lock()  # a tokenizer switches to its target language and back


class _Search(Settings):
    beams: Count
    max_new_tokens: Count


class Seq2SeqTask(TextTask):
    name, head, default_model = "seq2seq", SEQ2SEQ, "google-t5/t5-small"
    inputs, labels = ("source",), ("target",)
    metric_signs = TEXT_METRICS[name]
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 16, "learning_rate": 1e-4, "epochs": 3, "label_smoothing": 0.0}
    stored = (*TextTask.stored, "prefix", "max_target_length", "beams", "max_new_tokens")
    new_rate = 1.5e-3
    prefix: str
    max_target_length: int
    beams: int
    max_new_tokens = 0
    has_short_targets = False
    convention: dict[str, Any] | None = None  # how a user's own model is called

    @classmethod
    def check_config(cls, job: Job, config: Any) -> None:
        optional("sacrebleu")
        super().check_config(job, config)

    @classmethod
    def preparation_settings(cls, job: Job, origin: Origin | None) -> Any:
        """Fitting tries a user's own model, and does so again once its code has changed."""
        settings = super().preparation_settings(job, origin)
        own = _own_class(cls.config_of(job)) if plugins.MODELS and not origin else None
        return [settings, plugins.code_digests(own) or np.random.default_rng().random()] if own else settings

    @classmethod
    def longest(cls, config: Any) -> int | None:
        """A trial pass measures it for a user's own model."""
        return None if _own_class(config) else super().longest(config)

    def better_model(self, shares: Sequence[Share]) -> str | None:
        return None

    def text_columns(self) -> list[str]:
        return list(self.names.values())

    def learn(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        data, limit = job.data, self.longest(self.start_config(job))
        self.max_target_length = settled_length(
            data.max_target_length, limit, 256, self.start(job).name, "max_target_length"
        )
        self.prefix, self.beams = data.prefix, data.beams or 4
        summary = super().learn(job, shares, mapper, findings)
        if _own_class(self.start_config(job)):
            self._try_own_model(job, findings)
        return summary | {"Length": f"{self.max_length:,}"}

    def _try_own_model(self, job: Job, findings: Findings) -> None:
        """With new weights, since only its code is on trial."""
        from scarabs.models.own_heads import padding_warning
        from scarabs.pretrained.building import drawn
        from scarabs.pretrained.text.decoding import Convention
        from scarabs.pretrained.text.trial import try_model

        named, overrides, tokenizer = self.start(job), self.model_of(job)[1], self.tokens.tokenizer
        if not self.is_trained:
            overrides = self.new_config_keys(self.start_config(job)) | overrides
        model = drawn(named, overrides)
        special = Convention(self._start_token(model.config), tokenizer.eos_token_id, tokenizer.pad_token_id, [])
        vocabulary = len(tokenizer) - len(self.tokens.new) * self.is_trained  # their rows are added later
        tried = try_model(model, special, vocabulary, self.max_length, self.max_target_length)
        for key, longest in ("max_length", tried.longest_source), ("max_target_length", tried.longest_target):
            setattr(self, key, settled_length(getattr(job.data, key), longest, longest, named.name, key))
        tokenizer.model_max_length, self.convention = self.max_length, asdict(tried.convention)
        if tried.convention.unpadded:
            findings.warnings.append(padding_warning(type(model).__name__))

    def _start_token(self, config: Any) -> int:
        """Of a user's own model: the one that its config names, if any."""
        from scarabs.models.own_config import own_names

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
        tokenizer, key = self.tokens.tokenizer, "text_target" if is_target else "text"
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

    def conclude(self, tallies: Mapping[str, Counter[str]], findings: Findings) -> None:
        """A model that never ends its answer then wastes little time."""
        super().conclude(tallies, findings)
        if sizes := training_sizes(tallies, "target"):
            self.max_new_tokens = min(max(sizes) * 3 // 2 + 4, self.max_target_length - 1)
            self.has_short_targets = 2 * tallies["train"]["short target"] >= sum(sizes.values())

    def own_defaults(self, examples: int) -> dict[str, Any]:
        own: dict[str, Any] = {} if self.is_trained else {"batch_size": 64, "epochs": 8, "label_smoothing": 0.1}
        return own | ({"metric": "rouge_l"} if self.has_short_targets else {})

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        own = {"max_target_length": self.max_target_length, "beams": self.beams}
        return super().settle(job, examples, origin).updated(data=own)

    def new_config_keys(self, config: Any) -> dict[str, Any]:
        keys, tokenizer = super().new_config_keys(config), self.tokens.tokenizer
        if _own_class(config):
            return keys | self._own_config_keys(config)
        forced = {"forced_eos_token_id": tokenizer.eos_token_id} if hasattr(config, "forced_eos_token_id") else {}
        rotates = config.model_type in ("mbart", "plbart")  # they move a target's last token to its start
        return keys | forced | {"decoder_start_token_id": tokenizer.eos_token_id if rotates else tokenizer.pad_token_id}

    def _own_config_keys(self, config: Any) -> dict[str, Any]:
        from scarabs.models.own_config import own_names

        tokenizer, start = self.tokens.tokenizer, self._new_start_token()
        values = {"vocab_size": len(tokenizer), "bos_token_id": start}
        values |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        keys = {name: value for key, value in values.items() for name in own_names(config, key)}
        return keys | {"decoder_start_token_id": start}

    def describe(self, folder: Place) -> dict[str, Any]:
        described = super().describe(folder) | {"has_short_targets": self.has_short_targets}
        return described | ({"convention": self.convention} if self.convention else {})

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = super().restore(described, folder)
        task.convention, task.has_short_targets = described.get("convention"), described.get("has_short_targets", False)
        return task

    def _own_convention(self) -> Convention | None:
        from scarabs.pretrained.text.decoding import Convention

        return Convention(**self.convention) if self.convention else None

    def _search(self) -> dict[str, Any]:
        return {"num_beams": self.beams, "max_new_tokens": self.max_new_tokens, "min_length": 0, "do_sample": False}

    def adjust(self, model: Any, job: Job) -> None:
        """So that the saved model searches alike in transformers."""
        if not model.can_generate():
            return
        model.generation_config.update(**self._search(), max_length=None)
        if self.beams == 1:
            model.generation_config.update(early_stopping=None, length_penalty=None)

    def meet(self, model: Any, job: Job | None) -> None:
        super().meet(model, job)
        self._smoothing = job.train.label_smoothing or 0.0 if job else 0.0
        self._shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if own := self._own_convention():
            model.set_unpadded(own.unpadded)

    def loss_terms(self, examples: Examples) -> int:
        return len(pc.list_flatten(examples.table["second"]))

    def training_batch(self, rows: list[Example]) -> Batch:
        return self.inputs_of(rows) | {"labels": padded([row["second"] for row in rows], IGNORED)}

    def _losses(self, model: Callable[..., Any], inputs: Batch, labels: torch.Tensor, smoothing: float) -> torch.Tensor:
        """Of each row, with teacher forcing."""
        from torch.nn.functional import cross_entropy

        if own := self._own_convention():
            logits = own.logits(model, model_inputs(inputs), labels)
        else:
            forced = {"decoder_input_ids": self._shift(labels)} if self._shift else {"labels": labels}
            logits = model(**model_inputs(inputs), **forced, use_cache=False).logits
        logits = logits.flatten(0, 1).float()
        return (
            cross_entropy(logits, labels.flatten(), reduction="none", label_smoothing=smoothing).view_as(labels).sum(1)
        )

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return self._losses(model, batch, batch["labels"], self._smoothing).sum()

    def _generated(self, model: Any, inputs: Batch) -> torch.Tensor:
        from scarabs.models.loading import quietly
        from scarabs.pretrained.text.decoding import decode

        own = self._own_convention()
        with quietly():
            if own and not own.generates:
                return decode(model, own, model_inputs(inputs), self.beams, self.max_new_tokens)
            return model.generate(**model_inputs(inputs), **self._search(), use_cache=True)

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        def written(inputs: Batch, _: list[Example]) -> list[str]:
            tokens = self._generated(model, inputs)
            return [
                text.strip() for text in self.tokens.tokenizer.batch_decode(tokens[:, 1:], skip_special_tokens=True)
            ]

        def nats(inputs: Batch, own: list[Example]) -> np.ndarray:
            return as_numbers(
                self._losses(model, inputs, padded([row["second"] for row in own], IGNORED).to(model.device), 0)
            )

        rows, found = batch["rows"], {}
        if rows[0]["second"]:
            found = {
                "nats": np.array(self.by_length(model, rows, nats, copies=self.beams), np.float64),
                "tokens": np.array([len(row["second"]) for row in rows]),
                "label": objects([row["about"] for row in rows]),
            }
        return found | {"prediction": objects(self.by_length(model, rows, written, copies=self.beams))}

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        loss = float(observed["nats"].sum() / observed["tokens"].sum())
        return _overlaps(observed["prediction"].tolist(), observed["label"].tolist()) | {"loss": loss}

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None]:
        """A copy of the source without its prefix, cut where the model's output would be."""
        tokenizer, copies = self.tokens.tokenizer, []
        prefix = tokenizer(self.prefix.strip(), add_special_tokens=False)["input_ids"]
        shown_prefix = tokenizer.decode(prefix, skip_special_tokens=True).strip()
        for tokens in cells_in(valid, "tokens", self.window_rows()):
            text = tokenizer.decode(tokens[: len(prefix) + self.max_new_tokens], skip_special_tokens=True)
            copies.append(text.strip().removeprefix(shown_prefix).strip())
        return _overlaps(copies, list(self.scored_rows(valid)))

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        return table_of(observed, {"prediction": pa.string()})

    def with_options(self, options: dict[str, Any]) -> Self:
        task = super().with_options(options)
        if any(key in options for key in _Search.model_fields):
            vars(task).update(
                parse(_Search, {key: options.pop(key, getattr(self, key)) for key in _Search.model_fields})
            )
            if self.convention and not self.convention["generates"] and task.max_new_tokens > self.max_target_length:
                raise InputError(
                    f"max_new_tokens is {task.max_new_tokens:,}, but this model has been tried on targets of "
                    f"{self.max_target_length:,} tokens at most. Lower it."
                )
        return task


def _own_class(config: Any) -> type | None:
    """The user's model, if the config is that of one."""
    return plugins.MODELS[config.model_type][0] if config.model_type in plugins.MODELS else None


def _overlaps(texts: list[str], references: list[str]) -> dict[str, float | None]:
    rouge_l, rouge_1, rouge_2 = np.mean(list(map(rouge, texts, references)), 0).tolist()
    return {"bleu": bleu(texts, references), "rouge_l": rouge_l, "rouge_1": rouge_1, "rouge_2": rouge_2}
