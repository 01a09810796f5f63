"""A text's entities and its subject-predicate-object triples, from one model."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.cells import Cells
from scarabs.data.labels import LONGEST_ENTITY
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.heads import ENCODER
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.observations import as_numbers, columns_of, table_of
from scarabs.pretrained.text.batches import TextObjective, by_window, model_inputs, padded
from scarabs.pretrained.text.encoder import CASED_ENCODER, CASED_MULTILINGUAL_ENCODER, TextEncoder, training_sizes
from scarabs.pretrained.text.spans.annotations import UNTYPED, annotations_in, marks_of_annotations
from scarabs.pretrained.text.spans.offsets import settle_countings
from scarabs.pretrained.text.spans.windows import Tokenized, Window
from scarabs.pretrained.text.token_classification import ENTITY
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks import rows as row_reading
from scarabs.training.tasks.encoder import Findings, Roles, Tallies, Use
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    import torch


_PARTS = ("subject", "predicate", "object")
TRIPLE = pa.struct(
    dict.fromkeys(_PARTS, pa.string())
    | {"subject_start": pa.int64(), "object_start": pa.int64(), "probability": pa.float64()}
)


def information_extraction() -> Task:
    model_source = Transformers(ENCODER, CASED_ENCODER, CASED_MULTILINGUAL_ENCODER, head_factor=15)
    return Task("information_extraction", ExtractionEncoder(), model_source, ExtractionObjective())


class _ExtractionRoles(Roles):
    def columns(self, job: Job, source: Source) -> dict[str, str]:
        """Either of the entities and the triples may be absent."""
        names = super().columns(job, source)
        if "triples" not in job.data.columns and source.lacks(["triples"]) and not source.lacks(["relations"]):
            names["triples"] = "relations"
        absent = [role for role in self.labels if role not in job.data.columns and source.lacks([names[role]])]
        return {role: name for role, name in names.items() if [role] != absent}


class ExtractionEncoder(TextEncoder):
    roles = _ExtractionRoles(inputs=("text",), labels=("entities", "triples"))
    stored = (*TextEncoder.stored, "entity_types", "predicates", "longest_entity")
    default_length = 256
    entity_types: list[str]
    predicates: list[str]
    longest_entity = 1

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        """What one training file has, all need."""
        for name in (job.data.columns.get(role, role) for role in self.roles.labels):
            if not all(source.lacks([name]) for source in sources["train"]):
                self.require_roles(sources["train"], [name])
        super().check_input(job, sources, origin)

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        super().check_sources(sources, labelled)
        if labelled:
            settle_countings(sources, self.names, marks_of_annotations)

    def _count(self, cells: Cells) -> None:
        entities, triples = annotations_in(cells, cells.text("text"))
        cells.tally.update(("type", kind) for _, kind in entities)
        cells.tally.update(("predicate", name) for _, name, _ in triples)

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        sources = {id(share.piece.source): share.piece.source for share in shares}
        settle_countings(list(sources.values()), self.names, marks_of_annotations)
        training, held_out = row_reading.scan(self, self._count, shares, mapper)
        found = sorted(key for key in training + held_out if isinstance(key, tuple))
        self.entity_types = [name for kind, name in found if kind == "type"]
        self.predicates = [name for kind, name in found if kind == "predicate"]
        if not self.entity_types:
            raise InputError("No training row has an entity or a triple. Check data.train and data.columns.")
        counts = {"Entity types": f"{len(self.entity_types):,}", "Predicates": f"{len(self.predicates):,}"}
        findings.add_columns(counts)
        super().fit(job, shares, mapper, findings)

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        whole = Tokenized.of(self.tokens.tokenizer, text := cells.text("text"))
        self.count_unknown(whole.tokens, cells.tally)
        about: dict[str, Any] = {"whole": asdict(whole), "text": text}
        if use == "predict":
            return [self.example(whole, about=about)]
        entities, triples = annotations_in(cells, text)
        named = [("entities", kind, self.entity_types) for _, kind in entities if kind != UNTYPED]
        for role, name, known in named + [("triples", name, self.predicates) for _, name, _ in triples]:
            if name not in known:
                hint = suggestion(name, known, "known ones")
                raise cells.bad(role, f"the training rows do not have {quoted(name)}. {hint}")
        if use == "score":
            return [self.example(whole, about=about | {"entities": entities, "triples": triples})]
        pieces = {span: whole.covering(*span) for span, _ in entities}
        examples, learnt = [], set[Any]()
        for window in whole.windows(self.max_length):
            places = {
                span: (window.shift + piece[0], window.shift + piece[-1])
                for span, piece in pieces.items()
                if 0 < len(piece) <= LONGEST_ENTITY and piece[0] in window.held and piece[-1] in window.held
            }
            spans = sorted(set(places.values()))
            inside = [(s, p, o) for s, p, o in triples if s in places and o in places]
            targets = {
                "text": _text_places(window),
                "spans": spans,
                "entities": [
                    (*places[span], self.entity_types.index(kind)) for span, kind in entities if span in places
                ],
                "triples": [
                    (spans.index(places[s]), spans.index(places[o]), self.predicates.index(p)) for s, p, o in inside
                ],
            }
            examples.append(self.example(window, about=targets))
            learnt.update(places, inside)
            cells.tally.update(f"entity of {last - first + 1}" for first, last in spans)
        cells.tally["unreachable"] += len({*pieces, *triples} - learnt)
        return examples

    def remarks(self) -> Mapping[str, str]:
        limits = f"{LONGEST_ENTITY} tokens, or a window of data.max_length ({self.max_length:,})"
        return {**super().remarks(), "unreachable": f"entities and triples are not learnt, since they exceed {limits}"}

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        super().review_tallies(tallies, findings)
        self.longest_entity = max(training_sizes(tallies, "entity"), default=self.longest_entity)

    def outputs(self) -> dict[str, Any]:
        return {"entity_types": self.entity_types, "predicates": self.predicates, "longest_entity": self.longest_entity}


class ExtractionObjective(TextObjective):
    encoder: ExtractionEncoder
    model_source: Transformers
    metric_signs: Mapping[str, int] = {"f1": 1, "entity_f1": 1, "precision": 1, "recall": 1}
    defaults: Mapping[str, Any] = {"batch_size": 8, "learning_rate": 7e-5, "epochs": 6}

    def starts_trained(self, job: Job) -> bool:
        earlier = self.model_source.start(job).record().get("outputs", {})
        return all(earlier.get(key) == getattr(self.encoder, key) for key in ("entity_types", "predicates"))

    def _is_text(self, inputs: Batch, places: list[list[int]]) -> torch.Tensor:
        import torch

        at, edges = torch.arange(inputs["input_ids"].shape[1]), torch.tensor(places)
        return ((at >= edges[:, :1]) & (at < edges[:, 1:])).to(inputs["input_ids"].device)

    def training_batch(self, rows: list[Example]) -> Batch:
        import torch

        batch = self.encoder.inputs_of(rows)
        targets = [json.loads(row["about"]) for row in rows]
        for name in ("entities", "triples"):  # each as its row's number and its own three
            places = [(at, *item) for at, row in enumerate(targets) for item in row[name]]
            batch[name] = torch.tensor(places).long().view(-1, 4)
        spans = padded([[end for span in row["spans"] for end in span] or [-1, -1] for row in targets], -1)
        is_text = self._is_text(batch, [row["text"] for row in targets])
        return batch | {"spans": spans.view(len(rows), -1, 2), "is_text": is_text}

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        import torch
        from torch.nn.functional import binary_cross_entropy_with_logits as entropy

        found = model(**model_inputs(batch), is_text=batch["is_text"], spans=batch["spans"])
        entities, relations = torch.zeros_like(found.entity_logits), torch.zeros_like(found.relation_logits)
        row, first, last, kind = batch["entities"].T
        entities[row, first, last - first, kind] = 1
        relations[tuple(batch["triples"].T)] = 1
        exists = batch["spans"][..., 0] >= 0
        is_pair = (exists[:, :, None] & exists[:, None])[..., None]
        if not self.encoder.predicates:  # the head still has one output for them
            is_pair = torch.zeros_like(is_pair)
        entity_loss = entropy(found.entity_logits, entities, found.is_span[..., None].float(), reduction="sum")
        return entity_loss + entropy(found.relation_logits, relations, is_pair.float(), reduction="sum")

    def _found(self, model: Any, inputs: Batch, windows: list[Window]) -> list[tuple[list[Any], list[Any]]]:
        """In each window, the entities and the triples by their tokens' numbers in the text, with probabilities."""
        found = model(**inputs, is_text=self._is_text(inputs, list(map(_text_places, windows))))
        types, predicates = as_numbers(found.entity_logits.sigmoid()), as_numbers(found.relation_logits.sigmoid())
        results = []
        for at, (window, spans) in enumerate(zip(windows, found.spans.tolist(), strict=True)):
            spans = [(first, last) for first, last in spans if first >= 0]
            own = [(first - window.shift, last - window.shift) for first, last in spans]
            entities = [
                (span, name, float(odds))
                for span, (first, last) in zip(own, spans, strict=True)
                for name, odds in zip(self.encoder.entity_types, types[at, first, last - first], strict=True)
                if odds > 0.5 and span[0] in window.central
            ]
            odds = predicates[at, : len(own), : len(own), : len(self.encoder.predicates)]
            triples = [
                (own[s], self.encoder.predicates[p], own[o], float(odds[s, o, p]))
                for s, o, p in np.argwhere(odds > 0.5)
            ]
            results.append((entities, triples))
        return results

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        rows = [row["about"] for row in batch["rows"]]
        found = by_window(self.encoder, model, rows, partial(self._found, model))
        return columns_of([_extracted(row, [one for _, one in own]) for row, own in zip(rows, found, strict=True)])

    def metrics(self, observed: Observed) -> Metrics:
        """A triple is right if its three texts are, and an entity if its offsets and its type are."""
        counts = np.array(observed["counts"].tolist())
        found = metrics.f1_of_sets(counts[:, :3]) | {"entity_f1": metrics.f1_of_sets(counts[:, 3:])["f1"]}
        return {name: found[name] for name in self.metric_signs}

    def baseline(self, train: Split, valid: Split) -> Metrics:
        """Nothing is found."""
        counts = [_extracted(row, [])["counts"] for row in self.encoder.scored_rows(valid)]
        return self.metrics({"counts": np.array(counts)})

    def predictions(self, observed: Observed) -> pa.Table:
        return table_of(observed, {"prediction": pa.list_(TRIPLE), "predicted_entities": pa.list_(ENTITY)})


