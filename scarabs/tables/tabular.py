"""Predicting a table's labels from its other columns: `ctr`, `tabular_classification` and `tabular_regression`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.data.inputs import require_columns
from scarabs.data.labels import tally
from scarabs.data.labels.binary import BinaryLabel
from scarabs.data.labels.classes import ClassLabel
from scarabs.data.labels.number import NumberLabel
from scarabs.data.labels.sampling import NegativeSampler
from scarabs.data.labels.scan import LabelFindings, LabelScan
from scarabs.data.labels.targets import Targets
from scarabs.data.loader import Examples
from scarabs.data.source import BadValue, Source, every_source
from scarabs.data.splits import Mapper, Sampler, Share
from scarabs.tables.base_rates import TableCalibrator, observe_constant
from scarabs.tables.features import coverage, diagnostics
from scarabs.tables.features.encoder import TableEncoder
from scarabs.tables.features.fitting import feature_columns, fit_table, left_out, require_ignored
from scarabs.tables.features.scan import scan
from scarabs.tables.parts import TableTask, architecture, matrix_table
from scarabs.training.tasks.checks import LABEL_KINDS, check_metric
from scarabs.training.tasks.task import Findings, Graph, with_tally

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from scarabs.training.preparation.origin import Origin
    from scarabs.training.tasks.task import Batch, Calibrator


class TabularTask(TableTask):
    """The three tasks differ only in the kind of label that they expect, which gives the headline metric."""

    def __init__(self, encoder: TableEncoder, targets: Targets) -> None:
        self.encoder, self.targets = encoder, targets
        self.metric_signs = targets.signs(LABEL_KINDS[self.name])

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        data, train = job.data, sources["train"]
        everything = every_source(sources)
        cls.require_targets(job, everything, train)
        for split, opened in sources.items():
            if data.group_by and (split != "train" or data.holds_out):
                require_columns(opened, [data.group_by], "which data.group_by names")
        if origin and isinstance(origin.task, TabularTask):
            origin.task.check_inheritance(job, sources, origin)
            origin.task.check_labels(job, origin)
            return
        require_columns(train, list(data.features), "which data.features names")
        require_ignored(data, sources)
        require_columns(everything, feature_columns(data, train), "which data.train has")

    def check_labels(self, job: Job, origin: Origin) -> None:
        """A label may have another name than in the earlier model, but not another place or kind."""
        before, now = [label.name for label in self.targets.labels], job.data.labels
        if len(before) != len(now) or any(new != old and new in before for old, new in zip(before, now, strict=True)):
            raise InputError(f"{origin.folder} learnt {listed(before)}. List as many in data.labels, in that order.")
        for name, label in zip(now, self.targets.labels, strict=True):
            if job.data.label_kinds.get(name, label.kind) != label.kind:
                raise InputError(f"data.label_kinds.{name} was {label.kind} for {origin.folder}. Leave it out.")

    @classmethod
    def sampler(cls, job: Job) -> Sampler | None:
        share = job.data.keep_negatives
        return NegativeSampler(job.data.labels[0], share, job.seed) if share < 1 else None

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        data, own_kind = job.data, LABEL_KINDS[cls.name]
        unstated = None if own_kind == BinaryLabel.kind and len(data.labels) > 1 else own_kind
        kinds = {name: data.label_kinds.get(name, unstated) for name in data.labels}
        fitted, stated = fit_table(data, LabelScan(kinds, data.weight), shares, mapper), set(data.features)
        labels = [fitted.labels.label(name, kind) for name, kind in kinds.items()]
        if all(label.kind != own_kind for label in labels):
            other = next(task for task, kind in LABEL_KINDS.items() if kind == labels[0].kind)
            first = labels[0]
            raise InputError(
                f"The task {cls.name} needs a {own_kind} label, but {quoted(first.name)} is read as {first.kind} "
                f"({first.summary()}). Use {other}, or set data.label_kinds.{first.name}={own_kind}."
            )
        table = diagnostics.overview(fitted.encoder, stated)
        table += [
            [label.name, f"{label.kind} label", label.summary(), "job" if kinds[label.name] else "inferred"]
            for label in labels
        ]
        warnings = diagnostics.warnings(fitted.encoder, fitted.profiles, stated)
        warnings += [doubt for label in labels for doubt in label.doubts()]
        return cls(fitted.encoder, _with_row_columns(Targets(labels), job, fitted.labels)), Findings(table, warnings)

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        data, targets, found = job.data, self.targets.renamed(job.data.labels), LabelFindings()
        encoder, findings = self.regrown(job, shares, mapper)
        with_classes = [label for label in targets.labels if isinstance(label, ClassLabel)]
        if with_classes or data.weight:
            wanted = LabelScan({label.name: label.kind for label in targets.labels}, data.weight)
            found = scan(shares, wanted, {}, mapper).labels
        for label in with_classes:
            label.refuse_new_classes(found.profiles[label.name], found.pieces)
        sources = [share.piece.source for share in shares]
        accounted_for = {*encoder.names, *left_out(data, sources), data.group_by}
        unused = dict.fromkeys(name for source in sources for name in source.columns if name not in accounted_for)
        if unused:
            findings.warnings.append(f"The earlier model has no field for {listed(unused)}, which it goes on without.")
        return type(self)(encoder, _with_row_columns(targets, job, found)), findings

    def columns(self, labelled: bool) -> list[str]:
        return self.encoder.names + [label.name for label in self.targets.labels if labelled]

    def encode(self, table: pa.Table, labelled: bool) -> pa.Table:
        matrices = self.targets.encode(table) if labelled else {}
        matrices["ids"], matrices["values"] = self.encoder.encode(table)
        counted = coverage.count(self.encoder, matrices["ids"])
        if labelled:
            counted |= tally.count(self.targets, table, matrices)
        return with_tally(matrix_table(matrices), counted)

    def encode_few(self, rows: Sequence[Mapping[str, Any]]) -> pa.Table | None:
        with suppress(KeyError, BadValue):
            ids, dense = self.encoder.encode_few(rows)
            encoded = matrix_table({"ids": ids, "values": dense})
            return (
                encoded if len(rows) < coverage.FEWEST_ROWS else with_tally(encoded, coverage.count(self.encoder, ids))
            )
        return None

    def conclude(self, tallies: Mapping[str, Counter[str]], findings: Findings) -> None:
        for split, counted in tallies.items():
            if split != "given" or "0/weight" in counted:  # rows to predict have no labels
                findings.warnings.extend(tally.doubts(self.targets, split, counted))
        self.note_coverage(tallies, findings)
        if "train" in tallies:
            self.targets = tally.concluded(self.targets, tallies)

    def heads(self) -> list[dict[str, Any]]:
        return [label.head() for label in self.targets.labels]

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        check_metric(job, self.metric_signs)
        if job.data.group_by and all(head["kind"] != BinaryLabel.kind for head in self.heads()):
            raise InputError("data.group_by gives an AUC within groups, which needs a binary label. Remove it.")
        if architecture(job, origin) == "esmm" and self.targets.second_alone:
            raise self._not_a_funnel(self.targets.second_alone)
        kinds = {label.name: label.kind for label in self.targets.labels}
        return super().settle(job.updated(data={"label_kinds": kinds}) if len(kinds) > 1 else job, examples, origin)

    def _not_a_funnel(self, rows: int | None = None) -> InputError:
        first, second = (quoted(label.name) for label in self.targets.labels)
        return InputError(
            f"For esmm, {second} can only follow {first}, but {f'{rows:,}' if rows else 'some'} rows have it alone. "
            "Put the earlier event first in data.labels, correct those rows, or use mmoe."
        )

    def describe(self, folder: Place) -> dict[str, Any]:
        self.encoder.save_vocabularies(folder)
        return {**self.targets.describe(), "features": self.encoder.describe(), "seen": self.seen._asdict()}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = cls(TableEncoder.load(described["features"], folder), Targets.restore(described))
        task.seen = coverage.Seen(**described.get("seen", {}))
        return task

    def identity(self) -> str:
        described = self.targets.describe()
        labels = described.pop("labels")
        return fingerprint([*labels, self.encoder.describe(), self.vocabulary_digests(), *described.items()])

    def config_keys(self, job: Job) -> dict[str, Any]:
        first, *others = labels = self.targets.labels
        logits = list(self.targets.starts or (logit for label in labels for logit in label.initial_logits()))
        logits[0] += math.log(job.data.keep_negatives)
        if job.model.name == "esmm":
            logits[1] = self.targets.second_start or 0.0
        names = [] if others else first.names()
        keys = {"targets": self.heads(), "initial_logit": logits}
        return keys | ({"id2label": dict(enumerate(names))} if names else {})

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        import torch

        drop, stated = self.id_dropout(job), job.train.label_weights
        label_weights = torch.tensor([[stated.get(name, 1.0) for name in job.data.labels]])
        # With fewer negatives the odds are higher by this much, so the loss adds it and the model learns the true ones.
        offset = torch.tensor(-math.log(job.data.keep_negatives))

        def collate(examples: Examples, epoch: int) -> Batch:
            batch = self.collate(examples.table)
            drop(batch["ids"].numpy(), examples.rows, epoch)
            batch.pop("groups", None)
            if stated:
                batch["weights"] = batch.get("weights", 1) * label_weights
            return batch | ({"offset": offset} if job.data.keep_negatives < 1 else {})

        return collate

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return model(**batch).loss * len(batch["labels"])

    def observe(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        logits = model(batch["ids"], batch.get("values")).logits.cpu().numpy()
        labels = model.completed(batch["labels"]).cpu().numpy() if "labels" in batch else None
        observed = self.targets.observe(logits, labels)
        if model.is_funnel and labels is not None and (labels[:, 1] > labels[:, 0]).any():
            raise self._not_a_funnel()
        if model.is_funnel and labels is None:
            observed["conditional"] = np.exp(np.diff(-np.logaddexp(0, -logits.astype(np.float64)))[:, 0])
        return observed | {name: batch[name].cpu().numpy() for name in ("weights", "groups") if name in batch}

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        return self.targets.metrics(observed, LABEL_KINDS[self.name])

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None]:
        return self.metrics(observe_constant(self.targets, train, valid, self.scoring_batch_size))

    def can_calibrate(self) -> bool:
        return any(head["kind"] == BinaryLabel.kind for head in self.heads())

    def calibrator(self, rest: Split | None, are_latest: bool) -> Calibrator:
        return TableCalibrator(self.targets, rest, are_latest)

    def drop_calibration(self, model: Any) -> None:
        if model.config.calibration:
            model.config.calibration = None

    def truths(self, observed: Mapping[str, np.ndarray]) -> dict[str, Any]:
        labels = enumerate(self.targets.labels)
        return {f"{self.targets.prefix(label)}label": label.decode(observed["labels"][:, at]) for at, label in labels}

    def positives(self) -> dict[str, Any]:
        binary = [label for label in self.targets.labels if label.head()["kind"] == BinaryLabel.kind]
        return {self.targets.prefix(label): label.decode(np.ones(1))[0] for label in binary}

    def graph(self) -> Graph:
        def inputs(table: pa.Table) -> dict[str, torch.Tensor]:
            return {name: x.long() if name == "ids" else x for name, x in self.collate(table).items()}

        def outputs(logits: torch.Tensor) -> dict[str, torch.Tensor]:
            found = {}
            for label, own in zip(self.targets.labels, logits.split([h["size"] for h in self.heads()], 1), strict=True):
                if isinstance(label, NumberLabel):
                    found[f"{self.targets.prefix(label)}prediction"] = own[:, 0] * label.deviation + label.mean
                else:
                    chance = own[:, 0].sigmoid() if own.shape[1] == 1 else own.softmax(1).amax(1)
                    found[f"{self.targets.prefix(label)}probability"] = chance
            return found

        return Graph(inputs, outputs, matrix_table(self.encoder.made_up_rows(5)))

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        columns = self.targets.predictions(observed)
        if "conditional" in observed:
            first, second = self.targets.labels
            columns[f"{second.name}_probability_given_{first.name}"] = observed["conditional"].clip(max=1)
        return pa.table(columns)


class CtrTask(TabularTask):
    name = "ctr"


class ClassificationTask(TabularTask):
    name = "tabular_classification"


class RegressionTask(TabularTask):
    name = "tabular_regression"


def _with_row_columns(targets: Targets, job: Job, found: LabelFindings) -> Targets:
    weight = job.data.weight
    mean_weight = found.mean_weight(weight) if weight else 1.0
    return Targets(targets.labels, weight, mean_weight, job.data.group_by, kept_negatives=job.data.keep_negatives)
