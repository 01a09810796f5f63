"""The files that an address names, sorted into splits. It is a path or a hub's id, with an optional `#SPLIT`."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from scarabs.core.console import warn_once
from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.job_paths import HUB, split_address, with_selector
from scarabs.core.storage import Place
from scarabs.data import layout
from scarabs.data.cards import Card, noted_class_names, saved_splits, without_records
from scarabs.data.hub import HubDataSet
from scarabs.data.layout import Splits
from scarabs.data.listing import HIDDEN, NOT_DATA, find_files, root_of

ALL = "all"  # as a split's name: every file
_ROWS = re.compile(
    r"\.(parquet|arrow|feather|orc|csv|tsv|(nd)?jsonl?|xlsx?|txt|conllu?)(\.(gz|zstd?|bz2|xz|lz4))?$", re.IGNORECASE
)
_IMAGE_METADATA = re.compile(r"(^|/)metadata\.(csv|jsonl|parquet)$")


@dataclass(frozen=True)
class DataSet:
    key: str  # of the job
    path: str  # without the `#`. On the hub it names a commit.
    root: Place
    files: list[str]  # relative to the root
    splits: Splits = field(default_factory=dict)  # empty where the files are not laid out in any
    subset: str | None = None  # where there are several
    chosen: str | None = None  # the split that the address names
    class_names: Mapping[str, list[str]] = field(default_factory=dict)  # as noted beside the files
    hub: HubDataSet | None = None

    def address_of(self, split: str | None) -> str:
        return with_selector(self.path, "/".join(filter(None, (self.subset, split))))

    def files_of(self, split: str | None) -> list[str]:
        return self.splits.get(split or ALL, self.files)

    def left_over(self) -> list[str]:
        """The files that are in no split."""
        in_splits = {file for files in self.splits.values() for file in files}
        others = (file for file in self.files if file not in in_splits)
        return [file for file in others if not (NOT_DATA.search(file) or _IMAGE_METADATA.fullmatch(file))]

    def places(self) -> list[Place]:
        """Of the chosen files, which are fetched if need be."""
        files = self.files_of(self.chosen)
        if self.hub:
            # One at the top may describe the images of every split.
            self.hub.download(list(dict.fromkeys([*files, *filter(_IMAGE_METADATA.fullmatch, self.files)])))
        return [self.root / file for file in files]

    def without_notes(self, places: list[Place]) -> list[Place]:
        """Images are listed with whatever lies among them, which a table of images must do without."""
        if not self.hub and places == [Place.of(self.path)]:
            return places
        start = len(self.root.path.rstrip("/")) + 1
        return [place for place in places if not NOT_DATA.search(place.path[start:])]

    def image_root(self) -> str:
        """The path whose subfolders are the classes of the chosen images."""
        if not (self.hub or self.chosen in self.splits):
            return self.path
        files = self.files_of(self.chosen)
        common = posixpath.commonpath(map(posixpath.dirname, files))
        parts = common.split("/")
        is_one_class = all(posixpath.dirname(file) == common for file in files)
        if is_one_class and (named := next(filter(layout.names_a_split, parts), None)):
            common = "/".join(parts[: parts.index(named) + 1])
        return str(self.root / common if common else self.root)


def find_data_set(address: str, key: str, skipped: re.Pattern[str], is_chosen: bool = False) -> DataSet:
    """`skipped` matches the files that are no data. Once a split `is_chosen`, an address without one means all."""
    path, selector = split_address(address)
    found = _on_the_hub(path, key, skipped) if path.startswith(HUB) else _in_storage(path, key, skipped)
    is_one_file = not found.hub and (found.root / found.files[0]).path == Place.of(path).path
    if is_one_file:
        found = replace(found, class_names=noted_class_names(found.root) if found.root.is_local else {})
        return _with_chosen(found, selector)
    is_whole = not found.hub.path if found.hub else found.root.path == Place.of(path).path
    card, reads_images = Card(found.root), skipped is HIDDEN
    if is_chosen and not selector:
        return replace(found, class_names=card.class_names(None))
    if is_whole and (subsets := card.subsets(found.files, reads_images)):
        subset, selector = _subset_in(selector, found, subsets, card.default_subset())
        found = replace(found, splits=subsets[subset], class_names=card.class_names(subset))
        if len(subsets) > 1:
            files = sorted({file for own in found.splits.values() for file in own})
            found = replace(found, subset=subset, files=files)
        return _with_chosen(found, selector)
    splits = saved_splits(found.root, found.files) if is_whole else {}
    splits = splits or layout.splits_by_name(found.files, reads_images)
    if not splits and found.hub and is_whole:
        splits = layout.only_training_split(found.files, reads_images)
    return _with_chosen(replace(found, splits=splits, class_names=card.class_names(None)), selector)


def _in_storage(path: str, key: str, skipped: re.Pattern[str]) -> DataSet:
    places, named = find_files(path, key, skipped), Place.of(path)
    if places == [named]:
        return DataSet(key, path, named.parent, [named.name])
    root = root_of(named)
    start = len(root.path.rstrip("/")) + 1
    if not (files := without_records(root, [place.path[start:] for place in places])):
        raise InputError(f"{key}: {path} holds no data files. Point it at Parquet, CSV or JSON Lines files.")
    return DataSet(key, path, root, files)


def _on_the_hub(path: str, key: str, skipped: re.Pattern[str]) -> DataSet:
    hub = HubDataSet.at(path, key).pinned()
    root, everything = hub.listing()
    names = without_records(root, [name for name in everything if not skipped.search(name)])
    names = list(filter(hub.includes, names))
    # A repository also holds code, and the figures of its README.
    files = [name for name in names if _ROWS.search(name) or name == hub.path]
    if skipped is HIDDEN and all(_IMAGE_METADATA.search(file) or file.endswith(".txt") for file in files):
        images = [name for name in names if layout.IMAGE.search(name) and "/" in name]
        files = sorted([*(images or filter(layout.IMAGE.search, names)), *filter(_IMAGE_METADATA.search, files)])
    script = f"{hub.id.partition('/')[2]}.py"
    if script in everything and not hub.path:
        if not files:
            raise InputError(
                f"{key}: {hub.id} is made by its script {script}, which scarabs never runs. Name a copy that holds the "
                f"rows as files, such as {HUB}{hub.id}@refs/convert/parquet/SUBSET."
            )
        warn_once(f"Reading the files of {hub.id} as they are. Its script {script} is not run.")
    if not files:
        has = f"It has {listed(names or everything, 5)}."
        raise InputError(f"{key}: {path} holds no Parquet, Arrow, CSV, JSON or text files. {has}")
    return DataSet(key, str(hub), root, files, hub=hub)


def _subset_in(selector: str, found: DataSet, subsets: Mapping[str, Splits], default: str) -> tuple[str, str]:
    """The subset that `SUBSET`, `SUBSET/SPLIT` or `SPLIT` means, and what is left of the selector."""
    first, slash, rest = selector.partition("/")
    if first in subsets:
        return first, rest
    fallback = default if default in subsets else min(subsets) if len(subsets) == 1 else None
    is_split = first in ("", ALL) or layout.names_a_split(first) or any(first in own for own in subsets.values())
    if fallback and not slash and (is_split or len(subsets) == 1):
        return fallback, selector
    if slash or not is_split:
        hint = suggestion(first, subsets, "subsets")
        raise InputError(f"{found.key}: {found.path} has no subset {quoted(first)}. {hint}")
    example = found.hub.id if found.hub else found.path
    raise InputError(
        f"{found.key}: {example} has the subsets {listed(subsets, 40)}. Choose one, as in {example}#{min(subsets)}."
    )


def split_named(name: str, splits: Sequence[str]) -> str | None:
    """`valid`, `val` and `dev` also find `validation`."""
    if name in splits:
        return name
    for role in (layout.TRAIN, layout.VALIDATION, layout.TEST):
        if name.isalpha() and layout.splits_in_role(role, [name]):
            found = layout.splits_in_role(role, splits)
            return found[0] if len(found) == 1 else None
    return None


def _with_chosen(found: DataSet, selector: str) -> DataSet:
    if not selector:
        return found
    if selector == ALL or (not found.splits and selector == layout.TRAIN):  # as `datasets` names an only split
        return replace(found, chosen=ALL)
    splits = found.splits or layout.single_split(found.files)
    if not (chosen := split_named(selector, list(splits))):
        hint = suggestion(selector, splits, "splits") if splits else f"It has none, so remove #{selector}."
        raise InputError(f"{found.key}: {found.path} has no split {quoted(selector)}. {hint}")
    return replace(found, splits=splits, chosen=chosen)
