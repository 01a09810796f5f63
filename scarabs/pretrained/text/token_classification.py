"""A tag for each word, and the entities that the tags spell."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core import metrics
from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.cells import Cells
from scarabs.data.formats.sentences import as_sentences
from scarabs.data.formats.usual_names import TAG_COLUMNS
from scarabs.data.known import KnownColumns
from scarabs.data.loader import Examples
from scarabs.data.source import Source, folded
from scarabs.data.split_samples import sample_of
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.heads import TOKENS
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.observations import as_numbers, columns_of, table_of
from scarabs.pretrained.text.batches import IGNORED, TextObjective, by_window, model_inputs
from scarabs.pretrained.text.encoder import CASED_ENCODER, CASED_MULTILINGUAL_ENCODER, TextEncoder
from scarabs.pretrained.text.spans import tags as tagging
from scarabs.pretrained.text.spans.windows import Tokenized, Window
from scarabs.pretrained.text.spans.words import joined, located, word_spans
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks import rows as row_reading
from scarabs.training.tasks.encoder import Findings, Roles, Use
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    import torch


ENTITY = pa.struct(
    {"text": pa.string(), "type": pa.string(), "start": pa.int64(), "end": pa.int64(), "probability": pa.float64()}
)


def token_classification() -> Task:
    model_source = Transformers(TOKENS, CASED_ENCODER, CASED_MULTILINGUAL_ENCODER)
    return Task("token_classification", TagEncoder(), model_source, TagObjective(), "token-classification")


class _TagRoles(Roles):
    def label_columns(self, job: Job, source: Source) -> list[str]:
        """The file may have yet to adopt a name such as `ner_tags`."""
        return super().label_columns(job, source) or [name for name in source.columns if folded(name) in TAG_COLUMNS]


class TagEncoder(TextEncoder):
    roles = _TagRoles(inputs=("tokens",), labels=("tags",), optional=("text",))
    stored = (*TextEncoder.stored, "tags", "tag_names", "text_column")
    default_length = 256
    tags: list[Any]  # as the user wrote them
    tag_names: list[str]
    text_column: str

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        for opened in sources.values():
            _join_words(opened, self.roles.columns(job, opened[0]), labelled=True)
        super().check_input(job, sources, origin)

    def known_columns(self) -> KnownColumns:
        """The role's own name has files without a header opened as CoNLL."""
        known = super().known_columns()
        return replace(known, names=[*known.names, "tokens"])

    def text_columns(self) -> list[str]:
        return []

    def _read(self, cells: Cells) -> tuple[list[str], list[str]]:
        words, tags = cells.words("tokens"), [tag.strip() for tag in cells.words("tags")]
        if tags and tags[0].startswith("[") and tags[-1].endswith("]") and isinstance(cells.nested("tags"), str):
            raise cells.bad("tags", f"{quoted(cells.get('tags'))} is not a whole list. Write it as JSON.")
        if len(words) != len(tags):
            raise cells.bad("tags", f"there are {len(tags)} tags for {len(words)} tokens. Give each token one.")
        if "" in tags:
            raise cells.bad("tags", "a tag is empty. Write O for a word outside any entity.")
        return words, tags

    def _count(self, cells: Cells) -> None:
        cells.tally.update(("tag", tag) for tag in self._read(cells)[1])

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        training, held_out = row_reading.scan(self, self._count, shares, mapper)
        tags = sorted((tag for _, tag in training + held_out), key=lambda tag: (tag != "O", tag))
        if len(tags) < 2:
            raise InputError(f"The training rows need two different tags, and have only [{listed(tags)}].")
        self.text_column = job.data.columns.get("text", "text")
        self.tags, self.tag_names = list(tags), tags
        if all(tag.isdecimal() and str(int(tag)) == tag for tag in tags):
            numbers = sorted(map(int, tags))
            given = shares[0].piece.source.class_names(self.names["tags"])
            if numbers[-1] < len(given):  # a tag that training lacks keeps its number too
                self.tags, self.tag_names = list(range(len(given))), list(given)
            else:
                self.tags, self.tag_names = numbers, list(map(str, numbers))
                findings.warnings.append("The tags are numbers, so each word is an entity. Write names such as B-PER.")
        findings.add_columns({"Tags": f"{len(tags):,}"})
        super().fit(job, shares, mapper, findings)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {str(tag): at for tags in (self.tag_names, self.tags) for at, tag in enumerate(tags)}

    @cached_property
    def _inner(self) -> list[int]:
        return [self._numbers[tagging.inner(name, self.tag_names)] for name in self.tag_names]

    def columns(self, labelled: bool) -> list[str]:
        return super().columns(labelled) if labelled else []

    def alternative_inputs(self) -> list[str]:
        return [self.text_column, self.names["tokens"]]

    def class_values(self) -> dict[str, dict[str, Any]]:
        return {self.names["tags"]: dict(zip(self.tag_names, self.tags, strict=True))}

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        # Beside a raw text to predict, a column such as `token` is just another column.
        has_raw_texts = not labelled and not any(source.lacks([self.text_column]) for source in sources)
        if not has_raw_texts or not any(source.lacks([self.names["tokens"]]) for source in sources):
            _join_words(sources, self.names, labelled)
        super().check_sources(sources, labelled)
        self.require_roles([source for source in sources if source.lacks([self.names["tokens"]])], [self.text_column])

    def _asked(self, cells: Cells) -> tuple[list[str], dict[str, Any]]:
        """The words, and the text and the places that the user's offsets refer to."""
        words = None if cells.get("tokens") is None else cells.words("tokens")
        table = cells.chunk.table
        cell = table[self.text_column][cells.row].as_py() if self.text_column in table.column_names else None
        if words is not None and (cell is None or isinstance(cell, list)):
            return words, _joined(words)
        text = Cells({"text": cell}, {"text": self.text_column}, cells.chunk, cells.row, cells.tally).text("text")
        if words is None:
            spans = word_spans(text)
            return [text[slice(*span)] for span in spans], {"text": text, "words": spans, "has_words": False}
        places = located(words, text)
        cells.tally["astray"] += places is None
        if places is None:
            return words, _joined(words) | {"has_offsets": False}
        return words, {"text": text, "words": places}

    def remarks(self) -> Mapping[str, str]:
        return {
            **super().remarks(),
            "astray": "texts differ from their tokens, so their entities get no offsets",
            "wordless": "texts have no words, and are left out",
        }

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        if use == "predict":
            words, shown = self._asked(cells)
            numbers = None
        else:
            words, tags = self._read(cells)
            if unseen := [tag for tag in tags if tag not in self._numbers]:
                hint = suggestion(unseen[0], self.tag_names, "tags")
                raise cells.bad("tags", f"the training rows do not have the tag {quoted(unseen[0])}. {hint}")
            shown = _joined(words)
            numbers = [self._numbers[tag] for tag in tags]
        text, spans = joined(words, always_spaced=True)  # or one token might reach across two words
        whole = Tokenized.of(self.tokens.tokenizer, text)
        self.count_unknown(whole.tokens, cells.tally)
        pieces = [whole.covering(*span) if span[0] < span[1] else range(0) for span in spans]
        if use != "train":
            firsts = [piece.start if piece else None for piece in pieces]
            return [self.example(whole, about=shown | {"whole": asdict(whole), "firsts": firsts, "tags": numbers})]
        # Later sub-words learn too, so that transformers' pipeline finds whole words.
        targets = [IGNORED] * len(whole.starts)
        for piece, number in reversed(list(zip(pieces, numbers or (), strict=True))):
            for at in piece:
                targets[at] = number if at == piece.start else self._inner[number]
        cells.tally["wordless"] += not targets
        return [
            self.example(window, [IGNORED] * whole.start + targets[window.held.start : window.held.stop])
            for window in whole.windows(self.max_length)
            if window.held
        ]

    def outputs(self) -> dict[str, Any]:
        return {"names": self.tag_names}


