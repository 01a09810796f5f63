"""The preprocessing of models that read a user's history: the items' features, the catalogue, and the histories."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.arrays import distinct
from scarabs.core.errors import InputError, listed
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.settings import features as settings
from scarabs.core.settings.events import Past
from scarabs.core.storage import Place
from scarabs.core.zoo import complete_config
from scarabs.data.cache import Part, column_matrix, list_column, write_part
from scarabs.data.labels.binary import BinaryLabel
from scarabs.data.labels.scan import LabelScan
from scarabs.data.labels.targets import Targets
from scarabs.data.source import BadValue, Chunk, Source, every_source
from scarabs.data.splits import Mapper, Sampler, Share
from scarabs.tables import retrieval_jobs
from scarabs.tables.encoder import FeatureEncoder, matrix_table
from scarabs.tables.events.store import Events
from scarabs.tables.events.timeline import Histories, TimelinePart
from scarabs.tables.features import coverage, diagnostics
from scarabs.tables.features.catalogue import Catalogue
from scarabs.tables.features.fitting import fit_table, left_out
from scarabs.tables.features.interactions import Interactions, side_columns
from scarabs.tables.next_item_windows import Sequences, windows_of
from scarabs.tables.offer import FEW_REPEATS, FEW_REPEATS_NOTE, Offer
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.encoder import Findings, Tallies, Use, with_tally

WHOLE_HISTORY = 2**31 - 1
_WITHOUT_HISTORY, _STEPS = "rows without a history", "steps of histories"  # in a tally
_ROWS_AT_ONCE = 1024  # whose histories are held as text
_WINDOWS_SHUFFLED_TOGETHER = 1 << 15


class LogShape(NamedTuple):
    """What the defaults follow from."""

    targets: int = 0
    validation_rows: int = 0
    validation_steps: int = 0  # of the histories that the model reads for those
    is_evenly_spaced: bool = False


class NextItemEncoder(FeatureEncoder):
    """Its features are the item's alone. A user is known by what the store has of them."""

    roles, key_groups = retrieval_jobs.ROLES, retrieval_jobs.KEY_GROUPS
    label_kind = "binary"
    offer: Offer
    share_rows = 8192  # a scored row holds its user's history
    events: Events
    architecture: str
    max_history: int | None  # `None` for a baseline, which reads all of it
    shape: LogShape

    def check_job(self, job: Job) -> None:
        retrieval_jobs.check_job(job)

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        self.require_targets(job, every_source(sources), sources["train"])
        if origin:
            retrieval_jobs.check_inherited_input(self, self.offer.rows, job, sources, origin)
        else:
            retrieval_jobs.check_new_input(job, sources)

    def fill_defaults(self, job: Job) -> Job:
        return retrieval_jobs.with_defaults(job, self.offer)

    def sampler(self, job: Job) -> Sampler | None:
        return retrieval_jobs.only_choices(job)

    def take_options(self, options: dict[str, Any]) -> None:
        super().take_options(options)
        self.offer = self.offer.taking(options)
        self._check_ranking()

    def history_length(self, job: Job) -> int:
        """`fit` lowers it if the model can do with less."""
        return WHOLE_HISTORY

    def open_lookups(self, job: Job, sources: Mapping[str, Sequence[Source]]) -> Job:
        """`data.past=true` asks for what these models do anyway, and they have no use for its columns."""
        if job.data.past not in (None, Past()):
            raise InputError(
                "data.past chooses features for two_tower, and this model reads each user's history by itself. Remove "
                "it. For hstu and sasrec, model.config.max_history sets the history's length."
            )
        return super().open_lookups(job.updated(data={"past": None}), sources)

    def window_rows(self) -> int:
        return _WINDOWS_SHUFFLED_TOGETHER

    # Fitting

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        source, stated, log = shares[0].piece.source, set(job.data.features), self.events.log
        config = complete_config(job.zoo_model, job.model.config)
        self.architecture, self.max_history = job.zoo_model, config.get("max_history")
        items = side_columns(job.data, source)[1][: None if self.max_history else 1]
        data = job.data.model_copy(update={"features": {items[0]: settings.Category()} | job.data.features})
        fitted = fit_table(data, LabelScan({}, None), shares, mapper, only=items)
        self.features, self.targets = fitted.encoder, Targets(list(map(BinaryLabel.marker, data.labels)), None, 1.0)
        self.offer = Offer.fitted(Interactions(fitted.encoder, 0, log.user), shares, mapper, findings)
        if (most := config.get("max_items")) and most < len(self.offer.catalogue):
            findings.notes.append(f"Only the {most:,} most chosen items get weights (model.config.max_items).")

        surveys = list(mapper(partial(_survey, self.offer.catalogue), self.events.timeline("user").parts))
        self.shape = LogShape(is_evenly_spaced=len({gap for own in surveys for gap in own.gap_range}) < 2)
        excludes = data.exclude_history
        if excludes is None:
            excludes = sum(own.repeats for own in surveys) < FEW_REPEATS * self.offer.catalogue.counts.sum()
            if excludes:
                findings.notes.append(FEW_REPEATS_NOTE)
        self.offer = self.offer.with_keys(data, exclude_history=bool(excludes))
        if not excludes and self.architecture != "ease":
            self.events = replace(self.events, kept_history=self.max_history or 1)

        used = (*items, *log.columns, *self.events.input_columns, *left_out(data, [source]))
        if unused := [name for name in source.columns if name not in used]:
            reads = "the items' features" if self.max_history else "nothing else"
            findings.notes.append(f"Not used: {listed(unused)}. {self.architecture} reads histories and {reads}.")
        findings.table.extend(diagnostics.overview(fitted.encoder, stated))
        settled = stated.union(items[:1], source.additions.kinds)
        findings.warnings.extend(diagnostics.warnings(fitted.encoder, fitted.profiles, settled))

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        self.grow(job, shares, mapper, findings)
        self.offer = self.offer.grown(self.features, job, shares, mapper, findings)
        self.targets = Targets(list(map(BinaryLabel.marker, job.data.labels)), None, 1.0)
        self._check_ranking()

    def _check_ranking(self) -> None:
        events = self.events
        has_dropped_items = events.exact_from is not None and events.kept_history < WHOLE_HISTORY
        if self.offer.ranking.exclude_history and has_dropped_items:
            raise InputError(
                f"This model keeps only each user's last {events.kept_history:,} items, so it cannot pass over all "
                "earlier ones. Leave exclude_history out, or train a new model with data.exclude_history=true."
            )

    def config_keys(self, job: Job) -> dict[str, Any]:
        return {} if self.max_history else {"catalogue_size": len(self.offer.catalogue)}

    def write_examples(self, folder: Place, mapper: Mapper, findings: Findings) -> list[Part]:
        """A baseline takes no step, and gets a window of each user only so that the run has training rows."""
        timeline, start = self.events.timeline("user"), self.events.start
        write = partial(_write_windows, self.offer.catalogue, self.max_history, start, folder)
        written = list(mapper(write, list(enumerate(timeline.parts))))
        self.shape = self.shape._replace(targets=sum(targets for _, targets in written))
        parts = [part for part, _ in written if part]
        if not parts:
            raise InputError(
                f"No user has events at two different times, so {self.architecture} has no next item to learn. Check "
                "data.columns.user and data.columns.time, or set model.name=two_tower."
            )
        if self.max_history:
            findings.notes.append(
                f"An example is a window of up to {self.max_history:,} of a user's events. Together they have "
                f"{self.shape.targets:,} next items to predict."
            )
        return parts

    def trained_choices(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part in self.events.timeline("user").parts:
            sequences = _known(self.offer.catalogue, part.trained().sequences()[1])[0]
            yield sequences.lengths, sequences.numbers

    # Encoding

    def columns(self, labelled: bool) -> list[str]:
        log = self.events.log
        return [*log.columns, *self.features.names[1:], *self.label_columns()] if labelled else [str(log.user)]

    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        table = chunk.table
        with chunk.blame():
            if use == "predict":
                return self.offer.with_row_filters(self._histories(table, self.events), table, self.file_columns)
            chosen = self.targets.encode(table).get("labels", np.ones((len(table), 1)))[:, 0] == 1
            tally = {"weight": float(chosen.sum()), "rows_skipped": int(np.count_nonzero(~chosen))}
            if use == "train":  # `write_examples` reads these rows in the store, where they are in order
                return with_tally(pa.table({}), tally | coverage.count(self.features, self.features.encode(table)[0]))
            numbers = matrix_table(
                {"numbers": self.offer.catalogue.numbers(self.offer.rows.item_names(table))[:, None]}
            )
            histories = self._histories(table, self._seen_by_scored_rows())
        encoded = histories.append_column("numbers", numbers["numbers"]).filter(chosen)
        tally[_WITHOUT_HISTORY] = int(column_matrix(encoded, "is_unknown").sum())
        tally[_STEPS] = len(Sequences.in_table(encoded).numbers) if self.max_history else 0
        return with_tally(encoded, tally)

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        self.note_coverage(tallies, findings)
        retrieval_jobs.require_choices(tallies)
        valid = tallies.get("valid", Counter())
        if "train" in tallies:
            self.shape = self.shape._replace(validation_rows=int(valid["weight"]), validation_steps=valid[_STEPS])
        if valid[_WITHOUT_HISTORY] and self.architecture != "popular":
            findings.notes.append(
                f"In {valid[_WITHOUT_HISTORY]:,} of {valid['weight']:,.0f} validation rows the user has no earlier "
                "item, and gets the most popular ones."
            )

    def _seen_by_scored_rows(self) -> Events:
        """Without times, nothing else would keep a row from seeing itself."""
        events = self.events
        if events.log.time:
            return events
        return replace(events, users=replace(events.timeline("user"), hides_held_out=True, recent=None))

    def _histories(self, table: pa.Table, events: Events) -> pa.Table:
        parts, excludes = [], self.offer.ranking.exclude_history
        length = None if excludes else self.max_history or (None if self.architecture == "ease" else 1)
        for start in range(0, max(len(table), 1), _ROWS_AT_ONCE):
            try:
                histories = events.histories(table.slice(start, _ROWS_AT_ONCE), length)
            except BadValue as bad:
                raise BadValue(start + bad.row, bad.problem, bad.column) from None
            whole, is_known = _known(self.offer.catalogue, histories)
            read = whole
            if self.max_history:  # the last so many events, less those of items that the catalogue lacks
                ends, known_before = histories.offsets[1:], np.append(0, np.cumsum(is_known))
                firsts = known_before[np.maximum(ends - self.max_history, histories.offsets[:-1])]
                read = whole.spans(firsts, known_before[ends] - firsts)
            is_unknown = (read.lengths == 0) | (self.architecture == "popular")
            encoded = matrix_table({"is_unknown": is_unknown[:, None].astype(np.int32)})
            columns = read.columns() if self.architecture != "popular" else {}
            if excludes:
                columns["earlier"] = list_column(whole.lengths, whole.numbers.astype(np.int32))
            parts.append(pa.table(dict(zip(encoded.column_names, encoded.columns, strict=True)) | columns))
        return pa.concat_tables(parts).combine_chunks()

    # Storing

    def describe(self, folder: Place) -> dict[str, Any]:
        self.offer.save(folder)
        own = {"seen": self.seen._asdict(), "next_item": self._own() | self.shape._asdict()}
        return self.targets.describe() | self.offer.describe() | own

    def _own(self) -> dict[str, Any]:
        return {"architecture": self.architecture, "max_history": self.max_history}

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        own = dict(described["next_item"])
        self.architecture, self.max_history = own.pop("architecture"), own.pop("max_history")
        self.shape, self.seen = LogShape(**own), coverage.Seen(**described["seen"])
        self.offer = Offer.restore(described, folder)
        self.features, self.targets = self.offer.rows.encoder, Targets.restore(described)

    def identity(self) -> str:
        return fingerprint([self.targets.describe(), self.offer.describe(), self.vocabulary_digests(), self._own()])


def _known(catalogue: Catalogue, histories: Histories) -> tuple[Sequences, np.ndarray]:
    """The events whose items are in the catalogue, and for each event whether it is one of those."""
    names = histories.items.dictionary_encode()
    numbers = catalogue.numbers(names.dictionary)[names.indices.to_numpy()]
    is_known = numbers >= 0
    lengths = np.diff(np.append(0, np.cumsum(is_known))[histories.offsets])
    return Sequences.of(lengths, numbers[is_known], histories.times[is_known]), is_known


class _Survey(NamedTuple):
    repeats: int  # events whose user has chosen the item before
    gap_range: list[float]  # the least and the greatest time between a user's moments


def _survey(catalogue: Catalogue, part: TimelinePart) -> _Survey:
    sequences = _known(catalogue, part.trained().sequences()[1])[0]
    pairs, gaps = sequences.owners * len(catalogue) + sequences.numbers, sequences.gaps[sequences.gaps > 0]
    return _Survey(len(pairs) - len(distinct(pairs)), [float(gaps.min()), float(gaps.max())] if len(gaps) else [])


def _write_windows(
    catalogue: Catalogue, size: int | None, start: float, folder: Place, numbered: tuple[int, TimelinePart]
) -> tuple[Part | None, int]:
    """Also gives the number of targets."""
    number, part = numbered
    users, histories = part.trained().sequences()
    sequences, is_known = _known(catalogue, histories)
    if size:
        examples, targets = windows_of(sequences, users, histories.times[is_known] >= start, size)
    else:
        examples, targets = pa.table(sequences.last(1).columns()), 0
    return (write_part(folder, f"train-users-{number:05d}.rows", examples) if len(examples) else None), targets