def _text_places(window: Window) -> list[int]:
    return [window.shift + window.held.start, window.shift + window.held.stop]


def _triple(text: str, subject: Sequence[int], predicate: str, target: Sequence[int], odds: float = 1.0) -> Example:
    values = text[slice(*subject)], predicate, text[slice(*target)], subject[0], target[0], odds
    return dict(zip(TRIPLE.names, values, strict=True))


def _extracted(row: dict[str, Any], windows: list[tuple[list[Any], list[Any]]]) -> dict[str, Any]:
    text, starts, ends = row["text"], row["whole"]["starts"], row["whole"]["ends"]
    entities = sorted(entity for own, _ in windows for entity in own)
    letters = {span: (starts[span[0]], ends[span[1]]) for span, _, _ in entities}
    odds = {triple[:3]: triple[3] for triple in sorted(triple for _, own in windows for triple in own)}
    triples = [
        _triple(text, letters[s], p, letters[o], odds[s, p, o]) for s, p, o in odds if s in letters and o in letters
    ]
    shown = [(text[slice(*letters[span])], kind, *letters[span], sure) for span, kind, sure in entities]
    found = {"prediction": triples, "predicted_entities": [dict(zip(ENTITY.names, one, strict=True)) for one in shown]}
    if "triples" not in row:
        return found
    true = [_triple(text, *triple) for triple in row["triples"]]
    of_triples = metrics.overlap(_texts_of(triples), _texts_of(true))
    predicted_entities = {(*letters[span], kind) for span, kind, _ in entities}
    of_entities = metrics.overlap(predicted_entities, {(*span, kind) for span, kind in row["entities"]})
    return found | {"counts": (*of_triples, *of_entities), "label": true}


def _texts_of(triples: list[Example]) -> set[tuple[str, ...]]:
    return {tuple(triple[part] for part in _PARTS) for triple in triples}