class TagObjective(TextObjective):
    encoder: TagEncoder
    metric_signs: Mapping[str, int] = {"f1": 1, "precision": 1, "recall": 1, "accuracy": 1}
    defaults: Mapping[str, Any] = {"batch_size": 32, "learning_rate": 1e-4, "epochs": 3}

    def loss_terms(self, examples: Examples) -> int:
        return int((pc.list_flatten(examples.table["targets"]).to_numpy() != IGNORED).sum())

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        from torch.nn.functional import cross_entropy

        logits = model(**model_inputs(batch)).logits[:, : batch["targets"].shape[1]]
        return cross_entropy(logits.flatten(0, 1).float(), batch["targets"].flatten(), reduction="sum")

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        rows = [row["about"] for row in batch["rows"]]
        found = by_window(self.encoder, model, rows, lambda inputs, _: as_numbers(model(**inputs).logits.softmax(-1)))
        return columns_of(list(map(self._tagged, rows, found)))

    def _tagged(self, row: dict[str, Any], windows: list[tuple[Window, np.ndarray]]) -> dict[str, Any]:
        """A word takes its first token's tag. One without any, such as a control character, is outside."""
        odds = np.concatenate([own[one.shift + one.central.start :][: len(one.central)] for one, own in windows])
        firsts = row["firsts"]
        best = [0 if first is None else int(odds[first].argmax()) for first in firsts]
        sure = [1.0 if first is None else float(odds[first].max()) for first in firsts]
        entities = self._entities(best)
        found = {
            "prediction": [_shown(row, *entity, sure) for entity in entities],
            "predicted_tags": [self.encoder.tags[tag] for tag in best] if row.get("has_words", True) else None,
        }
        if row["tags"] is None:
            return found
        label = [_shown(row, *entity, [1.0] * len(best)) for entity in self._entities(row["tags"])]
        return found | {"counts": self._counts(best, row["tags"]), "label": label}

    def _counts(self, predicted: list[int], true: list[int]) -> tuple[int, ...]:
        """The right, predicted and true entities; then the right tags, and all."""
        entities = metrics.overlap(set(self._entities(predicted)), set(self._entities(true)))
        return *entities, int(np.equal(predicted, true).sum()), len(true)

    def _entities(self, numbers: list[int]) -> list[tuple[int, int, str]]:
        has_runs = "O" in self.encoder.tag_names or set(self.encoder.tag_names) <= set("BIMES")
        return tagging.entities([self.encoder.tag_names[number] for number in numbers], has_runs)

    def metrics(self, observed: Observed) -> Metrics:
        counts = np.array(observed["counts"].tolist(), np.int64)
        return metrics.f1_of_sets(counts[:, :3]) | {"accuracy": float(counts[:, 3].sum() / max(counts[:, 4].sum(), 1))}

    def baseline(self, train: Split, valid: Split) -> Metrics:
        """`O` for every word or, where there is no such tag, the commonest."""
        if "O" in self.encoder.tag_names:
            tag = self.encoder.tag_names.index("O")
        else:
            sample = sample_of(train, self.encoder.window_rows())
            targets = pc.list_flatten(sample["targets"]).to_numpy().astype(np.intp)
            tag = int(np.bincount(targets[targets != IGNORED], minlength=1).argmax())
        counts = [self._counts([tag] * len(row["tags"]), row["tags"]) for row in self.encoder.scored_rows(valid)]
        return self.metrics({"counts": np.array(counts)})

    def predictions(self, observed: Observed) -> pa.Table:
        tag = pa.array(self.encoder.tags).type
        return table_of(observed, {"prediction": pa.list_(ENTITY), "predicted_tags": pa.list_(tag)})


def _join_words(sources: Sequence[Source], names: Mapping[str, str], labelled: bool) -> None:
    """In the list itself, so that all that follows reads sentences."""
    assert isinstance(sources, list)
    sources[:] = [as_sentences(source, names["tokens"], names["tags"], labelled) for source in sources]


def _shown(row: dict[str, Any], first: int, last: int, kind: str, sure: list[float]) -> dict[str, Any]:
    start, end = row["words"][first][0], row["words"][last][1]
    probability = float(np.mean(sure[first : last + 1]))
    places = {"start": start, "end": end} if row.get("has_offsets", True) else {}
    return {"text": row["text"][start:end], "type": kind, **places, "probability": probability}


def _joined(words: list[str]) -> dict[str, Any]:
    return dict(zip(("text", "words"), joined(words), strict=True))
