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
from scarabs.core.storage import Place
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.inputs import require_columns
from scarabs.data.known import KnownColumns
from scarabs.data.labels.targets import Targets
from scarabs.data.source import Chunk, Source, every_source
from scarabs.data.splits import Mapper, Share
from scarabs.data.values import keys
from scarabs.tables.events.building import build_events, shares_with
from scarabs.tables.events.opening import open_events, uses_events
from scarabs.tables.events.store import Events
from scarabs.tables.features import adding, coverage, diagnostics, growth, joining, vector_files
from scarabs.tables.features.columns import Lookup
from scarabs.tables.features.encoder import TableEncoder
from scarabs.tables.features.id_dropout import IdDropout
from scarabs.tables.features.with_vectors import with_vectors
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.encoder import TRAINED_WITH, Encoder, Findings, Roles, Tallies
from scarabs.training.tasks.objective import Batch, Objective


class EventRoles(Roles):
    def expected(self, job: Job) -> list[str]:
        """The ids are found among several usual names, so a header is not searched for these."""
        return []


class FeatureEncoder(Encoder):
    reads = "tables"
    features: TableEncoder
    targets: Targets
    seen: coverage.Seen = coverage.Seen()
    events: Events | None = None

    def history_length(self, job: Job) -> int:
        """How many of a user's last items it takes from the store by itself."""
        return 0

    def open_lookups(self, job: Job, sources: Mapping[str, Sequence[Source]]) -> Job:
        length = 0 if job.starts_from_folder else self.history_length(job)
        return open_events(job, sources, self.events, length) if self.events or uses_events(job, length) else job

    def look_up(
        self, job: Job, train: Sequence[Source], shares: Sequence[Share], folder: Place, mapper: Mapper, is_stored: bool
    ) -> tuple[Sequence[Share], Findings]:
        events, findings = self.events, Findings()
        length = 0 if job.starts_from_folder or is_stored else self.history_length(job)
        if not is_stored and (events or uses_events(job, length)):
            events = build_events(job, train, shares, events, length, folder, mapper, findings)
        return shares_with(events, shares, mapper, findings) if events else shares, findings

    def restore_events(self, described: Mapping[str, Any], folder: Place) -> None:
        self.events = Events.restore(described, folder)

    def completed(self, chunk: Chunk, columns: Sequence[str]) -> Chunk:
        if not self.events:
            return chunk
        with chunk.blame():
            return replace(chunk, table=self.events.complete(chunk.table, columns))

    def required_columns(self, labelled: bool) -> list[str]:
        """Also without the keys of side tables, which a row may do without if it brings their columns."""
        looked_up = {*self.events.columns, self.events.log.time} if self.events else ()
        return [name for name in self.columns(labelled) if name not in looked_up]

    def other_stamps(self, job: Job) -> Any:
        return {name: vector_files.stamps(name, path) for name, path in job.data.vectors.items()}

    def heads(self) -> list[dict[str, Any]]:
        """The kind and size of each label's output."""
        return []

    def label_variance(self) -> float:
        """The largest among the labels, as the loss sees them. Any label but a binary one counts as 1."""
        return 1.0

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
        events = self.events
        optional = [*self.targets.optional_columns, *(events.input_columns if events else ())]
        present = [name for name in optional if name in source.columns or (events and name in events.columns)]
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
        names = [*known.names, *self.targets.optional_columns, *(self.events.input_columns if self.events else ())]
        return replace(known, names=names, numeric=numeric, vocabularies=counters)

    def by_share(self, shares: Sequence[Share], mapper: Mapper) -> Callable[[int], FeatureEncoder] | None:
        joined = joining.join(self.features, shares, mapper)
        return partial(self._for_share, joined) if joined else None

    def _for_share(self, joined: joining.Joined, number: int) -> FeatureEncoder:
        encoder = copy(self)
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
        for source in sources:
            columns = self.columns(labelled)
            needed = self.events.inputs_for(columns, source.columns) if self.events else columns
            require_columns([source], needed, TRAINED_WITH)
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
        new = adding.new_columns(self.features, job.data)
        if paths := {name: path for name, path in job.data.vectors.items() if name not in new}:
            self.features, notes = with_vectors(self.features, paths)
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
        return matrix_batch(table)


def matrix_batch(table: pa.Table) -> Batch:
    import torch

    return {name: torch.from_numpy(column_matrix(table, name).copy()) for name in table.column_names}


def matrix_table(matrices: Mapping[str, np.ndarray]) -> pa.Table:
    return pa.table({name: matrix_column(matrix) for name, matrix in matrices.items() if matrix.shape[1]})
