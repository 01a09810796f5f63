"""What the encoders of the tasks on tables share: the features, the labels, and rows as matrices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.job import Job
from scarabs.core.settings import features as settings
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.inputs import require_columns
from scarabs.data.known import KnownColumns
from scarabs.data.labels.targets import Targets
from scarabs.data.source import Source, every_source
from scarabs.data.splits import Mapper, Share
from scarabs.data.values import keys
from scarabs.tables.features import coverage, diagnostics, growth, joining
from scarabs.tables.features.columns import Lookup
from scarabs.tables.features.encoder import TableEncoder
from scarabs.tables.features.id_dropout import IdDropout
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.encoder import TRAINED_WITH, Encoder, Findings, Tallies
from scarabs.training.tasks.objective import Batch, Objective


class FeatureEncoder(Encoder):
    reads = "tables"
    features: TableEncoder
    targets: Targets
    seen: coverage.Seen = coverage.Seen()

    def heads(self) -> list[dict[str, Any]]:
        """The kind and size of each label's output."""
        return []

    def config_keys(self, job: Job) -> dict[str, Any]:
        """What a new model's config holds beside the features' layout and its own settings."""
        return {}

    def check_model(self, job: Job, architecture: str) -> None:
        """Refuse a model that cannot learn these labels."""
        return

    @staticmethod
    def require_targets(job: Job, everything: Sequence[Source], train: Sequence[Source]) -> None:
        require_columns(everything, job.data.labels, "which data.labels names")
        require_columns(train, [job.data.weight] if job.data.weight else [], "which data.weight names")

    def labelled_columns(self, source: Source) -> list[str]:
        present = [name for name in self.targets.optional_columns if name in source.columns]
        return list(dict.fromkeys(self.columns(labelled=True) + present))

    def label_columns(self) -> list[str]:
        return [label.name for label in self.targets.labels]

    def class_values(self) -> dict[str, dict[str, Any]]:
        return {label.name: label.values_by_name() for label in self.targets.labels}

    def column_kinds(self) -> dict[str, str]:
        return {column.name: column.feature.kind for column in self.features.columns}

    def known_columns(self) -> KnownColumns:
        columns, lookups = self.features.columns, self.features.vocabularies
        numeric = [column.name for column in columns if isinstance(column.feature, settings.QUANTITIES)]
        categories = [column for column in columns if isinstance(column.feature, settings.Category)]
        counters = {own.name: partial(_count_known, lookups[own.owner]) for own in categories if own.owner in lookups}
        known = replace(super().known_columns(), not_numeric=set(self.features.names).difference(numeric))
        return replace(
            known, names=[*known.names, *self.targets.optional_columns], numeric=numeric, vocabularies=counters
        )

    def by_share(self, shares: Sequence[Share], mapper: Mapper) -> Callable[[int], FeatureEncoder]:
        return partial(self._for_share, joining.join(self.features, shares, mapper))

    def _for_share(self, joined: joining.Joined | None, number: int) -> FeatureEncoder:
        encoder = copy(self)
        if joined:
            encoder.features = joined.for_share(number)
        return encoder

    def note_coverage(self, tallies: Tallies, findings: Findings) -> None:
        """Warns of columns that say much less than they did. A run's own tallies become the ones to compare with."""
        if "train" in tallies:
            self.seen = coverage.Seen.of(tallies)
        findings.warnings.extend(coverage.warnings(tallies, self.seen))

    def adopt_validation(self, validated: FeatureEncoder) -> None:
        self.seen = self.seen._replace(blank_shares=validated.seen.blank_shares)

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        """Rows that are only scored may do without weights, but not in part."""
        super().check_sources(sources, labelled)
        if labelled and (weight := self.targets.weight) and any(weight in source.columns for source in sources):
            require_columns(sources, [weight], "which weighs the rows of the other files")

    def check_inheritance(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin) -> None:
        growth.check_features(self.features, job.data, origin.folder)
        require_columns(every_source(sources), self.features.input_names, TRAINED_WITH)

    def grow(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        """Carry an earlier model's features over to a job's rows."""
        if job.data.grow_vocabulary:
            self.features, notes = growth.grow(self.features, job.data, shares, mapper)
            findings.notes.extend(notes)
        findings.table.extend(diagnostics.overview(self.features, set(), "earlier model"))
        self.seen = coverage.Seen()

    def fill_defaults(self, job: Job) -> Job:
        return job.updated(data={"features": {column.name: column.feature for column in self.features.columns}})

    def vocabulary_digests(self) -> dict[str, str]:
        return {name: vocabulary.digest() for name, vocabulary in self.features.vocabularies.items()}

    def id_dropout(self, job: Job) -> Callable[[np.ndarray, np.ndarray, int], None]:
        if job.train.id_dropout and self.features.vocabularies:
            return IdDropout(self.features, job.train.id_dropout, job.seed)
        return lambda ids, rows, epoch: None


def _count_known(vocabulary: Lookup, texts: list[str]) -> int:
    return int(np.count_nonzero(vocabulary.lookup(keys(pa.array(texts, pa.large_string())).texts)))


class FeatureObjective(Objective):
    def collate(self, table: pa.Table) -> Batch:
        import torch

        return {name: torch.from_numpy(column_matrix(table, name).copy()) for name in table.column_names}


def matrix_table(matrices: Mapping[str, np.ndarray]) -> pa.Table:
    return pa.table({name: matrix_column(matrix) for name, matrix in matrices.items() if matrix.shape[1]})
