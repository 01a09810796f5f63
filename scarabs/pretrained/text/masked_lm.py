"""Adapting an encoder to a domain's plain text, by guessing hidden tokens."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.console import warn
from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.metrics import perplexity
from scarabs.data.cache import Split
from scarabs.data.cells import Cells
from scarabs.data.loader import Examples
from scarabs.data.split_samples import sample_of, tables_of
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.causal.chats.literal import without_control_tokens
from scarabs.pretrained.causal.chats.messages import one_line_end
from scarabs.pretrained.heads import MASKED
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.observations import as_numbers, objects, table_of
from scarabs.pretrained.text.batches import IGNORED, TextObjective, by_length, model_inputs, padded
from scarabs.pretrained.text.encoder import CASED_MULTILINGUAL_ENCODER, TextEncoder
from scarabs.pretrained.text.masking import ChosenLogits, Masker
from scarabs.training.tasks.encoder import Findings, Roles, Use
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    import torch

# The other tasks' small default was saved without the head that guesses tokens.
DEFAULT_MODEL = "distilbert/distilbert-base-uncased"
CANDIDATES = 5  # that `predict` gives for each mask
_CANDIDATE = pa.struct({"token": pa.string(), "probability": pa.float32()})
_ROWS_AT_ONCE = 256  # whole documents, for the baseline


def masked_lm() -> Task:
    model_source = MaskedModel(MASKED, DEFAULT_MODEL, CASED_MULTILINGUAL_ENCODER)
    return Task("masked_lm", MaskedTextEncoder(), model_source, MaskedTokens(), "fill-mask")


class MaskedModel(Transformers):
    def new_model(self, job: Job, adjust: Callable[[Any, Job], None]) -> Any:
        def checked(model: Any, job: Job) -> None:
            if getattr(model, "has_new_head", False):
                lacks = f"{self.model_of(job)[0]} has no head that guesses tokens"
                if job.model.lora:
                    raise InputError(f"{lacks}, and an adapter cannot train one. Remove model.lora, or name another.")
                warn(f"{lacks}, so it gets a new one. A model that has one, such as {DEFAULT_MODEL}, needs less text.")
            adjust(model, job)

        return super().new_model(job, checked)


class MaskedTextEncoder(TextEncoder):
    """An example of training is a window. Any other is a whole text, which is cut when it is scored."""

    roles = Roles(inputs=("text",))
    reads = "documents"
    default_length = 256
    stored = (*TextEncoder.stored, "mask_rate")
    mask_rate: float

    def check_config(self, job: Job, config: Any) -> None:
        if config.is_encoder_decoder or getattr(config, "is_decoder", False):
            raise InputError(
                f"{self.model_source.model_of(job)[0]} has a decoder, and masked_lm trains an encoder alone. "
                "Name one such as BERT."
            )
        super().check_config(job, config)

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        from tokenizers import AddedToken

        cells, self.mask_rate = self.fit_tokenizer(job, shares, mapper, findings), job.data.mask_rate
        tokenizer = self.tokens.tokenizer
        if tokenizer.mask_token is None:
            size = len(tokenizer)
            tokenizer.add_special_tokens({"mask_token": AddedToken("[MASK]", lstrip=True, special=True)})
            self.tokens.new += range(size, len(tokenizer))
            findings.notes.append("The tokenizer has no mask token, so it gets [MASK].")
        if self.room < 1:
            raise InputError(f"data.max_length is {self.max_length}, which the special tokens fill. Raise it.")
        findings.add_columns(cells | {"Tokens": f"{len(tokenizer):,}"})

    @cached_property
    def masker(self) -> Masker:
        return Masker.of(self.tokens.tokenizer, self.mask_rate)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and after it."""
        encoded = self.tokens.tokenizer.backend_tokenizer.encode(self.tokens.tokenizer.mask_token)
        at = encoded.ids.index(self.masker.mask)
        added = [token for token, is_added in zip(encoded.ids, encoded.special_tokens_mask, strict=True) if is_added]
        before = sum(encoded.special_tokens_mask[:at])
        return added[:before], added[before:]

    @property
    def room(self) -> int:
        """For a text's own tokens in a window."""
        return self.max_length - sum(map(len, self.frame))

    def framed(self, tokens: np.ndarray) -> np.ndarray:
        return np.concatenate([self.frame[0], tokens, self.frame[1]]).astype(np.int32)

    def windows(self, tokens: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        """Of nearly equal length, so that the last is no stub. One with nothing to guess is left out."""
        parts = np.array_split(np.array(tokens, np.int32), max(-(-len(tokens) // self.room), 1))
        return [self.framed(part) for part in parts if self.masker.count(part)]

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        text, backend = cells.text("text"), self.tokens.tokenizer.backend_tokenizer
        if use == "predict":
            parts = self._around_masks(text)
            cells.tally["unmasked"] += len(parts) == 1
            tokens = backend.encode(self.tokens.tokenizer.mask_token.join(parts), add_special_tokens=False).ids
            return [self.example(SimpleNamespace(tokens=tokens, types=()), about=parts)]
        tokens = without_control_tokens(backend).encode(one_line_end(text), add_special_tokens=False).ids
        self.count_unknown(tokens, cells.tally)
        windows = self.windows(tokens)
        if use == "train":
            return [{"tokens": window} for window in windows]
        return [{"tokens": tokens}] if windows else []

    def _around_masks(self, text: str) -> list[str]:
        """BERT's mask and RoBERTa's both serve for any model."""
        return re.split("|".join(map(re.escape, ["[MASK]", "<mask>", self.tokens.tokenizer.mask_token])), text)

    def with_a_mask(self, text: str) -> str:
        """Its first words, with one hidden, for a report to show."""
        words = text.split()[:24] or [""]
        words[len(words) // 2] = self.tokens.tokenizer.mask_token
        return " ".join(words)

    def remarks(self) -> Mapping[str, str]:
        unmasked = f"texts have no {self.tokens.tokenizer.mask_token} to fill, and are given back as they are"
        return {"unknown": super().remarks()["unknown"], "unmasked": unmasked}

    def decode_example(self, example: pa.Table) -> list[tuple[str, bool]]:
        """With the tokens marked that validation would have the model guess."""
        window = np.array(example["tokens"][0].as_py()[: self.max_length], np.int32)
        is_chosen, decode = fixed_masks(self.masker, window)["targets"] != IGNORED, self.tokens.tokenizer.decode
        runs, shown = [], ""
        for end in [*np.flatnonzero(np.diff(is_chosen)) + 1, len(window)]:
            text = decode(window[:end].tolist(), clean_up_tokenization_spaces=False)
            runs.append((text[len(shown) :], bool(is_chosen[end - 1])))
            shown = text
        return runs


def fixed_masks(masker: Masker, window: np.ndarray) -> Example:
    """They follow from its tokens alone, so every validation and `evaluate` asks the same questions."""
    return masker.masked(window, zlib.crc32(window.astype("<i4").tobytes()))


class MaskedTokens(TextObjective):
    encoder: MaskedTextEncoder
    metric_signs: Mapping[str, int] = {"loss": -1, "perplexity": -1, "accuracy": 1}
    defaults: Mapping[str, Any] = {"batch_size": 32, "learning_rate": 5e-5, "epochs": 3}
    scoring_batch_size = 32
    takes_own_metrics = False

    def configure(self, model: Any, job: Job | None) -> None:
        ChosenLogits(model)

    # Training

    def loss_terms(self, examples: Examples) -> int:
        return sum(map(self.encoder.masker.count, _tokens_in(examples.table)))

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        def collate(examples: Examples, epoch: int) -> Batch:
            windows = zip(_tokens_in(examples.table), examples.rows.tolist(), strict=True)
            return self.training_batch([self.encoder.masker.masked(own, job.seed, epoch, row) for own, row in windows])

        return collate

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        from torch.nn.functional import cross_entropy

        chosen = batch["targets"] != IGNORED
        logits = model(**model_inputs(batch), chosen=chosen)
        return cross_entropy(logits.float(), batch["targets"][chosen], reduction="sum")

    # Scoring

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        rows = batch["rows"]
        if rows[0]["about"]:
            return self._filled(model, rows)
        return self._scores(model, [self.encoder.windows(row["tokens"]) for row in rows])

    def probe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        """A document may have hundreds of windows."""
        return {"nats": self._scores(model, [self.encoder.windows(row["tokens"])[:1] for row in batch["rows"]])["nats"]}

    def _scores(self, model: Any, texts: list[list[np.ndarray]]) -> dict[str, np.ndarray]:
        from torch.nn.functional import cross_entropy

        def score(inputs: Batch, windows: list[Example]) -> list[np.ndarray]:
            targets = padded([window["targets"] for window in windows], IGNORED).to(model.device)
            chosen = targets != IGNORED
            logits, wanted = model(**inputs, chosen=chosen).float(), targets[chosen]
            nats, right = cross_entropy(logits, wanted, reduction="none"), logits.argmax(1) == wanted
            each = np.stack([as_numbers(nats), as_numbers(right), np.ones(len(nats))], 1)
            return [own.sum(0) for own in np.split(each, chosen.sum(1).cumsum(0)[:-1].tolist())]

        windows = [fixed_masks(self.encoder.masker, window) for own in texts for window in own]
        starts = np.cumsum([0, *map(len, texts[:-1])])
        sums = np.add.reduceat(np.array(by_length(self.encoder, model, windows, score)), starts)
        return {"nats": sums[:, 0], "right": sums[:, 1], "tokens": sums[:, 2]}

    def metrics(self, observed: Observed) -> Metrics:
        loss, accuracy = (float(observed[name].sum() / observed["tokens"].sum()) for name in ("nats", "right"))
        return {"loss": loss, "perplexity": perplexity(loss), "accuracy": accuracy}

    def baseline(self, train: Split, valid: Split) -> Metrics:
        """Each token by its frequency in training, with one added to every count."""
        masker, seen = self.encoder.masker, pc.list_flatten(sample_of(train, 4096)["tokens"]).to_numpy()
        counts = (1 + np.bincount(seen, minlength=len(masker.is_ordinary))) * masker.is_ordinary
        asked = np.zeros_like(counts)
        for table in tables_of(valid, _ROWS_AT_ONCE):
            for window in (window for tokens in _tokens_in(table) for window in self.encoder.windows(tokens)):
                targets = fixed_masks(masker, window)["targets"]
                np.add.at(asked, targets[targets != IGNORED], 1)
        nats = asked * -np.log(np.maximum(counts, 1) / counts.sum())
        return self.metrics({"nats": nats, "right": asked[counts.argmax(keepdims=True)], "tokens": asked})

    # Predicting

    def _filled(self, model: Any, rows: list[Example]) -> dict[str, np.ndarray]:
        import torch

        ordinary = torch.tensor(self.encoder.masker.ordinary, device=model.device)

        def guess(inputs: Batch, windows: list[Example]) -> list[list[dict[int, float]]]:
            chosen = padded([window["is_asked"] for window in windows], 0).bool().to(model.device)
            best = model(**inputs, chosen=chosen).float().softmax(1)[:, ordinary].topk(min(CANDIDATES, len(ordinary)))
            masks = iter(zip(ordinary[best.indices].tolist(), as_numbers(best.values).tolist(), strict=True))
            return [[dict(zip(*next(masks), strict=True)) for _ in range(count)] for count in chosen.sum(1).tolist()]

        windows = [self._windows_around_masks(np.array(row["tokens"], np.int32)) for row in rows]
        found = iter(by_length(self.encoder, model, [window for own in windows for window in own], guess))
        guesses = [[mask for _ in own for mask in next(found)] for own in windows]
        texts = [self._text(row["about"], own) for row, own in zip(rows, guesses, strict=True)]
        candidates = [
            [[{"token": self._spelt(token).strip(), "probability": p} for token, p in mask.items()] for mask in own]
            for own in guesses
        ]
        return {"prediction": objects(texts), "candidates": objects(candidates)}

    def _windows_around_masks(self, tokens: np.ndarray) -> list[Example]:
        """Each mask is asked for in a window that has it as near to the middle as the text allows."""
        room, before = self.encoder.room, len(self.encoder.frame[0])
        masks = np.flatnonzero(tokens == self.encoder.masker.mask)
        starts, windows = np.clip(masks - room // 2, 0, max(len(tokens) - room, 0)), []
        for start in np.unique(starts):
            window = self.encoder.framed(tokens[start : start + room])
            is_asked = np.isin(np.arange(len(window)), masks[starts == start] - start + before)
            windows.append({"tokens": window, "is_asked": is_asked})
        return windows

    def _spelt(self, token: int) -> str:
        """As it reads after another token: with a space before it, unless it continues a word."""
        backend, other = self.encoder.tokens.tokenizer.backend_tokenizer, self.encoder.masker.mask
        return backend.decode([other, token], False).removeprefix(backend.decode([other], False))

    def _text(self, parts: list[str], guesses: list[dict[int, float]]) -> str:
        """The user's own text, in its case and spacing, with the likeliest token for each mask."""
        pieces = [parts[0]]
        for guess, following in zip(guesses, parts[1:], strict=True):
            spelt = self._spelt(next(iter(guess)))
            if not spelt.startswith(" "):
                pieces[-1] = pieces[-1].rstrip(" ")
            pieces += [spelt.lstrip(" "), following]
        return "".join(pieces)

    def predictions(self, observed: Observed) -> pa.Table:
        return table_of(observed, {"prediction": pa.string(), "candidates": pa.list_(pa.list_(_CANDIDATE))})


def _tokens_in(table: pa.Table) -> list[np.ndarray]:
    return list(table["tokens"].to_numpy())
