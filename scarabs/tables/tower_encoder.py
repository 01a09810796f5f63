"""The preprocessing of two towers: the features of users and items, and what each user chose before."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, listed
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.settings import features as settings
from scarabs.core.storage import Place
from scarabs.core.zoo import ZOO
from scarabs.data.labels.binary import BinaryLabel
from scarabs.data.labels.scan import LabelFindings, LabelScan
from scarabs.data.labels.targets import Targets
from scarabs.data.source import Chunk, Source, every_source
from scarabs.data.splits import Mapper, Sampler, Share
from scarabs.tables import retrieval_jobs
from scarabs.tables.encoder import FeatureEncoder, matrix_table
from scarabs.tables.features import coverage, diagnostics
from scarabs.tables.features.choices import Choices, Earlier
from scarabs.tables.features.fitting import fit_table, left_out
from scarabs.tables.features.interactions import Interactions, id_column, side_columns
from scarabs.tables.features.scan import scan
from scarabs.tables.offer import FEW_REPEATS, FEW_REPEATS_NOTE, Offer
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.encoder import Findings, Tallies, Use, with_tally

CHOICES_FILE = "choices.parquet"
MOST_CHOICES_UNASKED = 20_000_000  # unasked, earlier choices are passed over only if the driver can well hold them all


class TowerEncoder(FeatureEncoder):
    roles, key_groups = retrieval_jobs.ROLES, retrieval_jobs.KEY_GROUPS
    label_kind = "binary"
    offer: Offer
    choices: Earlier
    # Whether a user of whom nothing is known gets the most popular items. Older models keep their own answers.
    falls_back = False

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

    def _check_ranking(self) -> None:
        if self.offer.ranking.exclude_history and not (self.choices or self.offer.rows.histories):
            raise InputError(
                "exclude_history needs to know a user's earlier items. Train with data.exclude_history=true and the "
                "user's id, or with a history in data.user_features."
            )

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        source, stated = shares[0].piece.source, set(job.data.features)
        users, items = side_columns(job.data, source)
        user = id_column(job.data, source, "user")
        ids = dict.fromkeys(filter(None, (user, items[0])), settings.Category())
        data = job.data.model_copy(update={"features": ids | job.data.features})
        fitted = fit_table(data, LabelScan({}, data.weight), shares, mapper, only=users + items)
        offer = Offer.fitted(Interactions(fitted.encoder, len(users), user), shares, mapper, findings)
        rows, catalogue = offer.rows, offer.catalogue
        choices, excludes = Earlier.of(), data.exclude_history
        if user and (excludes or (excludes is None and catalogue.counts.sum() <= MOST_CHOICES_UNASKED)):
            trained, held_out, made = rows.choices(shares, mapper, catalogue, _label(job))
            choices = Earlier.of(trained, held_out)
            if excludes is None and (excludes := len(trained) > (1 - FEW_REPEATS) * made):
                findings.notes.append(FEW_REPEATS_NOTE)
        used = {*users, *items, *left_out(data, [source]), *(self.events.input_columns if self.events else ())}
        if unused := [name for name in source.columns if name not in used]:
            findings.notes.append(f"Not used: {listed(unused)}. data.user_features and data.item_features add columns.")
        self.features, self.targets = fitted.encoder, _targets(job, fitted.labels)
        self.choices = choices if excludes else Earlier.of()
        self.offer, self.falls_back = offer.with_keys(data, exclude_history=bool(excludes)), True
        self._check_ranking()
        findings.table.extend(diagnostics.overview(fitted.encoder, stated))
        settled = stated.union(ids, source.additions.kinds)
        findings.warnings.extend(diagnostics.warnings(fitted.encoder, fitted.profiles, settled))

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        data, earlier_catalogue = job.data, self.offer.catalogue
        self.grow(job, shares, mapper, findings)
        self.offer = self.offer.grown(self.features, job, shares, mapper, findings)
        self.targets = _targets(job, scan(shares, LabelScan({}, data.weight), {}, mapper).labels)
        rows, catalogue, choices = self.offer.rows, self.offer.catalogue, Earlier.of()
        if self.offer.ranking.exclude_history and rows.user:
            self._require_choices()
            before = Choices.merged([self.choices.trained, self.choices.held_out])
            carried = rows.carried_choices(before, earlier_catalogue, catalogue, bool(data.retire_after))
            trained, held_out, _ = rows.choices(shares, mapper, catalogue, _label(job))
            choices = Earlier.of(Choices.merged([carried, trained]), held_out)
        self.choices, self.falls_back = choices, True
        self._check_ranking()

    def _require_choices(self) -> None:
        if self.choices.is_absent:
            raise InputError(
                f"This model passes over what its users chose before, which is in {self.choices.file_name} in its "
                "run's folder. Copy that file beside the model's folder, or set exclude_history=false."
            )

    def columns(self, labelled: bool) -> list[str]:
        names = self.features.names
        return names + self.label_columns() if labelled else names[self.offer.rows.sides["user"]]

    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        with chunk.blame():
            return self._encode_table(chunk.table, labelled=use != "predict")

    def _encode_table(self, table: pa.Table, labelled: bool) -> pa.Table:
        ids, dense = self.features.encode(table, slice(None) if labelled else self.offer.rows.sides["user"])
        matrices = {"ids": ids, "values": dense}
        if self.offer.ranking.exclude_history:
            self._require_choices()
            matrices["users"] = self.offer.rows.user_keys(table)[:, None].view(np.int32)
            matrices["earlier"] = self.offer.rows.earlier_items(table, self.offer.catalogue)
        if self.falls_back:
            statistics = self.events.statistics if self.events else ()
            matrices["is_unknown"] = self.offer.rows.are_unknown(table, ids, statistics)[:, None].astype(np.int32)
        if not labelled:
            encoded = self.offer.with_row_filters(matrix_table(matrices), table, self.file_columns)
            return with_tally(encoded, coverage.count(self.features, ids, self.offer.rows.sides["user"]))
        matrices |= self.targets.encode(table)
        matrices["numbers"] = self.offer.catalogue.numbers(self.offer.rows.item_names(table))[:, None]
        chosen = matrices.pop("labels", np.ones((len(table), 1)))[:, 0] == 1
        weight = float(matrices["weights"][chosen].sum() if self.targets.weight else chosen.sum())
        tally = {"weight": weight, "rows_skipped": int(np.count_nonzero(~chosen))}
        encoded = matrix_table({name: matrix[chosen] for name, matrix in matrices.items()})
        return with_tally(encoded, tally | coverage.count(self.features, ids[chosen]))

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        self.note_coverage(tallies, findings)
        retrieval_jobs.require_choices(tallies)

    def check_model(self, job: Job, architecture: str) -> None:
        for key, value in ("train.micro_batch_size", job.train.micro_batch_size), ("data.weight", job.data.weight):
            if value and not ZOO[architecture].has_row_losses:
                raise InputError(
                    f"{architecture}'s loss is one figure for its whole batch, so it takes no {key}. Remove it."
                )

    def config_keys(self, job: Job) -> dict[str, Any]:
        return {"user_fields": self.offer.rows.user_fields}

    def describe(self, folder: Place) -> dict[str, Any]:
        self.offer.save(folder)
        return self._described() | {"seen": self.seen._asdict(), "falls_back": self.falls_back}

    def private_files(self) -> list[str]:
        return [self.choices.file_name] if self.choices else []

    def save_private_files(self, folder: Place) -> None:
        if self.choices:
            self._require_choices()
            self.choices.save(folder)

    def _described(self) -> dict[str, Any]:
        return self.targets.describe() | self.offer.describe({CHOICES_FILE: self.choices.digest})

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        self.offer = Offer.restore(described, folder)
        self.features, self.targets = self.offer.rows.encoder, Targets.restore(described)
        self.choices = Earlier.load(folder, described["digests"][CHOICES_FILE])
        self.falls_back = described.get("falls_back", False)
        self.seen = coverage.Seen(**described.get("seen", {}))
        self._check_ranking()

    def identity(self) -> str:
        return fingerprint([self._described(), self.vocabulary_digests()])


def _label(job: Job) -> str | None:
    return next(iter(job.data.labels), None)


def _targets(job: Job, found: LabelFindings) -> Targets:
    weight = job.data.weight
    return Targets(list(map(BinaryLabel.marker, job.data.labels)), weight, found.mean_weight(weight) if weight else 1.0)
