"""The parallel pass over the training rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.core.settings.features import Feature
from scarabs.data.labels.scan import LabelFindings, LabelScan
from scarabs.data.source import in_column
from scarabs.data.splits import TOO_FEW_ROWS, Mapper, Share
from scarabs.tables.features.profile import Profile, profile_column

Profiler = Callable[[pa.Table, str, Feature | None, np.ndarray], Profile]


@dataclass
class Scan:
    rows: int = 0
    labels: LabelFindings = field(default_factory=LabelFindings)
    profiles: dict[str, Profile] = field(default_factory=dict)
    met: dict[str, None] = field(default_factory=dict)  # every column in the input: JSON rows can bring new ones

    def add(self, other: "Scan") -> None:
        self.rows += other.rows
        self.labels.add(other.labels)
        self.met |= other.met
        for name, profile in other.profiles.items():
            self.profiles[name] = self.profiles.get(name, Profile()) + profile


def scan(
    shares: Sequence[Share],
    labels: LabelScan,
    columns: Mapping[str, Feature | None],
    mapper: Mapper,
    profile: Profiler = profile_column,
) -> Scan:
    """Profile each column, for its kind or, where that is `None`, for any kind."""
    total = Scan(labels=LabelFindings(pieces=[share.piece for share in shares]))
    contents: dict[str, dict[str, set[str]]] = {}  # what each column holds in each file
    parts = mapper(partial(_scan_share, labels, columns, profile), list(enumerate(shares)))
    for share, part in zip(shares, parts, strict=True):
        for name, own in part.profiles.items():
            found = {what for what in ("numbers", "fractions", "words") if own.tally[what]}
            contents.setdefault(name, {}).setdefault(share.piece.source.name, set()).update(found)
        total.add(part)
    if not total.rows:
        sampler = shares[0].sampler
        raise InputError(
            f"No training row is positive in {quoted(sampler.column)}. Check it." if sampler else TOO_FEW_ROWS
        )
    _check_files_agree(contents)
    return total


def _scan_share(
    labels: LabelScan, columns: Mapping[str, Feature | None], profile: Profiler, numbered: tuple[int, Share]
) -> Scan:
    number, share = numbered
    total = Scan()
    for split, chunk in share.chunks([*labels.columns, *columns]):
        if split != "train":
            continue
        part = Scan(len(chunk), met=dict.fromkeys(chunk.table.column_names))
        with chunk.blame():
            part.labels, classes = labels.observe(chunk, number)
            for name, feature in columns.items():
                with in_column(name):
                    part.profiles[name] = profile(chunk.table, name, feature, classes)
        total.add(part)
    return total


def _check_files_agree(contents: Mapping[str, Mapping[str, set[str]]]) -> None:
    """Finds a column that holds measurements in one file and only words in another, as after a slip in a header."""
    for name, files in contents.items():
        measured = [file for file, found in files.items() if found == {"numbers", "fractions"}]
        worded = [file for file, found in files.items() if found == {"words"}]
        if measured and worded:
            raise InputError(
                f"The files' columns disagree: {quoted(name)} holds numbers in {measured[0]} and words in "
                f"{worded[0]}. Correct the file, or set data.features.{name}.kind=category."
            )
