"""Retrieval: from rows in which users chose items, to each user's best items in the whole catalogue."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.hashing import fingerprint, seeded
from scarabs.core.job import Job, Ranking
from scarabs.core.settings import features as settings
from scarabs.core.settings.base import parse
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.data.inputs import require_columns
from scarabs.data.labels.binary import BinaryLabel
from scarabs.data.labels.sampling import NegativeSampler
from scarabs.data.labels.scan import LabelFindings, LabelScan
from scarabs.data.labels.targets import Targets
from scarabs.data.loader import Examples, evaluation_batches
from scarabs.data.source import Source, every_source
from scarabs.data.splits import Mapper, Sampler, Share
from scarabs.tables.features import coverage, diagnostics
from scarabs.tables.features.catalogue import Catalogue
from scarabs.tables.features.choices import Choices, Earlier
from scarabs.tables.features.encoder import TableEncoder
from scarabs.tables.features.fitting import fit_table, left_out, require_ignored
from scarabs.tables.features.interactions import Interactions, id_column, side_columns
from scarabs.tables.features.scan import scan
from scarabs.tables.features.vocabulary import UNKNOWN
from scarabs.tables.parts import TableTask, architecture, matrix_table
from scarabs.training.tasks.checks import RETRIEVAL_METRICS
from scarabs.training.tasks.task import Findings, Task, with_tally

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from scarabs.training.preparation.origin import Origin
    from scarabs.training.tasks.task import Batch

CATALOGUE_FILE, CHOICES_FILE = "catalogue.parquet", "choices.parquet"
DEFAULT_TOP_K = 10
# Unasked, earlier choices are passed over if few rows repeat one, and if the driver can well hold them all.
FEW_REPEATS, MOST_CHOICES_UNASKED = 0.02, 20_000_000


@dataclass
class RetrievalTask(TableTask):
    name = "retrieval"
    metric_signs = RETRIEVAL_METRICS
    scoring_batch_size = full_batch = 1024

    encoder: TableEncoder = field(init=False)
    targets: Targets  # with a label, only its positive rows are choices
    rows: Interactions
    catalogue: Catalogue
    choices: Earlier
    ranking: Ranking

    def __post_init__(self) -> None:
        self.encoder = self.rows.encoder
        if self.ranking.exclude_history and not (self.choices or self.rows.histories):
            raise InputError(
                "exclude_history needs to know a user's earlier items. Train with data.exclude_history=true and the "
                "user's id, or with a history in data.user_features."
            )

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        data, train = job.data, sources["train"]
        everything = every_source(sources)
        cls.require_targets(job, everything, train)
        if origin and isinstance(origin.task, RetrievalTask):
            origin.task.check_inheritance(job, sources, origin)
            return
        require_ignored(data, sources)
        users, items = side_columns(data, train[0])
        require_columns(everything, users + items, "which describes the user or the item")
        if (kind := getattr(data.features.get(items[0]), "kind", "category")) != "category":
            raise InputError(f"data.features.{items[0]}.kind is {kind}, but an item's id is a category. Remove it.")

    def check_inheritance(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin) -> None:
        super().check_inheritance(job, sources, origin)
        data = job.data
        for side, fields in self.rows.sides.items():
            own = getattr(self.rows, side)
            if data.columns.get(side, own) != own:
                raise InputError(f"data.columns.{side} was {quoted(own)} for {origin.folder}. Leave it out.")
            if new := [name for name in getattr(data, f"{side}_features") if name not in self.encoder.names[fields]]:
                raise InputError(f"{origin.folder} has no {side} column {quoted(new[0])}, and cannot gain one.")
        for name in (label.name for label in self.targets.labels if not data.labels):
            if name in sources["train"][0].columns and name not in data.ignore:
                raise InputError(
                    f"{origin.folder} learnt only the rows where {quoted(name)} is positive. Put that column in "
                    "data.labels again or, to learn every row, in data.ignore."
                )

    @classmethod
    def sampler(cls, job: Job) -> Sampler | None:
        """Other rows would add users and items whose vectors nothing trains."""
        return NegativeSampler(job.data.labels[0], 0.0, 0) if job.data.labels else None

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        source, stated = shares[0].piece.source, set(job.data.features)
        (users, items), user = side_columns(job.data, source), id_column(job.data, source, "user")
        ids = dict.fromkeys(filter(None, (user, items[0])), settings.Category())
        data = job.data.model_copy(update={"features": ids | job.data.features})
        fitted = fit_table(data, LabelScan({}, data.weight), shares, mapper, only=users + items)
        rows = Interactions(fitted.encoder, len(users), user)
        catalogue, choices, excludes = rows.catalogue(shares, mapper), Earlier.of(), data.exclude_history
        notes = [f"The catalogue has {len(catalogue):,} items."]
        if user and (excludes or (excludes is None and catalogue.counts.sum() <= MOST_CHOICES_UNASKED)):
            trained, held_out, made = rows.choices(shares, mapper, catalogue, _label(job))
            choices = Earlier.of(trained, held_out)
            if excludes is None and (excludes := len(trained) > (1 - FEW_REPEATS) * made):
                notes.append(
                    "Users hardly choose an item twice, so earlier choices are passed over (data.exclude_history)."
                )
        if unused := [name for name in source.columns if name not in (*users, *items, *left_out(data, [source]))]:
            notes.append(f"Not used: {listed(unused)}. data.user_features and data.item_features add columns.")
        ranking = Ranking(top_k=data.top_k or DEFAULT_TOP_K, exclude_history=bool(excludes))
        task = cls(_targets(job, fitted.labels), rows, catalogue, choices if excludes else Earlier.of(), ranking)
        warnings = diagnostics.warnings(fitted.encoder, fitted.profiles, stated | set(ids))
        return task, Findings(diagnostics.overview(fitted.encoder, stated), warnings, notes)

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        (encoder, findings), data = self.regrown(job, shares, mapper), job.data
        targets = _targets(job, scan(shares, LabelScan({}, data.weight), {}, mapper).labels)
        rows, ranking, retires = (
            replace(self.rows, encoder=encoder),
            _ranking(data, self.ranking),
            bool(data.retire_after),
        )
        catalogue = rows.catalogue(shares, mapper, [rows.carried(self.catalogue, self.encoder, retires)])
        choices = Earlier.of()
        if ranking.exclude_history and rows.user:
            self._require_choices()
            before = Choices.merged([self.choices.trained, self.choices.held_out])
            carried = rows.carried_choices(before, self.catalogue, catalogue, retires)
            trained, held_out, _ = rows.choices(shares, mapper, catalogue, _label(job))
            choices = Earlier.of(Choices.merged([carried, trained]), held_out)
        findings.notes.append(f"The catalogue: {len(self.catalogue):,} -> {len(catalogue):,} items.")
        if not data.grow_vocabulary and (unknown := np.count_nonzero(catalogue.ids[:, 0] == UNKNOWN)):
            findings.warnings.append(
                f"{unknown:,} items share the unknown row. data.grow_vocabulary=true gives each its own."
            )
        return type(self)(targets, rows, catalogue, choices, ranking), findings

    def _require_choices(self) -> None:
        if self.choices.is_absent:
            raise InputError(
                f"This model passes over what its users chose before, which is in {self.choices.file_name} in its "
                "run's folder. Copy that file beside the model's folder, or set exclude_history=false."
            )

    def with_options(self, options: dict[str, Any]) -> Self:
        given = parse(Ranking, {key: options.pop(key) for key in Ranking.model_fields if key in options}, "data")
        task = copy.copy(self)
        task.ranking = _ranking(given, self.ranking)
        task.__post_init__()
        return task

    def columns(self, labelled: bool) -> list[str]:
        labels = [label.name for label in self.targets.labels]
        return self.encoder.names + labels if labelled else self.encoder.names[self.rows.sides["user"]]

    def encode(self, table: pa.Table, labelled: bool) -> pa.Table:
        ids, dense = self.encoder.encode(table, slice(None) if labelled else self.rows.sides["user"])
        matrices = {"ids": ids, "values": dense}
        if self.ranking.exclude_history:
            self._require_choices()
            matrices["users"] = self.rows.user_keys(table)[:, None].view(np.int32)
            matrices["earlier"] = self.rows.earlier_items(table, self.catalogue)
        if not labelled:
            return with_tally(matrix_table(matrices), coverage.count(self.encoder, ids, self.rows.sides["user"]))
        matrices |= self.targets.encode(table) | {
            "numbers": self.catalogue.numbers(self.rows.item_names(table))[:, None]
        }
        chosen = matrices.pop("labels", np.ones((len(table), 1)))[:, 0] == 1
        weight = float(matrices["weights"][chosen].sum() if self.targets.weight else chosen.sum())
        tally = {"weight": weight, "rows_skipped": int(np.count_nonzero(~chosen))}
        return with_tally(
            matrix_table({name: matrix[chosen] for name, matrix in matrices.items()}),
            tally | coverage.count(self.encoder, ids[chosen]),
        )

    def conclude(self, tallies: Mapping[str, Counter[str]], findings: Findings) -> None:
        self.note_coverage(tallies, findings)
        labelled = {split: tally for split, tally in tallies.items() if split != "given" or "weight" in tally}
        if empty := [split for split, tally in labelled.items() if not tally["weight"]]:
            raise InputError(f"None of the {empty[0]} rows is a choice with a weight above 0. Check their labels.")

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        for key, value in ("train.micro_batch_size", job.train.micro_batch_size), ("data.weight", job.data.weight):
            if value and architecture(job, origin) == "recdcl":
                raise InputError(f"recdcl's loss is one figure for its whole batch, so it takes no {key}. Remove it.")
        return super().settle(job.updated(data=self.ranking.model_dump()), examples, origin)

    def describe(self, folder: Place) -> dict[str, Any]:
        self.encoder.save_vocabularies(folder)
        self.catalogue.save(folder / CATALOGUE_FILE)
        return self._described() | {"seen": self.seen._asdict()}

    def private_files(self) -> list[str]:
        return [self.choices.file_name] if self.choices else []

    def save_private_files(self, folder: Place) -> None:
        if self.choices:
            self._require_choices()
            self.choices.save(folder)

    def _described(self) -> dict[str, Any]:
        sides = {"features": self.encoder.describe(), "user_fields": self.rows.user_fields, "user": self.rows.user}
        digests = {CATALOGUE_FILE: self.catalogue.digest(), CHOICES_FILE: self.choices.digest}
        return self.targets.describe() | sides | {"ranking": self.ranking.model_dump(), "digests": digests}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        rows = Interactions(
            TableEncoder.load(described["features"], folder), described["user_fields"], described["user"]
        )
        catalogue, digests = Catalogue.load(folder / CATALOGUE_FILE, rows.normalizes(rows.item)), described["digests"]
        if digests[CATALOGUE_FILE] != catalogue.digest():
            raise ValueError(f"{CATALOGUE_FILE} is of another model")
        choices = Earlier.load(folder, digests[CHOICES_FILE])
        task = cls(Targets.restore(described), rows, catalogue, choices, Ranking(**described["ranking"]))
        task.seen = coverage.Seen(**described.get("seen", {}))
        return task

    def identity(self) -> str:
        return fingerprint([self._described(), self.vocabulary_digests()])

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
            batch = self.collate(
                whole.table.select([name for name in whole.table.column_names if name not in ("users", "earlier")])
            )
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

    def _best_items(self, model: PreTrainedModel, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        from scarabs.tables.search import best_items

        users = model.split(batch["ids"], batch.get("values"))[0]
        return best_items(model, self.catalogue, users, self.ranking.top_k or 1, self._barred(batch))

    def probe(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        return {"scores": self._best_items(model, batch)[0].cpu().numpy()} | self.observe(model, batch)

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None]:
        """Every user is given the most popular items, less those that are passed over."""
        places, parts = np.argsort(np.argsort(-self.catalogue.counts, kind="stable")), []
        for examples in evaluation_batches(valid, self.scoring_batch_size, 0, 1):
            batch = self.collate(examples.table)
            chosen = batch["numbers"][:, 0].numpy()
            ranks = np.where(chosen >= 0, places[chosen], np.inf)
            if barred := self._barred(batch):
                rows, items = (side[barred[1] >= 0] for side in barred)
                rows, items = np.divmod(np.unique(rows * len(places) + items), len(places))
                ranks -= np.bincount(rows, places[items] < ranks[rows], len(ranks))
                ranks[rows[items == chosen[rows]]] = np.inf
            gain = np.where(ranks < (self.ranking.top_k or 1), 1 / np.log2(ranks + 2), 0)
            parts.append({"gain": gain} | ({"weights": batch["weights"][:, 0].numpy()} if "weights" in batch else {}))
        return self.metrics({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    def observe(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        scores, numbers = self._best_items(model, batch)
        if "numbers" not in batch:
            return {"scores": scores.cpu().numpy(), "numbers": numbers.cpu().numpy()}
        hits = ((numbers == batch["numbers"]) & (scores > -np.inf)).cpu().numpy()
        observed = {"gain": hits @ (1 / np.log2(np.arange(hits.shape[1]) + 2, dtype=np.float32))}
        return observed | ({"weights": batch["weights"][:, 0].cpu().numpy()} if "weights" in batch else {})

    def vectors(self, side: str, has_input: bool) -> Task:
        from scarabs.tables.vectors import VectorsTask

        return VectorsTask(self, side, has_input)

    def _barred(self, batch: Batch) -> tuple[np.ndarray, np.ndarray] | None:
        if "users" not in batch:
            return None
        chosen = batch["numbers"][:, 0].cpu().numpy() if "numbers" in batch else None
        rows, items = self.choices.barred(batch["users"].cpu().numpy().view(np.uint64)[:, 0], chosen)
        if "earlier" not in batch:
            return rows, items
        earlier = batch["earlier"].cpu().numpy()
        return np.append(rows, np.indices(earlier.shape)[0]), np.append(items, earlier)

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


def _label(job: Job) -> str | None:
    return next(iter(job.data.labels), None)


def _targets(job: Job, found: LabelFindings) -> Targets:
    weight = job.data.weight
    return Targets(list(map(BinaryLabel.marker, job.data.labels)), weight, found.mean_weight(weight) if weight else 1.0)


def _ranking(given: Ranking, otherwise: Ranking) -> Ranking:
    stated = {key: value for key in Ranking.model_fields if (value := getattr(given, key)) is not None}
    return otherwise.model_copy(update=stated)
