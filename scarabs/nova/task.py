"""A model of 0.1.2 as a task, so that `predict`, `evaluate` and `train` take its folder like any other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.hashing import fingerprint
from scarabs.core.job import SPLITS, Data, Job, Reading
from scarabs.core.storage import Place
from scarabs.core.task_registry import OLD_FORMAT
from scarabs.data.cache import matrix_column
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.nova.config_file import CLASSIFIER, CONFIG_FILE, FORMAT_VERSION, model_class, model_name, read_config
from scarabs.nova.encoder import Encoder
from scarabs.nova.labels import Label
from scarabs.tables.parts import LAZY_FROM_ROWS, matrix_tensors
from scarabs.training.tasks.task import Findings, Task

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from scarabs.nova.models.base import NovaModel
    from scarabs.training.preparation.origin import Origin
    from scarabs.training.tasks.task import Batch, Carry

# The keys of `data` that leave the encoding to the model.
_DATA_KEYS = {*Reading.model_fields, *SPLITS, "labels", "ignore", "valid_fraction", "split_by", "cache_dir"}


class NovaTask(Task):
    inherits = True
    name = "ctr"
    stored_as = OLD_FORMAT
    metric_signs: Mapping[str, int] = {"roc_auc": 1, "log_loss": -1}
    scoring_batch_size = 4096

    def __init__(self, config: dict[str, Any], encoder: Encoder | None = None) -> None:
        """`config` is the content of a config.json."""
        self.encoder = encoder or Encoder(config.get("features"))
        self.settings = {key: value for key, value in config.items() if key != "features"}
        self.model_name = self.settings["architectures"][0]
        self.label = Label.of(config, self.model_name == CLASSIFIER)

    @property
    def config(self) -> dict[str, Any]:
        return self.settings | {"format_version": FORMAT_VERSION, "features": self.encoder.describe()}

    @property
    def embedding_update(self) -> str:
        return "lazy" if sum(self.encoder.tables.values()) >= LAZY_FROM_ROWS else "dense"

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        assert origin is not None and isinstance(origin.task, NovaTask)
        usual, kept = Data(train=""), {*_DATA_KEYS, "grow_vocabulary"}
        stated = [f"data.{key}" for key, value in job.data if key not in kept and value != getattr(usual, key)]
        stated += [f"model.config.{key}" for key in job.model.config] + ["train.id_dropout"] * bool(
            job.train.id_dropout
        )
        stated += ["train.label_weights"] * bool(job.train.label_weights)
        stated += ["a second label"] * (len(job.data.labels) > 1)
        if stated:
            raise InputError(
                f"{origin.folder} is a model of the 0.1.2 kind, which keeps its features and settings and cannot take "
                f"{stated[0]}. Leave that out, or train a new model."
            )
        if job.train.metric not in (None, *cls.metric_signs):
            raise InputError(f"train.metric must be roc_auc or log_loss for the 0.1.2 model in {origin.folder}.")
        if used := set(job.data.ignore).intersection(origin.task.columns(labelled=False)):
            raise InputError(f"data.ignore names {min(used)!r}, which {origin.folder} is trained with. Take it out.")
        task = origin.task.changed(origin.task.encoder, job.data.labels[0])
        task.check_sources([source for opened in sources.values() for source in opened], labelled=True)

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        raise InputError("A model of the 0.1.2 kind starts from its config.json, in TaskFactoryWithTabularCtr.")

    def changed(self, encoder: Encoder, label: str) -> Self:
        names = {"label_names": [label]} | ({"label_name": label} if "label_name" in self.settings else {})
        return type(self)(self.settings | names, encoder)

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        encoder = self.encoder.grown(shares, mapper) if job.data.grow_vocabulary else self.encoder
        table = [["column", "target", "rows", "new"]]
        for column in encoder.columns:
            rows, before = encoder.tables[column.table], self.encoder.tables[column.table]
            table.append([column.name, column.feature.target, f"{rows:,}", f"{rows - before:,}"])
        return self.changed(encoder, job.data.labels[0]), Findings(table, encoder.warnings())

    def columns(self, labelled: bool) -> list[str]:
        names = [column.name for column in self.encoder.columns if not column.is_constant]
        return names + [self.label.name] * labelled

    def encode(self, table: pa.Table, labelled: bool) -> pa.Table:
        return self.examples(self.encoder.encode(table), table if labelled else None)

    def examples(self, matrices: dict[str, np.ndarray], labelled: pa.Table | None) -> pa.Table:
        labels = {} if labelled is None else {"labels": self.label.encode(labelled)}
        return pa.table({name: matrix_column(matrix) for name, matrix in (matrices | labels).items()})

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        """The defaults are the values of 0.1.2's documented job, with smaller batches for small sets."""
        kind, train = model_class(self.model_name), job.train
        defaults = {
            "batch_size": min(max(examples // 32, 32), 4096),
            "learning_rate": 1e-3,
            "max_grad_norm": 10.0,
            "embedding_l2": kind.rate_of_penalty(kind.config_class(**self.config).checked(), self.encoder.old),
        }
        defaults = {key: value for key, value in defaults.items() if getattr(train, key) is None}
        # The model is a trained one, and a dense update would wear away the rows of the ids that this run lacks.
        update = {"embedding_update": "lazy"} if train.embedding_update == "auto" else {}
        return job.updated(train=defaults | update)

    def describe(self, folder: Place) -> dict[str, Any]:
        (folder / CONFIG_FILE).write_json(self.config)
        return {}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        config = read_config(folder)
        config["architectures"] = [model_name(config, folder)]
        try:
            return cls(config)
        except InputError as error:
            raise InputError(f"{folder / CONFIG_FILE}: {error}") from None

    def identity(self) -> str:
        return fingerprint([self.config, list(self.encoder.feature2meta)])

    def new_model(self, job: Job) -> NovaModel:
        kind = model_class(self.model_name)
        return kind(kind.config_class(**self.config))

    def load_model(self, folder: Path) -> NovaModel:
        return model_class(self.model_name).from_pretrained(folder)

    def inherit_model(self, job: Job, earlier: Self, folder: Path) -> tuple[NovaModel, Carry]:
        from scarabs.nova.inheritance import inherit

        model = self.new_model(job)
        return model, inherit(model, earlier.encoder, Place.of(folder))

    def collate(self, table: pa.Table) -> Batch:
        return matrix_tensors(table)

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return model(batch).loss * len(batch["labels"])

    def observe(self, model: NovaModel, batch: Batch) -> dict[str, np.ndarray]:
        logits, loss = model(batch)
        observed = {"logits": logits.cpu().numpy()}
        if loss is None:
            return observed
        return observed | {"labels": batch["labels"][:, 0].cpu().numpy(), "losses": np.full(len(logits), float(loss))}

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        found = self.label.metrics(observed["logits"], observed["labels"])
        return {name: value for name, value in found.items() if name in self.metric_signs or self.label.classes}

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        return self.label.predictions(observed["logits"])
