"""No file counts twice, within a split or across splits."""

from collections.abc import Mapping, Sequence

from scarabs.core.console import warn_once
from scarabs.core.errors import InputError, listed
from scarabs.data.formats.file import File
from scarabs.data.formats.image_files import ImageFiles
from scarabs.data.source import Source


def checked_splits(splits: Mapping[str, list[Source]]) -> dict[str, list[Source]]:
    """The splits, with the files of validation and test taken out of a folder or glob of training files."""
    for split, sources in splits.items():
        _refuse_repeats(split, sources)
    train = splits["train"]
    for split in [split for split in splits if split != "train"]:
        train = _without(train, splits[split], split)
    valid, test = ({file for source in splits.get(split, ()) for file in _files(source)} for split in ("valid", "test"))
    if both := valid & test:
        warn_once(f"{min(both)} is in both data.valid and data.test, so the test is not independent.")
    return {**splits, "train": train}


def _files(source: Source) -> list[str]:
    """The same for every path to a file."""
    if isinstance(source, ImageFiles):
        return source.table["image"].to_pylist()
    return [str(source.place.resolved())] if isinstance(source, File) else []


def _refuse_repeats(split: str, sources: Sequence[Source]) -> None:
    seen = set[str]()
    for file in (file for source in sources for file in _files(source)):
        if file in seen:
            raise InputError(f"data.{split} names {file} twice, so its rows would count twice. Name each file once.")
        seen.add(file)


def _without(train: list[Source], held_out: Sequence[Source], split: str) -> list[Source]:
    held = {file for source in held_out for file in _files(source)}
    shared = [source for source in train if held.intersection(_files(source))]
    if not shared:
        return train
    if held == {file for source in train for file in _files(source)}:  # as in a check that a model can learn at all
        warn_once(f"data.{split} is data.train, so its scores show only how well the model remembers its rows.")
        return train
    kept = [source for source in train if not held.intersection(_files(source))]
    entries = {source.entry for source in kept}
    if lost := [source for source in shared if source.entry not in entries]:
        raise InputError(
            f"{min(held.intersection(_files(lost[0])))} is in both data.train and data.{split}, so the model would be "
            f"scored on rows that it learnt. Give data.{split} other files, or leave it out."
        )
    warn_once(f"Leaving the files of data.{split} out of data.train: {listed((source.name for source in shared), 3)}.")
    return kept
