"""Predicting a table's labels from its other columns: `ctr`, `tabular_classification` and `tabular_regression`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.settings.answers import Answers
from scarabs.core.settings.base import parse
from scarabs.core.storage import Place
from scarabs.core.zoo import ZOO
from scarabs.data.cache import Split
from scarabs.data.inputs import require_columns
from scarabs.data.labels import METRIC_SIGNS, tally
from scarabs.data.labels.base import Label
from scarabs.data.labels.binary import BinaryLabel
from scarabs.data.labels.classes import ClassLabel
from scarabs.data.labels.sampling import NegativeSampler
from scarabs.data.labels.scan import LabelFindings, LabelScan
from scarabs.data.labels.targets import Targets
from scarabs.data.loader import Examples
from scarabs.data.source import BadValue, Chunk, Source, every_source
from scarabs.data.splits import Mapper, Sampler, Share
from scarabs.tables import explaining, label_keys
from scarabs.tables.base_rates import TableCalibrator, observe_constant
from scarabs.tables.encoder import EventRoles, FeatureEncoder, FeatureObjective, matrix_table
from scarabs.tables.events.opening import uses_events
from scarabs.tables.features import adding, coverage, diagnostics
from scarabs.tables.features.encoder import TableEncoder
from scarabs.tables.features.fitting import Fitted, feature_columns, fit_table, left_out, require_ignored
from scarabs.tables.features.number_leaks import explained_alone
from scarabs.tables.features.scan import scan
from scarabs.tables.features.typical import typical_rows
from scarabs.tables.model_source import Zoo
from scarabs.tables.shapley import Rows, Shapley
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.abilities import Graph
from scarabs.training.tasks.checks import check_one_role_each
from scarabs.training.tasks.encoder import Findings, Tallies, Use, with_tally
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    import torch

    from scarabs.training.tasks.abilities import Calibrator


LABEL_KINDS = {"ctr": "binary", "tabular_classification": "class", "tabular_regression": "number"}


def ctr() -> Task:
    return _task("ctr", "tabular-classification")


def tabular_classification() -> Task:
    return _task("tabular_classification", "tabular-classification")


def tabular_regression() -> Task:
    return _task("tabular_regression", "tabular-regression")


def _task(name: str, pipeline_tag: str) -> Task:
    """The three differ only in the kind of label that they expect, which gives the headline metric."""
    return Task(name, TabularEncoder(LABEL_KINDS[name]), Zoo(full_batch=4096), TabularObjective(), pipeline_tag)


_NEEDS_LABELS = "The job needs 'data.labels', the column to predict. Pass 'data.labels=[click]', say."


class TabularEncoder(FeatureEncoder):
    key_groups: tuple[str, ...] = ("features", "ignore", "labels", "label kinds", "table labels")
    roles = EventRoles(optional=("time",))
    joins_chunks = True
    label_kind: str

    def __init__(self, label_kind: str) -> None:
        self.label_kind = label_kind
        if label_kind == BinaryLabel.kind:
            self.roles, self.key_groups = EventRoles(optional=("user", "item", "time")), (*self.key_groups, "events")

    def check_job(self, job: Job) -> None:
        data = job.data
        if not (data.labels or data.negatives or job.starts_from_folder):  # a daily job may inherit data.negatives
            raise InputError(_NEEDS_LABELS)
        if "set" in data.label_kinds.values():
            raise InputError("data.label_kinds has 'set', which is for texts and images. Give each class a column.")
        check_one_role_each(
            {"data.labels": data.labels, "data.ignore": data.ignore, "data.features": list(data.features)}
        )
        check_one_role_each(
            {"data.labels": data.labels, "data.ignore": data.ignore, "data.add_columns": data.add_columns}
        )
        check_one_role_each(
            {"data.labels": data.labels, "data.weight": [data.weight], "data.group_by": [data.group_by]}
        )
        for key, names in ("data.label_kinds", data.label_kinds), ("train.label_weights", job.train.label_weights):
            if odd := [name for name in names if name not in data.labels]:
                hint = suggestion(odd[0], data.labels, "labels")
                raise InputError(f"{key} names {quoted(odd[0])}, which is not a label. {hint}")
        if data.labels and not any(job.train.label_weights.get(name, 1) for name in data.labels):
            raise InputError("train.label_weights gives every label a weight of 0. Raise one.")
        label_keys.check_keys(job)
        if data.keep_negatives < 1 and (self.label_kind != BinaryLabel.kind or len(data.labels) > 1):
            raise InputError(
                "data.keep_negatives needs the task ctr and one label, whose negatives it thins. Remove it."
            )
        if str(job.train.metric).endswith("group_auc") and not data.group_by:
            raise InputError("train.metric is an AUC within groups, so name their column with data.group_by.")

    def open_lookups(self, job: Job, sources: Mapping[str, Sequence[Source]]) -> Job:
        if not (job.data.labels or job.data.negatives or (self.events and self.events.log.implied_label)):
            raise InputError(_NEEDS_LABELS)
        return super().open_lookups(job, sources)

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        data, train = job.data, sources["train"]
        everything = every_source(sources)
        self.require_targets(job, everything, train)
        for split, opened in sources.items():
            if data.group_by and (split != "train" or data.holds_out):
                require_columns(opened, [data.group_by], "which data.group_by names")
        if origin:
            self.check_inheritance(job, sources, origin)
            self.check_labels(job, origin)
            require_columns(everything, adding.new_columns(self.features, data), "which data.add_columns names")
            return
        require_columns(train, list(data.features), "which data.features names")
        require_columns(train, list(data.vectors), "which data.vectors names")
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
        label_keys.refuse_other_loss(self.targets, job.train, origin.folder)

    def sampler(self, job: Job) -> Sampler | None:
        share = job.data.keep_negatives
        return NegativeSampler(job.data.labels[0], share, job.seed) if share < 1 else None

    def parses_once(self, job: Job) -> bool:
        return not (self.events or uses_events(job, 0))

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        data, own_kind = job.data, self.label_kind
        unstated = None if own_kind == BinaryLabel.kind and len(data.labels) > 1 else own_kind
        kinds = {name: data.label_kinds.get(name, unstated) for name in data.labels}
        fitted = fit_table(data, LabelScan(kinds, data.weight), shares, mapper)
        if data.weight:  # without any, a label would be blamed for having no values
            fitted.labels.mean_weight(data.weight)
        labels = [fitted.labels.label(name, kind) for name, kind in kinds.items()]
        labels = [label_keys.with_loss(label, fitted.labels, job.train) for label in labels]
        if all(label.kind != own_kind for label in labels):
            first = labels[0]
            other = next(task for task, kind in LABEL_KINDS.items() if kind == first.kind)
            raise InputError(
                f"The task {self.task_name} needs a {own_kind} label, but {quoted(first.name)} is read as {first.kind} "
                f"({first.summary()}). Use {other}, or set data.label_kinds.{first.name}={own_kind}."
            )
        stated = set(data.features)
        findings.notes.extend(fitted.notes)
        findings.table.extend(diagnostics.overview(fitted.encoder, stated))
        findings.table.extend(
            [label.name, f"{label.kind} label", label.summary(), "job" if kinds[label.name] else "inferred"]
            for label in labels
        )
        findings.warnings.extend(_doubts_about_columns(fitted, labels[0], stated, shares))
        findings.warnings.extend(doubt for label in labels for doubt in label.doubts())
        self.features = fitted.encoder
        self.targets = _with_row_columns(Targets(labels), job, fitted.labels)

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        data = job.data
        targets = self.targets.renamed(data.labels)
        self.grow(job, shares, mapper, findings)
        with_classes = [label for label in targets.labels if isinstance(label, ClassLabel)]
        found = LabelFindings()
        if with_classes or data.weight:
            wanted = LabelScan({label.name: label.kind for label in targets.labels}, data.weight)
            found = scan(shares, wanted, {}, mapper).labels
        for label in with_classes:
            label.refuse_new_classes(found.profiles[label.name], found.pieces)
        if adding.new_columns(self.features, data):
            self._add_columns(job, targets, shares, mapper, findings)
        sources = [share.piece.source for share in shares]
        accounted_for = {*self.features.names, *left_out(data, sources), data.group_by}
        accounted_for.update(self.events.input_columns if self.events else ())
        unused = dict.fromkeys(name for source in sources for name in source.columns if name not in accounted_for)
        if unused:
            findings.warnings.append(
                f"The earlier model has no field for {listed(unused)}, which it goes on without. To learn such a "
                "column, name it in data.add_columns."
            )
        self.targets = _with_row_columns(targets, job, found)

    def _add_columns(
        self, job: Job, targets: Targets, shares: Sequence[Share], mapper: Mapper, findings: Findings
    ) -> None:
        labels, stated = LabelScan({label.name: label.kind for label in targets.labels}), set(job.data.features)
        fitted = adding.fit_new_columns(self.features, job.data, labels, shares, mapper)
        findings.table.extend(diagnostics.overview(fitted.encoder, stated)[1:])
        findings.notes.extend([f"The model gains {listed(fitted.encoder.names)}.", *fitted.notes])
        findings.warnings.extend(_doubts_about_columns(fitted, targets.labels[0], stated, shares))
        self.features = adding.joined(self.features, fitted.encoder)

    def columns(self, labelled: bool) -> list[str]:
        return self.features.input_names + self.label_columns() if labelled else self.features.input_names

    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        table, labelled = chunk.table, use != "predict"
        with chunk.blame():
            matrices = self.targets.encode(table) if labelled else {}
            matrices["ids"], matrices["values"] = self.features.encode(table)
            counted = coverage.count(self.features, matrices["ids"], values=matrices["values"])
            if labelled:
                counted |= tally.count(self.targets, table, matrices)
        return with_tally(matrix_table(matrices), counted)

    def encode_few(self, rows: Sequence[Mapping[str, Any]]) -> pa.Table | None:
        if self.events:
            return None
        with suppress(KeyError, BadValue):
            ids, dense = self.features.encode_few(rows)
            encoded = matrix_table({"ids": ids, "values": dense})
            if len(rows) < coverage.FEWEST_ROWS:
                return encoded
            return with_tally(encoded, coverage.count(self.features, ids, values=dense))
        return None

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        for split, counted in tallies.items():
            if split != "given" or "0/weight" in counted:  # rows to predict have no labels
                findings.warnings.extend(tally.doubts(self.targets, split, counted))
        self.note_coverage(tallies, findings)
        if "train" in tallies:
            self.targets = tally.concluded(self.targets, tallies)

    def heads(self) -> list[dict[str, Any]]:
        return [label.head() for label in self.targets.labels]

    def label_variance(self) -> float:
        rates = [label.positive_rate for label in self.targets.labels if isinstance(label, BinaryLabel)]
        if self.targets.class_weights or len(rates) < len(self.targets.labels):
            return 1.0
        return max((rate * (1 - rate) for rate in rates), default=0.0) or 1.0  # a marker has no negatives

    def check_model(self, job: Job, architecture: str) -> None:
        if job.data.group_by and all(head["kind"] != BinaryLabel.kind for head in self.heads()):
            raise InputError("data.group_by gives an AUC within groups, which needs a binary label. Remove it.")
        if ZOO[architecture].is_funnel and self.targets.second_alone:
            raise _not_a_funnel(self.targets, self.targets.second_alone)

    def fill_defaults(self, job: Job) -> Job:
        kinds = {label.name: label.kind for label in self.targets.labels}
        return super().fill_defaults(job.updated(data={"label_kinds": kinds}) if len(kinds) > 1 else job)

    def config_keys(self, job: Job) -> dict[str, Any]:
        labels = self.targets.labels
        logits = list(self.targets.starts or (logit for label in labels for logit in label.initial_logits()))
        logits[0] += math.log(job.data.keep_negatives)
        if ZOO[job.zoo_model].is_funnel:
            logits[1] = self.targets.second_start or 0.0
        names = labels[0].names() if len(labels) == 1 else []
        keys = {"targets": self.heads(), "initial_logit": logits}
        return keys | ({"id2label": dict(enumerate(names))} if names else {})

    def describe(self, folder: Place) -> dict[str, Any]:
        self.features.save_vocabularies(folder)
        return {**self.targets.describe(), "features": self.features.describe(), "seen": self.seen._asdict()}

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        self.features = TableEncoder.load(described["features"], folder)
        self.targets = Targets.restore(described)
        self.seen = coverage.Seen(**described.get("seen", {}))

    def identity(self) -> str:
        described = self.targets.describe()
        labels = described.pop("labels")
        return fingerprint([*labels, self.features.describe(), self.vocabulary_digests(), *described.items()])


class TabularObjective(FeatureObjective):
    encoder: TabularEncoder
    key_groups = ("classifier", "losses")
    scoring_batch_size = 4096
    # What one command or call asks.
    answers = Answers()
    _background: Rows | None = None
    _shapley: Shapley | None = None

    @property
    def targets(self) -> Targets:
        return self.encoder.targets

    @property
    def metric_signs(self) -> Mapping[str, int]:  # type: ignore[override]
        return self.targets.signs(self.encoder.label_kind)

    def possible_metrics(self, job: Job) -> Collection[str]:
        labels = job.data.labels
        if len(labels) > 1:  # only the scan tells which has which kind
            prefixes = ["", *(f"{name}_" for name in labels)]
            groups = [*METRIC_SIGNS.values(), label_keys.NUMBER_METRICS, label_keys.CLASS_METRICS]
            return [prefix + name for prefix in prefixes for names in groups for name in names]
        of_two_classes = METRIC_SIGNS["binary"] if self.encoder.label_kind == ClassLabel.kind else {}
        names = [*METRIC_SIGNS[self.encoder.label_kind], *of_two_classes]
        if job.starts_from_folder or label_keys.cache_settings(job.train):
            names += label_keys.NUMBER_METRICS if self.encoder.label_kind == "number" else label_keys.CLASS_METRICS
        return names

    def cache_settings(self, job: Job) -> Any:
        return label_keys.cache_settings(job.train)

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        import torch

        drop = self.encoder.id_dropout(job)
        stated = job.train.label_weights
        label_weights = torch.tensor([[stated.get(name, 1.0) for name in job.data.labels]])
        offsets = label_keys.loss_offsets(self.targets, job.data.keep_negatives)
        offset = {"offset": torch.from_numpy(offsets)} if offsets.any() else {}

        def collate(examples: Examples, epoch: int) -> Batch:
            batch = self.collate(examples.table)
            drop(batch["ids"].numpy(), examples.rows, epoch)
            batch.pop("groups", None)
            if stated:
                batch["weights"] = batch.get("weights", 1) * label_weights
            if self.targets.class_weights:
                of_classes = label_keys.row_class_weights(self.targets, batch["labels"].numpy())
                batch["weights"] = batch.get("weights", 1) * torch.from_numpy(of_classes)
            return batch | offset

        return collate

    def start_from_rows(self, model: Any, job: Job, train: Split) -> None:
        from scarabs.models.tabm import TabM
        from scarabs.tables.id_pairs import cross_if_pairs_matter
        from scarabs.tables.linear_start import fit_linear, rows_to_fit

        if not isinstance(model, TabM):
            return
        if job.model.config["crosses"] is None:
            cross_if_pairs_matter(model, train)
        inputs = model.dense_size + sum(len(rows) for _, rows in model.small_categories())
        if count := rows_to_fit(inputs, model.outputs):
            rows = train.sample(count)
            batch = self.training_collator(job)(Examples(rows, np.arange(len(rows))), 0)
            indicators, intercept = model.indicators(batch["ids"]), model.intercept.detach()
            model.start_from(*fit_linear(batch, model.targets, intercept, model.magnitudes, indicators))

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return model(**batch).loss * len(batch["labels"])

    def take_options(self, options: dict[str, Any]) -> None:
        if not (given := {key: options.pop(key) for key in Answers.model_fields if key in options}):
            return
        self.answers, encoder = parse(Answers, dict(self.answers) | given), self.encoder
        encoder.targets = label_keys.answering(self.targets, self.answers)
        if given.get("background") is not None:
            self._background = explaining.read_background(encoder, given["background"])
        self._shapley, self.scoring_batch_size = None, type(self).scoring_batch_size
        if self.answers.explain:
            background = self._background or typical_rows(encoder.features, encoder.seen.training_rows)
            self._shapley = Shapley(encoder.features, background, self.answers.explain_orders)
            self.scoring_batch_size = explaining.batch_size(self._shapley)

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        logits = model(batch["ids"], batch.get("values")).logits.cpu().numpy()
        labels = model.completed(batch["labels"]).cpu().numpy() if "labels" in batch else None
        observed = self.targets.observe(logits, labels, model.config.thresholds)
        if model.is_funnel and labels is not None and (labels[:, 1] > labels[:, 0]).any():
            raise _not_a_funnel(self.targets)
        if self.answers.probabilities and labels is None:
            observed["logits"] = logits
        if self._shapley and labels is None:
            observed |= explaining.observe(self._shapley, self.targets, model, batch, observed)
        if model.is_funnel and labels is None:
            observed["conditional"] = np.exp(np.diff(-np.logaddexp(0, -logits.astype(np.float64)))[:, 0])
        return observed | {name: batch[name].cpu().numpy() for name in ("weights", "groups") if name in batch}

    def metrics(self, observed: Observed) -> Metrics:
        return self.targets.metrics(observed, self.encoder.label_kind)

    def trimmed_score(self, observed: dict[str, np.ndarray], metric: str) -> float | None:
        error = self.targets.trimmed_rmse(observed) if metric == "rmse" else None
        return None if error is None else -error

    def baseline(self, train: Split, valid: Split) -> Metrics:
        return self.metrics(observe_constant(self.targets, train, valid, self.scoring_batch_size))

    def can_calibrate(self) -> bool:
        return any(head["kind"] == BinaryLabel.kind for head in self.encoder.heads())

    def calibrator(self, rest: Split | None, are_latest: bool) -> Calibrator:
        return TableCalibrator(self.targets, rest, are_latest)

    def set_calibration(self, model: Any, calibration: Any) -> None:
        model.config.calibration = calibration

    def drop_calibration(self, model: Any) -> None:
        if model.config.calibration:
            model.config.calibration = None

    def set_thresholds(self, model: Any, thresholds: Any) -> None:
        model.config.thresholds = thresholds

    def choose_thresholds(
        self, model: Any, observed: dict[str, np.ndarray], earlier: Any
    ) -> tuple[dict[str, np.ndarray], Any]:
        if not any(decision.needs_validation for decision in self.targets.decisions.values()):
            return observed, None
        chosen = earlier or self.targets.choose_thresholds(observed)
        # Where these rows have only one class, a label keeps the threshold that it had.
        chosen = [new or old for new, old in zip(chosen, model.config.thresholds or chosen, strict=True)]
        model.config.thresholds = chosen
        return self.targets.with_thresholds(observed, chosen), chosen

    def truths(self, observed: Observed) -> dict[str, Any]:
        return self.targets.truths(observed)

    def positives(self) -> dict[str, Any]:
        return self.targets.positives()

    def graph(self) -> Graph:
        def inputs(table: pa.Table) -> dict[str, torch.Tensor]:
            return {name: x.long() if name == "ids" else x for name, x in self.collate(table).items()}

        def outputs(model: Any, logits: torch.Tensor) -> dict[str, torch.Tensor]:
            return self.targets.scores(logits, model.config.thresholds)

        return Graph(inputs, outputs, matrix_table(self.encoder.features.random_rows(5)))

    def predictions(self, observed: Observed) -> pa.Table:
        columns = self.targets.predictions(observed)
        if "conditional" in observed:
            first, second = self.targets.labels
            columns[f"{second.name}_probability_given_{first.name}"] = observed["conditional"].clip(max=1)
        if "logits" in observed:
            columns |= self.targets.probabilities(observed["logits"])
        if "contributions" in observed:
            columns |= explaining.columns(self.encoder, observed)
        return pa.table(columns)


def _doubts_about_columns(fitted: Fitted, label: Label, stated: set[str], shares: Sequence[Share]) -> list[str]:
    explained = partial(explained_alone, fitted.encoder, label.name, shares) if label.kind == "number" else None
    settled = stated.union(shares[0].piece.source.additions.kinds)
    return diagnostics.warnings(fitted.encoder, fitted.profiles, settled, explained)


def _not_a_funnel(targets: Targets, rows: int | None = None) -> InputError:
    first, second = (quoted(label.name) for label in targets.labels)
    count = f"{rows:,}" if rows else "some"
    return InputError(
        f"For esmm, {second} can only follow {first}, but {count} rows have it alone. "
        "Put the earlier event first in data.labels, correct those rows, or use mmoe."
    )


def _with_row_columns(targets: Targets, job: Job, found: LabelFindings) -> Targets:
    weight = job.data.weight
    mean_weight = found.mean_weight(weight) if weight else 1.0
    fresh = Targets(targets.labels, weight, mean_weight, job.data.group_by, kept_negatives=job.data.keep_negatives)
    inherited = replace(fresh, class_weights=targets.class_weights, threshold=targets.threshold)
    return label_keys.with_decisions(inherited, job.train)
