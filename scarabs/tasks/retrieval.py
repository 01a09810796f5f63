"""Retrieval: from rows in which users chose items, to each user's best items in the whole catalogue."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from scarabs import metrics
from scarabs.data.inputs import require_columns
from scarabs.data.loader import Examples
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.errors import InputError, listed, quoted
from scarabs.features import diagnostics, settings
from scarabs.features.catalogue import Catalogue
from scarabs.features.encoder import TableEncoder
from scarabs.features.fitting import fit_table, left_out
from scarabs.features.interactions import Interactions, side_columns
from scarabs.features.scan import scan
from scarabs.hashing import fingerprint, seeded
from scarabs.job import Job, Ranking
from scarabs.labels.binary import BinaryLabel
from scarabs.labels.scan import LabelFindings, LabelScan
from scarabs.labels.targets import Targets
from scarabs.settings import parse
from scarabs.storage import Place
from scarabs.tasks.base import Findings
from scarabs.tasks.rules import RETRIEVAL_METRICS
from scarabs.tasks.table import TableTask, architecture, matrix_table

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from scarabs.tasks.base import Batch
    from scarabs.tasks.origin import Origin

CATALOGUE_FILE = "catalogue.parquet"
DEFAULT_RANKING = Ranking(top_k=10, exclude_history=False)


class RetrievalTask(TableTask):
    name = "retrieval"
    metric_signs = RETRIEVAL_METRICS
    scoring_batch_size = full_batch = 1024

    def __init__(self, rows: Interactions, catalogue: Catalogue, ranking: Ranking) -> None:
        self.rows, self.encoder, self.catalogue, self.ranking = rows, rows.encoder, catalogue, ranking
        fields = self.encoder.layout()["fields"]
        slots = [(at, field) for at, field in enumerate(fields) for _ in field["tables"] * field.get("length", 1)]
        self.history_slots = [
            slot
            for slot, (at, field) in enumerate(slots)
            if at < rows.user_fields and "length" in field and field["tables"] == fields[rows.user_fields]["tables"]
        ]
        if ranking.exclude_history and not self.history_slots:
            raise InputError(
                "data.exclude_history needs a list of the user's earlier items in data.user_features, as in "
                f"data.features.history={{kind: sequence, share: {rows.item}}}. Train with one, or remove the key."
            )

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        everything = [source for opened in sources.values() for source in opened]
        require_columns(everything, job.data.labels, "which data.labels names")
        cls.check_weights(job, sources)
        if origin and isinstance(origin.task, RetrievalTask):
            origin.task.check_inheritance(job, sources, origin)
            for side, fields in origin.task.rows.sides.items():
                stated = [job.data.columns.get(side), *getattr(job.data, f"{side}_features")]
                if new := [name for name in stated if name and name not in origin.task.encoder.names[fields]]:
                    raise InputError(f"{origin.folder} has no {side} column {quoted(new[0])}, and cannot gain one.")
            return
        users, items = side_columns(job.data, sources["train"][0])
        require_columns(everything, users + items, "which describes the user or the item")
        if (kind := getattr(job.data.features.get(items[0]), "kind", "category")) != "category":
            raise InputError(f"data.features.{items[0]}.kind is {kind}, but an item's id is a category. Remove it.")

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        source, stated = shares[0].piece.source, set(job.data.features)
        users, items = side_columns(job.data, source)
        ids = [name for name in (users[0], items[0]) if name not in job.data.user_features]
        data = job.data.model_copy(update={"features": dict.fromkeys(ids, settings.Category()) | job.data.features})
        fitted = fit_table(data, _label_scan(job), shares, mapper, only=users + items)
        rows = Interactions(fitted.encoder, len(users), _targets(job, fitted.labels))
        task = cls(rows, rows.catalogue(shares, mapper), _ranking(job.data, DEFAULT_RANKING))
        notes = [f"The catalogue has {len(task.catalogue):,} items."]
        if unused := [name for name in source.columns if name not in (*users, *items, *left_out(data, [source]))]:
            notes.append(f"Not used: {listed(unused)}. data.user_features and data.item_features add columns.")
        warnings = diagnostics.warnings(fitted.encoder, fitted.profiles, stated | set(ids))
        return task, Findings(diagnostics.overview(fitted.encoder, stated), warnings, notes)

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        encoder, findings = self.regrown(job, shares, mapper)
        targets = _targets(job, scan(shares, _label_scan(job), {}, mapper).labels)
        rows = replace(self.rows, encoder=encoder, targets=targets)
        catalogue = rows.catalogue(shares, mapper, [rows.carried(self.catalogue, self.encoder)])
        findings.notes.append(f"The catalogue: {len(self.catalogue):,} -> {len(catalogue):,} items.")
        return type(self)(rows, catalogue, _ranking(job.data, self.ranking)), findings

    def with_options(self, options: dict[str, Any]) -> Self:
        given = parse(Ranking, {key: options.pop(key) for key in Ranking.model_fields if key in options}, "data")
        return type(self)(self.rows, self.catalogue, _ranking(given, self.ranking))

    def columns(self, labelled: bool) -> list[str]:
        return self.rows.columns if labelled else self.encoder.names[self.rows.sides["user"]]

    def labelled_columns(self, source: Source) -> list[str]:
        present = [name for name in self.rows.targets.optional_columns if name in source.columns]
        return list(dict.fromkeys(self.rows.columns + present))

    def encode(self, table: pa.Table, labelled: bool) -> pa.Table:
        ids, dense = self.encoder.encode(table, slice(None) if labelled else self.rows.sides["user"])
        if not labelled:
            return matrix_table({"ids": ids, "values": dense})
        matrices = self.rows.targets.encode(table)
        matrices |= {
            "ids": ids,
            "values": dense,
            "numbers": self.catalogue.numbers(self.rows.item_names(table))[:, None],
        }
        chosen = matrices.pop("labels", np.ones((len(table), 1)))[:, 0] == 1
        return matrix_table({name: matrix[chosen] for name, matrix in matrices.items()})

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        job = super().settle(job.updated(data=self.ranking.model_dump()), examples, origin)
        if architecture(job, origin) == "recdcl" and job.train.micro_batch_size:
            raise InputError("recdcl's loss needs its whole batch in one pass. Remove train.micro_batch_size.")
        return job

    def describe(self, folder: Place) -> dict[str, Any]:
        self.encoder.save_vocabularies(folder)
        self.catalogue.save(folder / CATALOGUE_FILE)
        return self._described()

    def _described(self) -> dict[str, Any]:
        sides = {"features": self.encoder.describe(), "user_fields": self.rows.user_fields}
        return self.rows.targets.describe() | sides | {"ranking": self.ranking.model_dump()}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        encoder = TableEncoder.load(described["features"], folder)
        rows = Interactions(encoder, described["user_fields"], Targets.restore(described))
        return cls(rows, Catalogue.load(folder / CATALOGUE_FILE), Ranking(**described["ranking"]))

    def identity(self) -> str:
        return fingerprint([self._described(), self.vocabulary_digests(), self.catalogue.digest()])

    def config_keys(self, job: Job) -> dict[str, Any]:
        return {"user_fields": self.rows.user_fields}

    def needs_whole_batch(self, job: Job) -> bool:
        return "negatives" not in job.model.config

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        import torch

        drop, catalogue, negatives = self.id_dropout(job), self.catalogue, job.model.config.get("negatives")
        log_shares = torch.tensor(np.log(catalogue.counts.clip(1) / max(catalogue.counts.sum(), 1))).float()

        def collate(examples: Examples, epoch: int) -> Batch:
            whole, start = (examples.whole, examples.start) if examples.whole else (examples, 0)
            batch = self.collate(whole.table)
            drop(batch["ids"].numpy(), whole.rows, epoch)
            numbers = batch["numbers"] = batch["numbers"][:, 0]
            batch["own"] = torch.arange(start, start + len(examples))
            if not negatives:
                return batch | {"log_shares": log_shares[numbers]}
            # Any item but the row's own, by a draw that depends on the row and not on its worker.
            draws = seeded(examples.rows[:, None] * negatives + np.arange(negatives), job.seed, epoch, 1)
            steps = 1 + (draws % np.uint64(max(len(catalogue) - 1, 1))).astype(np.int64)
            drawn = ((numbers.numpy()[:, None] + steps) % len(catalogue)).ravel()
            ids, dense = torch.from_numpy(catalogue.ids[drawn]), torch.from_numpy(catalogue.dense[drawn])
            return batch | {"negative_ids": ids, "negative_values": dense}

        return collate

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return model(**batch).loss * len(batch["own"])

    def observe(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        from scarabs.tasks.search import best_items

        users = model.split(batch["ids"], batch.get("values"))[0]
        seen = users.ids[:, self.history_slots] if self.ranking.exclude_history else None
        scores, numbers = best_items(model, self.catalogue, users, self.ranking.top_k or 1, seen)
        if "numbers" not in batch:
            return {"scores": scores.cpu().numpy(), "numbers": numbers.cpu().numpy()}
        hits = ((numbers == batch["numbers"]) & (scores > -np.inf)).cpu().numpy()
        observed = {"gain": hits @ (1 / np.log2(np.arange(hits.shape[1]) + 2, dtype=np.float32))}
        return observed | ({"weights": batch["weights"][:, 0].cpu().numpy()} if "weights" in batch else {})

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        """Each row is a query with one right item. An item that the catalogue lacks is a miss."""
        gain, weights = observed["gain"], observed.get("weights")
        return {"recall_at_k": metrics.mean(gain > 0, weights), "ndcg_at_k": metrics.mean(gain, weights)}

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        kept = observed["scores"] > -np.inf
        offsets = np.cumsum([0, *kept.sum(1)], dtype=np.int32)
        items, scores = self.catalogue.typed_names.take(observed["numbers"][kept]), observed["scores"][kept]
        columns = {"prediction": items, "scores": pa.array(scores)}
        return pa.table({name: pa.ListArray.from_arrays(offsets, flat) for name, flat in columns.items()})


def _label_scan(job: Job) -> LabelScan:
    return LabelScan(dict.fromkeys(job.data.labels, BinaryLabel.kind), job.data.weight)


def _targets(job: Job, found: LabelFindings) -> Targets:
    labels = [BinaryLabel.fit_marker(name, found.profiles[name], found.pieces) for name in job.data.labels]
    return Targets([*labels], job.data.weight, found.mean_weight(job.data.weight) if job.data.weight else 1.0)


def _ranking(given: Ranking, otherwise: Ranking) -> Ranking:
    stated = {key: value for key in Ranking.model_fields if (value := getattr(given, key)) is not None}
    return otherwise.model_copy(update=stated)
