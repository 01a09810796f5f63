"""The parallel pass over the training rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.core.settings.features import Feature
from scarabs.core.storage import Place
from scarabs.data import shuffle
from scarabs.data.labels.scan import LabelFindings, LabelScan
from scarabs.data.source import Chunk, in_column
from scarabs.data.splits import TOO_FEW_ROWS, Mapper, Share
from scarabs.tables.features import spilled_counts
from scarabs.tables.features.counts import Counts
from scarabs.tables.features.profile import Profile, profile_column

Profiler = Callable[[pa.Table, str, Feature | None, np.ndarray], Profile]
# The driver adds up what each task found, so where shares are many, a task takes several and adds up its own.
_ENOUGH_TASKS, _MOST_SHARES_IN_A_TASK = 256, 16
_FEW_COUNTS = 1 << 12  # of a column in a task, which are not worth a file


@dataclass
class Scan:
    rows: int = 0
    labels: LabelFindings = field(default_factory=LabelFindings)
    profiles: dict[str, Profile] = field(default_factory=dict)
    met: dict[str, None] = field(default_factory=dict)  # every column in the input: JSON rows can bring new ones
    contents: dict[str, dict[str, set[str]]] = field(default_factory=dict)  # what each column holds in each file

    def add(self, other: "Scan") -> None:
        self.rows += other.rows
        self.labels.add(other.labels)
        self.met |= other.met
        for name, profile in other.profiles.items():
            self.profiles[name] = self.profiles.get(name, Profile()) + profile
        for name, files in other.contents.items():
            for file, found in files.items():
                self.contents.setdefault(name, {}).setdefault(file, set()).update(found)

    def spill(self, scratch: Place | None, are_many: Callable[[Counts], bool]) -> None:
        for profile in self.profiles.values():
            if scratch and are_many(profile.counts):
                spilled_counts.spill_counts(profile, scratch)


def scan(
    shares: Sequence[Share],
    labels: LabelScan,
    columns: Mapping[str, Feature | None],
    mapper: Mapper,
    profile: Profiler = profile_column,
) -> Scan:
    """Profile each column, for its kind or, where that is `None`, for any kind."""
    total = Scan(labels=LabelFindings(pieces=[share.piece for share in shares]))
    numbered, scratch = list(enumerate(shares)), shares[0].scratch
    size = min(len(shares) // _ENOUGH_TASKS + 1, _MOST_SHARES_IN_A_TASK)
    tasks = [numbered[start : start + size] for start in range(0, len(shares), size)]
    most_handed_back = max(4 * spilled_counts.MOST_IN_A_PROFILE // len(tasks), _FEW_COUNTS)
    for part in mapper(partial(_scan_shares, labels, columns, profile, most_handed_back), tasks):
        total.add(part)
        total.spill(scratch, lambda counts: counts.merged_rows > spilled_counts.MOST_IN_A_PROFILE)
    if not total.rows:
        sampler = shares[0].sampler
        raise InputError(
            f"No training row is positive in {quoted(sampler.column)}. Check it." if sampler else TOO_FEW_ROWS
        )
    _check_files_agree(total.contents)
    if scratch:
        spilled_counts.sum_spills(total.profiles, columns, scratch, mapper)
    return total


def _scan_shares(
    labels: LabelScan,
    columns: Mapping[str, Feature | None],
    profile: Profiler,
    most_handed_back: int,
    numbered: Sequence[tuple[int, Share]],
) -> Scan:
    total, scratch = Scan(), numbered[0][1].scratch
    for number, share in numbered:
        for split, chunk in share.chunks([*labels.columns, *columns]):
            if split == "train":
                total.add(_scan_chunk(labels, columns, profile, chunk, number))
                total.spill(scratch, lambda counts: counts.merged_rows > shuffle.TASK_ROWS // 4)
    total.spill(scratch, lambda counts: counts.held_rows > most_handed_back and len(counts) > most_handed_back)
    return total


def _scan_chunk(
    labels: LabelScan, columns: Mapping[str, Feature | None], profile: Profiler, chunk: Chunk, share_number: int
) -> Scan:
    part = Scan(len(chunk), met=dict.fromkeys(chunk.table.column_names))
    with chunk.blame():
        part.labels, classes = labels.observe(chunk, share_number)
        for name, feature in columns.items():
            with in_column(name):
                part.profiles[name] = profile(chunk.table, name, feature, classes)
            tally = part.profiles[name].tally
            part.contents[name] = {
                chunk.piece.source.name: {what for what in ("numbers", "fractions", "words") if tally[what]}
            }
    return part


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
