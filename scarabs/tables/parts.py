"""What the tasks on tables share: the features' encoder, and a model of the zoo on top of it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.core.settings import features as settings
from scarabs.core.storage import Place
from scarabs.core.zoo import MODEL_TYPE_PREFIX, ZOO, Entry, complete_config, stored_config
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.inputs import require_columns
from scarabs.data.known import Known
from scarabs.data.labels.targets import Targets
from scarabs.data.source import Source, every_source
from scarabs.data.splits import Mapper, Share
from scarabs.tables.features import coverage, diagnostics, growth
from scarabs.tables.features.encoder import TableEncoder
from scarabs.tables.features.fitting import SHORT_LIST
from scarabs.tables.features.id_dropout import IdDropout
from scarabs.training.model_folder import facts_of
from scarabs.training.tasks.checks import model_name
from scarabs.training.tasks.task import TRAINED_WITH, Findings, Task

if TYPE_CHECKING:
    from pathlib import Path

    from transformers import PreTrainedModel

    from scarabs.training.preparation.origin import Origin
    from scarabs.training.tasks.task import Batch, Carry

# From about here, updating every row in every step costs more than sorting out the rows in use.
LAZY_FROM_ROWS = 200_000
# A model that has taken fewer has learnt too little to be protected from a later run.
FEW_STEPS = 20
FULL_BATCH_RATES = {"adamw": 3e-3, "adagrad": 3e-2, "sgd": 0.3, "lion": 9e-4}


class TableTask(Task):
    inherits = True
    scoring_batch_size = 4096
    full_batch: ClassVar[int] = 4096
    encoder: TableEncoder
    targets: Targets
    seen: coverage.Seen = coverage.Seen()

    def heads(self) -> list[dict[str, Any]]:
        return []

    def config_keys(self, job: Job) -> dict[str, Any]:
        """What a new model's config holds beside the features' layout and its own settings."""
        return {}

    @staticmethod
    def require_targets(job: Job, everything: Sequence[Source], train: Sequence[Source]) -> None:
        require_columns(everything, job.data.labels, "which data.labels names")
        require_columns(train, [job.data.weight] if job.data.weight else [], "which data.weight names")

    def labelled_columns(self, source: Source) -> list[str]:
        present = [name for name in self.targets.optional_columns if name in source.columns]
        return list(dict.fromkeys(self.columns(labelled=True) + present))

    def column_kinds(self) -> dict[str, str]:
        return {column.name: column.feature.kind for column in self.encoder.columns}

    def known(self) -> Known:
        columns, lookups = self.encoder.columns, self.encoder.vocabularies
        numeric = [column.name for column in columns if isinstance(column.feature, settings.QUANTITIES)]
        categories = [column for column in columns if isinstance(column.feature, settings.Category)]
        counters = {column.name: lookups[column.owner].count_known for column in categories if column.owner in lookups}
        known = replace(super().known(), not_numeric=set(self.encoder.names).difference(numeric))
        return replace(
            known, names=[*known.names, *self.targets.optional_columns], numeric=numeric, vocabularies=counters
        )

    def note_coverage(self, tallies: Mapping[str, Counter[str]], findings: Findings) -> None:
        """Warns of columns that say much less than they did. A run's own tallies become the ones to compare with."""
        if "train" in tallies:
            self.seen = coverage.Seen.of(tallies)
        findings.warnings.extend(coverage.warnings(tallies, self.seen))

    def adopt_validation(self, validated: Self) -> None:
        self.seen = self.seen._replace(blank_shares=validated.seen.blank_shares)

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        """Rows that are only scored may do without weights, but not in part."""
        super().check_sources(sources, labelled)
        if labelled and (weight := self.targets.weight) and any(weight in source.columns for source in sources):
            require_columns(sources, [weight], "which weighs the rows of the other files")

    def check_inheritance(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin) -> None:
        growth.check_features(self.encoder, job.data, origin.folder)
        require_columns(every_source(sources), self.encoder.names, TRAINED_WITH)
        _inherited_config(job, origin)

    def regrown(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[TableEncoder, Findings]:
        encoder, notes = self.encoder, list[str]()
        if job.data.grow_vocabulary:
            encoder, notes = growth.grow(encoder, job.data, shares, mapper)
        return encoder, Findings(diagnostics.overview(encoder, set(), "earlier model"), [], notes)

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        name, train, layout = architecture(job, origin), job.train, self.encoder.layout()
        config = _inherited_config(job, origin) if origin else complete_config(name, job.model.config)
        if check := ZOO[name].check:
            check(name, config, layout["fields"], self.heads())
        update = "lazy" if sum(table["rows"] for table in layout["tables"]) >= LAZY_FROM_ROWS else "dense"
        defaults = self._defaults(job, examples, ZOO[name])
        longest = max(field.get("length", 1) for field in layout["fields"])
        if ZOO[name].group == "sequence" and longest > SHORT_LIST:  # attention's memory grows with the square
            defaults["micro_batch_size"] = max(self.full_batch * SHORT_LIST**2 // longest**2, 32)
        return job.updated(
            data={"features": {column.name: column.feature for column in self.encoder.columns}},
            model={"name": model_name(job), "config": config},
            train=train.unset_among(defaults | {"embedding_update": update}),
        )

    def _defaults(self, job: Job, examples: int, entry: Entry) -> dict[str, Any]:
        # Small sets get small batches, so that an epoch is still a few dozen steps, and a rate to match.
        batch_size = job.train.batch_size or min(max(2 ** int(math.log2(max(examples / 32, 1))), 32), self.full_batch)
        rate = FULL_BATCH_RATES[job.train.optimizer] * min(max((batch_size / self.full_batch) ** 0.5, 1 / 3), 1)
        # The loss is a mean, so a fixed prior on the embeddings weighs less the more rows there are.
        penalty = min(2000 / examples, 0.025)
        return {
            "batch_size": batch_size,
            "learning_rate": float(f"{rate * entry.pace.rate:.2g}"),
            "max_grad_norm": 10.0,
            "embedding_l2": float(f"{penalty * entry.pace.penalty:.2g}"),
            "id_dropout": 0.01,
        }

    def vocabulary_digests(self) -> dict[str, str]:
        return {name: vocabulary.digest() for name, vocabulary in self.encoder.vocabularies.items()}

    def new_model(self, job: Job) -> PreTrainedModel:
        from scarabs.models import MODELS
        from scarabs.models.memory import check_memory

        model_class = MODELS[str(job.model.name)]
        config = model_class.config_class(**self.encoder.layout(), **job.model.config, **self.config_keys(job))
        check_memory(lambda: model_class(config), job, self.seen.training_rows)
        return model_class(config)

    def load_model(self, folder: Path) -> PreTrainedModel:
        from scarabs.models import load_tabular

        return load_tabular(folder, self.encoder.layout())

    def inherit_model(self, job: Job, earlier: Self, folder: Path) -> tuple[PreTrainedModel, Carry]:
        from scarabs.models.growing import with_new_rows

        origins, is_new = growth.row_origins(earlier.encoder, self.encoder)
        old, examples = earlier.load_model(folder), self.seen.training_rows or 1
        before = max(earlier.seen.training_rows or 0, growth.examples_in(earlier.encoder)) or examples
        rate, firmness = growth.shared_rate(examples, before), growth.row_firmness(earlier.encoder, before)
        if not old.is_incremental and facts_of(Place.of(folder)).get("step", FEW_STEPS) < FEW_STEPS:
            rate, firmness = 1.0, np.ones_like(firmness)
        changes = self.encoder.layout() | job.model.config | {"shared_rate": rate}
        return with_new_rows(old, changes, origins, is_new, firmness)

    def collate(self, table: pa.Table) -> Batch:
        return matrix_tensors(table)

    def id_dropout(self, job: Job) -> Callable[[np.ndarray, np.ndarray, int], None]:
        if job.train.id_dropout and self.encoder.vocabularies:
            return IdDropout(self.encoder, job.train.id_dropout, job.seed)
        return lambda ids, rows, epoch: None


def matrix_table(matrices: Mapping[str, np.ndarray]) -> pa.Table:
    return pa.table({name: matrix_column(matrix) for name, matrix in matrices.items() if matrix.shape[1]})


def matrix_tensors(table: pa.Table) -> Batch:
    import torch

    return {name: torch.from_numpy(column_matrix(table, name).copy()) for name in table.column_names}


def architecture(job: Job, origin: Origin | None) -> str:
    if not origin:
        return model_name(job)
    name = str(origin.config.get("model_type")).removeprefix(MODEL_TYPE_PREFIX)
    if name not in ZOO:
        raise InputError(f"{origin.folder} holds a model of the unknown type {quoted(name)}. Upgrade scarabs.")
    return name


def _inherited_config(job: Job, origin: Origin) -> dict[str, Any]:
    """The earlier model's settings. Only dropout, which has no weights, may change."""
    name = architecture(job, origin)
    before = stored_config(name, origin.config)
    config = complete_config(name, before | job.model.config)
    for key, value in config.items():
        if value != before[key] and key != "dropout":
            raise InputError(
                f"model.config.{key} is {quoted(value)}, but {origin.folder} was trained with {quoted(before[key])}. "
                "Leave it out, or train a new model."
            )
    return config
