"""Which split of a data set a job's key, `predict` or `evaluate` reads."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from scarabs.core.console import say, warn_once
from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job import Reading
from scarabs.core.job_paths import HUB, split_address, with_selector
from scarabs.data.data_set import DataSet, find_data_set
from scarabs.data.formats.file import reading
from scarabs.data.formats.memory import is_dataset_dict
from scarabs.data.hub import HubDataSet
from scarabs.data.inputs import Reads, paths_in, skipped_files
from scarabs.data.layout import TEST, TRAIN, VALIDATION, splits_in_role

ROLES = {"train": TRAIN, "valid": VALIDATION, "test": TEST}  # by the job's key


@dataclass(frozen=True)
class Entry:
    """One path under a key, or its table in memory."""

    name: str
    whole: Any  # what to open if no split is chosen
    splits: Mapping[str, Any] = field(default_factory=dict)  # what to open for each, where the choice is left to us
    data_set: DataSet | None = None

    def in_role(self, role: str) -> list[str]:
        return splits_in_role(role, self.splits)

    def choose(self, key: str, roles: Sequence[str], suits: Callable[[Any], bool] | None = None) -> str | None:
        """The split in the first of these roles that it has, and that `suits` if any does. `None` if it has none."""
        if len(self.splits) < 2:
            return next(iter(self.splits), None)
        candidates = [found for role in roles if (found := self.in_role(role))]
        if suits and len(candidates) > 1 and not any(suits(self.splits[split]) for split in candidates[0]):
            candidates.pop(0)
        if candidates and len(candidates[0]) == 1:
            return candidates[0][0]
        example = candidates[0][0] if candidates else next(iter(self.splits))
        how = self.splits[example] if self.data_set else f"rows[{example!r}]"
        raise InputError(f"{key}: {self.name} has the splits {listed(self.splits)}. Choose one, as in {how}.")

    def rows(self, split: str | None) -> Any:
        return self.whole if split is None else self.splits[split]

    def files(self, split: str | None) -> set[Any]:
        """What tells whether two splits overlap."""
        if not (found := self.data_set):
            return {id(self.rows(split))}
        return {str((found.root / file).resolved()) for file in found.files_of(split or found.chosen)}

    def report_left_over(self, named: set[Any]) -> None:
        """`named` has the files that the job reads under any key."""
        if self.splits and (found := self.data_set):
            left = [file for file in found.left_over() if os.path.realpath((found.root / file).path) not in named]
            if left:
                warn_once(f"Passing over the files of {self.name} that are in no split: {listed(left, 5)}.")


def entries_of(
    given: Any, key: str, options: Reading, reads: Reads, commits: dict[str, str] | None = None
) -> Iterator[Entry]:
    """`commits` has those that data sets of the hub are to be read at, and gains the others."""
    if is_dataset_dict(given):
        yield Entry("the DatasetDict", given, {str(name): rows for name, rows in given.items()})
    elif (paths := paths_in(given, key)) is None:
        yield Entry(key, given)
    else:
        for address in paths:
            with reading(address):
                pinned = _pinned(address, key, {} if commits is None else commits)
                found = find_data_set(pinned, key, skipped_files(options, reads))
            splits = {} if found.chosen else {split: found.address_of(split) for split in found.splits}
            whole = found.address_of(found.chosen) if found.hub else address
            yield Entry(found.hub.version if found.hub else found.path, whole, splits, found)


def _pinned(address: str, key: str, commits: dict[str, str]) -> str:
    path, selector = split_address(address)
    if not path.startswith(HUB):
        return address
    hub = HubDataSet.at(path, key)
    if hub.version not in commits:
        commits[hub.version] = str(hub.pinned().revision)
    return with_selector(str(replace(hub, revision=commits[hub.version])), selector)


def chosen_rows(
    given: Any, key: str, options: Reading, reads: Reads, roles: Sequence[str], suits: Callable[[Any], bool] | None
) -> Any:
    """For a command with one input: the same input, with one split in place of each data set that has several."""
    chosen = []
    for entry in entries_of(given, key, options, reads):
        split = entry.choose(key, roles, suits)
        if len(entry.splits) > 1:
            others = [name for name in entry.splits if name != split]
            say(f"Reading the split {quoted(split)} of {entry.name}, and not {listed(others)}.")
        entry.report_left_over(set())
        chosen.append(entry.rows(split))
    return chosen[0] if len(chosen) == 1 else chosen
