"""Click-through prediction: a table of features and one binary label."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from scarabs import metrics
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.inputs import require_columns
from scarabs.data.loader import Examples
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.errors import InputError, listed, quoted
from scarabs.features import diagnostics, growth
from scarabs.features.encoder import TableEncoder
from scarabs.features.fitting import feature_columns, fit_table, left_out
from scarabs.features.id_dropout import IdDropout
from scarabs.features.labels import BinaryLabel
from scarabs.hashing import fingerprint
from scarabs.job import Job
from scarabs.storage import Place
from scarabs.tasks.base import Findings, Task
from scarabs.tasks.rules import CTR_METRICS, DEFAULT_CTR_MODEL
from scarabs.zoo import MODEL_TYPE_PREFIX, ZOO, complete_config, stored_config

if TYPE_CHECKING:
    from pathlib import Path

    import torch
    from transformers import PreTrainedModel

    from scarabs.tasks.base import Batch, Carry
    from scarabs.tasks.origin import Origin

# From about here, updating every row in every step costs more than sorting out the rows in use.
LAZY_FROM_ROWS = 200_000
FULL_BATCH = 4096
FULL_BATCH_RATES = {"adamw": 3e-3, "adagrad": 3e-2, "sgd": 0.3, "lion": 9e-4}


class CtrTask(Task):
    name = "ctr"
    metric_signs = CTR_METRICS
    scoring_batch_size = 4096

    def __init__(self, encoder: TableEncoder, label: BinaryLabel) -> None:
        self.encoder, self.label = encoder, label

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        data, train = job.data, sources["train"]
        everything = [source for opened in sources.values() for source in opened]
        require_columns(everything, data.labels, "which data.labels names")
        if origin and isinstance(origin.task, CtrTask):
            growth.check_features(origin.task.encoder, data, origin.folder)
            origin.task.check_sources(everything, labelled=False)
            _inherited_config(job, origin)
            return
        require_columns(train, list(data.features), "which data.features names")
        # A misspelt name here would leave in the very column that was meant to go.
        if absent := [name for name in data.ignore if all(source.lacks([name]) for source in everything)]:
            require_columns(train, absent, "which data.ignore names")
        require_columns(everything, feature_columns(data, train), "which data.train has")

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        fitted, stated = fit_table(job.data, shares, mapper), set(job.data.features)
        table = diagnostics.overview(fitted.encoder, stated)
        warnings = diagnostics.warnings(fitted.encoder, fitted.profiles, stated)
        return cls(fitted.encoder, fitted.label), Findings(table, warnings)

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        data, encoder, notes = job.data, self.encoder, list[str]()
        if data.grow_vocabulary:
            encoder, notes = growth.grow(encoder, data, shares, mapper)
        sources = [share.piece.source for share in shares]
        accounted_for = {*encoder.names, *left_out(data, sources)}
        unused = dict.fromkeys(name for source in sources for name in source.columns if name not in accounted_for)
        warnings = [f"The earlier model has no field for {listed(unused)}, which it goes on without."] if unused else []
        findings = Findings(diagnostics.overview(encoder, set(), "earlier model"), warnings, notes)
        return type(self)(encoder, replace(self.label, name=data.labels[0])), findings

    def columns(self, labelled: bool) -> list[str]:
        return self.encoder.names + ([self.label.name] if labelled else [])

    def encode(self, table: pa.Table, labelled: bool) -> pa.Table:
        matrices = {"labels": self.label.encode(table)[:, None]} if labelled else {}
        matrices["ids"], matrices["values"] = self.encoder.encode(table)
        return pa.table({name: matrix_column(matrix) for name, matrix in matrices.items() if matrix.shape[1]})

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        name, train = job.model.name or DEFAULT_CTR_MODEL, job.train
        config = _inherited_config(job, origin) if origin else complete_config(name, job.model.config)
        table_rows = sum(table["rows"] for table in self.encoder.layout()["tables"])
        update = "lazy" if table_rows >= LAZY_FROM_ROWS else "dense"
        # Small sets get small batches, so that an epoch is still a few dozen steps, and a rate to match.
        batch_size = train.batch_size or min(max(2 ** int(math.log2(max(examples / 32, 1))), 32), FULL_BATCH)
        rate = FULL_BATCH_RATES[train.optimizer] * min(max((batch_size / FULL_BATCH) ** 0.5, 1 / 3), 1)
        defaults = {
            "batch_size": batch_size,
            "learning_rate": float(f"{rate:.2g}"),
            "max_grad_norm": 10.0,
            # The loss is a mean, so a fixed prior on the embeddings weighs less the more rows there are.
            "embedding_l2": float(f"{min(2000 / examples, 0.025):.2g}"),
            "id_dropout": 0.01,
        }
        return job.updated(
            data={"features": {column.name: column.feature for column in self.encoder.columns}},
            model={"name": name, "config": config},
            train={key: value for key, value in defaults.items() if getattr(train, key) is None}
            | ({"embedding_update": update} if train.embedding_update == "auto" else {}),
        )

    def describe(self, folder: Place) -> dict[str, Any]:
        self.encoder.save_vocabularies(folder)
        return {"labels": [asdict(self.label)], "features": self.encoder.describe()}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        return cls(TableEncoder.load(described["features"], folder), BinaryLabel(**described["labels"][0]))

    def identity(self) -> str:
        vocabularies = {name: vocabulary.digest() for name, vocabulary in self.encoder.vocabularies.items()}
        return fingerprint([asdict(self.label), self.encoder.describe(), vocabularies])

    def new_model(self, job: Job) -> PreTrainedModel:
        from scarabs.models import MODELS

        model_class, rate = MODELS[str(job.model.name)], self.label.positive_rate
        config = model_class.config_class(
            **self.encoder.layout(),
            **job.model.config,
            initial_logit=math.log(rate / (1 - rate)),
            id2label={0: str(self.label.negative), 1: str(self.label.positive)},
        )
        return model_class(config)

    def load_model(self, folder: Path) -> PreTrainedModel:
        from scarabs.models import load_tabular

        return load_tabular(folder, self.encoder.layout())

    def inherit_model(self, job: Job, earlier: Self, folder: Path) -> tuple[PreTrainedModel, Carry]:
        from scarabs.models.growing import with_new_rows

        origins, is_new = growth.row_origins(earlier.encoder, self.encoder)
        return with_new_rows(earlier.load_model(folder), self.encoder.layout() | job.model.config, origins, is_new)

    def collate(self, table: pa.Table) -> Batch:
        import torch

        return {name: torch.from_numpy(column_matrix(table, name).copy()) for name in table.column_names}

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        if not job.train.id_dropout or not self.encoder.vocabularies:
            return super().training_collator(job)
        drop = IdDropout(self.encoder, job.train.id_dropout, job.seed)

        def collate(examples: Examples, epoch: int) -> Batch:
            batch = self.collate(examples.table)
            drop(batch["ids"].numpy(), examples.rows, epoch)
            return batch

        return collate

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return model(**batch).loss * len(batch["labels"])

    def observe(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        observed = {"logits": model(batch["ids"], batch.get("values")).logits[:, 0].cpu().numpy()}
        return observed | ({"labels": batch["labels"][:, 0].bool().cpu().numpy()} if "labels" in batch else {})

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        logits, labels = observed["logits"], observed["labels"]
        return {"roc_auc": metrics.roc_auc(logits, labels, ~labels), "log_loss": metrics.log_loss(logits, labels)}

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        probability = metrics.sigmoid(observed["logits"])
        return pa.table({"prediction": self.label.decode(probability >= 0.5), "probability": probability})


def _inherited_config(job: Job, origin: Origin) -> dict[str, Any]:
    """The earlier model's settings. Only dropout, which has no weights, may change."""
    name = str(origin.config.get("model_type")).removeprefix(MODEL_TYPE_PREFIX)
    if name not in ZOO:
        raise InputError(f"{origin.folder} holds a model of the unknown type {quoted(name)}. Upgrade scarabs.")
    before = stored_config(name, origin.config)
    config = complete_config(name, before | job.model.config)
    for key, value in config.items():
        if value != before[key] and key != "dropout":
            raise InputError(
                f"model.config.{key} is {quoted(value)}, but {origin.folder} was trained with {quoted(before[key])}. "
                "Leave it out, or train a new model."
            )
    return config
