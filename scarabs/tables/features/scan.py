"""The parallel pass over the training rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.core.settings.features import Feature
from scarabs.core.storage import Place
from scarabs.data import shuffle
from scarabs.data.labels.scan import LabelFindings, LabelScan
from scarabs.data.small_files import joined, parts_of
from scarabs.data.source import Chunk, in_column
from scarabs.data.splits import TOO_FEW_ROWS, Mapper, Numbered, Share, numbered_runs
from scarabs.tables.features import spilled_counts
from scarabs.tables.features.counts import Counts
from scarabs.tables.features.profile import Profile, profile_column

Profiler = Callable[[pa.Table, str, Feature | None, np.ndarray], Profile]
# The driver adds up what each task found, so where shares are many, a task takes several and adds up its own.
_ENOUGH_TASKS, _MOST_RUNS_IN_A_TASK = 256, 16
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
    runs, scratch = numbered_runs(shares), shares[0].scratch
    size = min(len(runs) // _ENOUGH_TASKS + 1, _MOST_RUNS_IN_A_TASK)
    tasks = [runs[start : start + size] for start in range(0, len(runs), size)]
    most_handed_back = max(4 * spilled_counts.MOST_IN_A_PROFILE // len(tasks), _FEW_COUNTS)
    for part in mapper(partial(_scan_shares, labels, columns, profile, most_handed_back), tasks):
        total.add(part)
        total.spill(scratch, lambda counts: counts.merged_rows > spilled_counts.MOST_IN_A_PROFILE)
    if not total.rows:
        sampler = shares[0].sampler
        raise InputError(
            f"No training row is positive in {quoted(sampler.column)}. Check it." if sampler else TOO_FEW_ROWS
        )
    if len(runs) < len(shares):
        total.contents = _contents_by_file(total, columns, profile, runs, mapper)
    _check_files_agree(total.contents)
    if scratch:
        spilled_counts.sum_spills(total.profiles, columns, scratch, mapper)
    return total


def _scan_shares(
    labels: LabelScan,
    columns: Mapping[str, Feature | None],
    profile: Profiler,
    most_handed_back: int,
    runs: Sequence[Sequence[Numbered]],
) -> Scan:
    total, scratch = Scan(), runs[0][0][1].scratch
    for run in runs:
        numbers = {id(share.piece): number for number, share in run}
        chunks = _training_chunks(run, [*labels.columns, *columns])
        for _, chunk in joined(chunks) if len(run) > 1 else chunks:
            total.add(_scan_chunk(labels, columns, profile, chunk, numbers))
            total.spill(scratch, lambda counts: counts.merged_rows > shuffle.TASK_ROWS // 4)
    total.spill(scratch, lambda counts: counts.held_rows > most_handed_back and len(counts) > most_handed_back)
    return total


def _training_chunks(run: Sequence[Numbered], columns: Sequence[str]) -> Iterator[tuple[str, Chunk]]:
    return ((split, chunk) for _, share in run for split, chunk in share.chunks(columns) if split == "train")


def _scan_chunk(
    labels: LabelScan,
    columns: Mapping[str, Feature | None],
    profile: Profiler,
    chunk: Chunk,
    share_numbers: Mapping[int, int],
) -> Scan:
    part, sides = Scan(len(chunk), met=dict.fromkeys(chunk.table.column_names)), []
    for own in parts_of(chunk):  # how a label is spelt is noted for each file
        with own.blame():
            found, own_sides = labels.observe(own, share_numbers[id(own.piece)])
        part.labels.add(found)
        sides.append(own_sides)
    classes = np.concatenate(sides)
    with chunk.blame():
        for name, feature in columns.items():
            with in_column(name):
                part.profiles[name] = profile(chunk.table, name, feature, classes)
            tally = part.profiles[name].tally
            part.contents[name] = {
                chunk.piece.source.name: {what for what in ("numbers", "fractions", "words") if tally[what]}
            }
    return part


def _contents_by_file(
    total: Scan,
    columns: Mapping[str, Feature | None],
    profile: Profiler,
    runs: Sequence[Sequence[Numbered]],
    mapper: Mapper,
) -> dict[str, dict[str, set[str]]]:
    """Joined chunks do not tell what each file holds. It only matters in a column with both fractions and words."""
    mixed = {
        name: columns[name] for name, own in total.profiles.items() if own.tally["fractions"] and own.tally["words"]
    }
    found = Scan()
    if mixed:
        for part in mapper(partial(_scan_each_file, mixed, profile), runs):
            found.add(part)
    return found.contents


def _scan_each_file(columns: Mapping[str, Feature | None], profile: Profiler, run: Sequence[Numbered]) -> Scan:
    total, numbers = Scan(), {id(share.piece): number for number, share in run}
    for _, chunk in _training_chunks(run, list(columns)):
        total.add(Scan(contents=_scan_chunk(LabelScan({}), columns, profile, chunk, numbers).contents))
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
