"""What Hugging Face's `datasets` writes beside the rows: its JSON files, and the header of a data set's README."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML, YAMLError

from scarabs.core.errors import InputError
from scarabs.core.storage import Place
from scarabs.data.class_columns import class_names_of
from scarabs.data.layout import TRAIN, Splits, splits_by_name

README, DICT_FILE, STATE_FILE = "README.md", "dataset_dict.json", "state.json"
INFO_FILE, INFOS_FILE = "dataset_info.json", "dataset_infos.json"
_HEADER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


def without_records(root: Place, files: Sequence[str]) -> list[str]:
    """The files that hold rows. A folder of `save_to_disk` lists its own, and may also hold caches of `map`."""
    present, saved = set(files), dict[str, set[str]]()
    for folder, slash, name in (file.rpartition("/") for file in files):
        if name == STATE_FILE and f"{folder}{slash}{INFO_FILE}" in present:
            saved[folder] = _saved_files(root / folder if folder else root)
            if absent := sorted({f"{folder}{slash}{own}" for own in saved[folder]} - present):
                raise InputError(f"{root / absent[0]} is missing, and {STATE_FILE} lists it. Copy the folder again.")
    kept = []
    for file in files:
        folder, _, name = file.rpartition("/")
        holds_rows = name in saved[folder] if folder in saved else name not in (DICT_FILE, INFO_FILE, INFOS_FILE)
        if holds_rows:
            kept.append(file)
    return kept


def _saved_files(folder: Place) -> set[str]:
    try:
        return {entry["filename"] for entry in (folder / STATE_FILE).read_json()["_data_files"]}
    except _MALFORMED:
        raise InputError(f"{folder / STATE_FILE} is damaged. Write the folder again with save_to_disk.") from None


def saved_splits(root: Place, files: Sequence[str]) -> Splits:
    """Those of a `DatasetDict` that `save_to_disk` wrote."""
    if not (root / DICT_FILE).exists():
        return {}
    try:
        names = list(map(str, (root / DICT_FILE).read_json()["splits"]))
    except _MALFORMED:
        raise InputError(f"{root / DICT_FILE} is damaged. Write the folder again with save_to_disk.") from None
    if absent := [name for name in names if not (root / name).exists()]:
        raise InputError(f"{root / absent[0]} is missing, and {DICT_FILE} lists it. Copy the whole folder again.")
    return {name: own for name in names if (own := [file for file in files if file.startswith(f"{name}/")])}


class Card:
    """The YAML at the top of a README. Most folders have none, which gives an empty card."""

    def __init__(self, root: Place) -> None:
        self.root, self.file = root, root / README
        text = self.file.read_bytes().decode("utf-8-sig", "replace") if self.file.exists() else ""
        header = _HEADER.match(text)
        self.keys: Mapping[str, Any] = {}
        if header and re.search(r"(?m)^(configs|dataset_info):", header[1]):
            try:
                self.keys = dict(YAML(typ="safe", pure=True).load(header[1]))
            except (YAMLError, RecursionError, *_MALFORMED):
                raise InputError(f"The header of {self.file} is not YAML. Correct it, or name the files.") from None

    def _configs(self) -> list[Mapping[str, Any]]:
        configs = self.keys.get("configs")
        return [config for config in configs if isinstance(config, Mapping)] if isinstance(configs, list) else []

    def subsets(self, files: Sequence[str], reads_images: bool) -> dict[str, Splits]:
        """The splits of each subset, which `datasets` calls a config, as far as their files are there."""
        try:
            found = {_name_of(config): _splits_of(config, files, reads_images) for config in self._configs()}
        except _MALFORMED:
            raise InputError(f"The configs in {self.file} are malformed. Correct them, or name the files.") from None
        return {name: splits for name, splits in found.items() if splits}

    def default_subset(self) -> str:
        return next((_name_of(config) for config in self._configs() if config.get("default")), "default")

    def class_names(self, subset: str | None) -> dict[str, list[str]]:
        """By column, for files such as CSV that cannot hold the names themselves."""
        infos = self.keys.get("dataset_info") or []
        with suppress(*_MALFORMED):
            by_subset = {_name_of(info): info for info in (infos if isinstance(infos, list) else [infos])}
            if not by_subset and (self.root / INFOS_FILE).exists():
                by_subset = (self.root / INFOS_FILE).read_json()
            if not by_subset:
                return noted_class_names(self.root)
            return _named_columns(by_subset[min(by_subset) if len(by_subset) == 1 else subset or "default"])
        return {}


def noted_class_names(folder: Place) -> dict[str, list[str]]:
    """Other tools keep other things in a file of this name."""
    with suppress(FileNotFoundError, *_MALFORMED):
        return _named_columns(json.loads((folder / INFO_FILE).read_bytes()))
    return {}


def _named_columns(info: Mapping[str, Any]) -> dict[str, list[str]]:
    features = info["features"]
    if isinstance(features, list):  # in a README
        features = {feature["name"]: feature for feature in features}
    return {column: names for column, feature in features.items() if (names := class_names_of(feature))}


def _name_of(config: Mapping[str, Any]) -> str:
    return str(config.get("config_name", "default"))


def _splits_of(config: Mapping[str, Any], files: Sequence[str], reads_images: bool) -> Splits:
    folder, given = config.get("data_dir") or ".", config.get("data_files")
    if given is None:
        inside = _matching(files, folder, "**")
        return splits_by_name(inside, reads_images) or ({TRAIN: inside} if inside else {})
    if isinstance(given, list) and all(isinstance(entry, Mapping) for entry in given):
        given = {entry["split"]: entry["path"] for entry in given}
    patterns = given if isinstance(given, Mapping) else {TRAIN: given}
    return {str(split): own for split, paths in patterns.items() if (own := _matching(files, folder, paths))}


def _matching(files: Sequence[str], folder: str, patterns: str | list[str]) -> list[str]:
    paths = [f"{folder}/{pattern}" for pattern in ([patterns] if isinstance(patterns, str) else patterns)]
    plain = ["/".join(part for part in path.split("/") if part not in ("", ".")) for path in paths]
    expression = re.compile("|".join(map(_as_expression, plain)))
    return [file for file in files if expression.fullmatch(file)]


def _as_expression(glob: str) -> str:
    """Unlike in `fnmatch`, a single star stays within a folder."""
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.findall(r"\*\*/?|\[(?:\w(?:-\w)?)+\]|.", glob)
    return "".join(wildcards.get(part) or (part if len(part) > 1 else re.escape(part)) for part in parts)
