"""The files that a path names: itself, those in a folder, or the matches of a glob."""

import fnmatch
import re
from pathlib import PurePosixPath

from scarabs.core.console import warn_once
from scarabs.core.errors import InputError, listed, nearest
from scarabs.core.storage import Place
from scarabs.data.own_files import OwnFiles

# Markers, checksums, hidden files, notes, job files and spreadsheets' lock files that lie beside data.
_BESIDE = r"(^|/)([._]|~\$|(thumbs\.db|desktop\.ini)$|(readme|licen[cs]e)(\.txt|\.rst|\.md)?$)|\.(crc|md5|sha256)$"
NOT_DATA = re.compile(rf"{_BESIDE}|\.(md|ya?ml)$", re.IGNORECASE)
NOT_TEXT = re.compile(_BESIDE, re.IGNORECASE)  # among documents, Markdown is data
HIDDEN = re.compile(r"(^|/)(\.|__MACOSX(/|$))")  # cameras start their files' names with an underscore
_UNDERSCORED_TABLE = re.compile(r"([^._][^/]*/)*_[^/]*\.(csv|tsv|jsonl|parquet|xlsx)(\.\w+)?", re.IGNORECASE)
# The logs of tables that keep the files of their earlier versions.
_VERSIONED = {
    r"(^|/)_delta_log/": "a Delta table",
    r"(^|/)metadata/[^/]*\.metadata\.json$": "an Iceberg table",
    r"(^|/)\.hoodie/": "a Hudi table",
}
_WILDCARD = re.compile(r"[*?\[]")


def find_files(path: str, key: str, skipped: re.Pattern[str]) -> list[Place]:
    place = Place.of(path)
    matches = [place] if place.exists() else _glob(place, skipped) if _WILDCARD.search(place.path) else []
    if not matches:
        siblings = [sibling.name for sibling in place.parent.children()] if place.parent.is_folder() else []
        close = nearest(place.name, siblings)
        fix = f"Did you mean {place.parent / close}?" if close else "Check the path."
        problem = "matches no file" if "*" in path else "does not exist"
        raise InputError(f"{key}: {path} {problem}. {fix}")
    if matches == [place] and not place.is_folder():
        return matches
    files = _without_own_files(place, matches, skipped)
    if not files:
        kinds = "text, Parquet" if skipped is NOT_TEXT else "Parquet"
        raise InputError(f"{key}: {path} holds no data files. Point it at {kinds}, CSV or JSON Lines files.")
    return files


def root_of(named: Place) -> Place:
    """The folder itself, or where the wildcards of a glob begin."""
    while not named.is_folder() and named.parent.path != named.path:
        named = named.parent
    return named


def _without_own_files(named: Place, matches: list[Place], skipped: re.Pattern[str]) -> list[Place]:
    root = root_of(named)
    start = len(root.path.rstrip("/")) + 1
    names, everything = dict[str, None](), set[str]()
    for match in matches:
        if not match.is_folder():
            names[match.path[start:]] = None
            continue
        below = list(match.sizes())
        _refuse_versioned_table(match, below)
        _report_underscored(match, below, skipped)
        names |= {(match / name).path[start:]: None for name in below if not skipped.search(name)}
        everything.update(below)
    # A folder's listing is at hand, whereas a glob sees only its matches.
    own = OwnFiles(root, everything.__contains__ if root is named else lambda name: (root / name).exists())
    kept = [name for name in names if not own.includes(name)]
    # People keep plots and notes in a run's folder. What is of the same type as the data may be data.
    types = {PurePosixPath(name).suffix for name in kept if not own.lies_in_a_run(name)}
    if types and (strays := {name for name in kept if PurePosixPath(name).suffix not in types}):
        warn_once(f"Passing over files in the folder of a run: {listed(sorted(strays), 3)}.")
        kept = [name for name in kept if name not in strays]
    return [root / name for name in kept]


def _report_underscored(folder: Place, names: list[str], skipped: re.Pattern[str]) -> None:
    if tables := [name for name in names if skipped.search(name) and _UNDERSCORED_TABLE.fullmatch(name)]:
        warn_once(f"Passing over files in {folder} whose names start with '_': {listed(tables, 3)}.")


def _refuse_versioned_table(folder: Place, names: list[str]) -> None:
    """Its folder also holds rows that were deleted or replaced. A Delta table that only grew is read."""
    for pattern, what in _VERSIONED.items():
        log = [name for name in names if re.search(pattern, name)]
        if "Delta" in what:
            log = [name for name in log if ".checkpoint." in name or b'"remove"' in (folder / name).read_bytes()]
        if log:
            raise InputError(
                f"{folder} holds {what}, whose files include rows of its earlier versions. Save the current rows as "
                "Parquet, or give them as a Ray Dataset."
            )


def _glob(pattern: Place, skipped: re.Pattern[str]) -> list[Place]:
    # Checked a level at a time, so that a folder with brackets in its own name is not taken for a pattern.
    parent = pattern.parent
    parents = [parent] if parent.is_folder() or not _WILDCARD.search(parent.path) else _glob(parent, skipped)
    found = []
    for folder in filter(Place.is_folder, parents):
        if pattern.name == "**":
            found += _folders_below(folder)
            continue
        children = folder.children()
        exact = [child for child in children if child.name == pattern.name]
        matching = [child for child in children if fnmatch.fnmatchcase(child.name, pattern.name)]
        if pattern.name.startswith("_"):
            found += exact or matching
        else:
            _report_underscored(folder, [child.name for child in matching if not exact], skipped)
            found += exact or [child for child in matching if not skipped.search(child.name)]
    return found


def _folders_below(folder: Place) -> list[Place]:
    inner = (child for child in folder.children() if child.is_folder() and not NOT_DATA.search(child.name))
    return [folder, *(below for child in inner for below in _folders_below(child))]
