"""Checksums of what scarabs stores, so that damage is found before it becomes a score.

They guard against accidents, not forgery, so the hash is chosen for speed: XXH3 reads faster than any disk.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import xxhash

from scarabs.core.errors import InputError, check_version
from scarabs.core.storage import Place

FORMAT_VERSION = 1
CHECKSUMS_FILE = "checksums.json"
ChecksumOf = Callable[[Place], str]  # stands in for `file_checksum`, where a file has been read already


def checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def file_checksum(file: Place) -> str:
    digest = xxhash.xxh3_64()
    with file.open() as stream:
        while block := stream.read_buffer(1 << 20 if file.is_local else 16 << 20):
            digest.update(block)
    return digest.hexdigest()


def path_checksum(file: Place) -> str:
    """By this a model knows its own inputs, without telling where they lie."""
    path = file.resolved().path if file.is_local else str(file)
    return checksum(path.encode(errors="surrogateescape"))


def write_record(file: Place, record: Mapping[str, Any]) -> None:
    """A JSON object that carries its own checksum."""
    content = json.loads(json.dumps({key: value for key, value in record.items() if key != "checksum"}))
    file.write_json({**content, "checksum": _record_checksum(content)})


def read_record(file: Place, newest_version: int, checked_from_version: int = 2) -> dict[str, Any] | None:
    """`None` if it is missing or damaged. Versions before `checked_from_version` had no checksum."""
    try:
        record = file.read_json()
        version, stored = record["format_version"], record.pop("checksum", None)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
    if not isinstance(version, int) or version < 1:
        return None
    check_version(version, newest_version, file)
    if stored is None and version < checked_from_version:
        return record
    return record if stored == _record_checksum(record) else None


def _record_checksum(record: Mapping[str, Any]) -> str:
    return checksum(json.dumps(record, sort_keys=True).encode())


def write_checksums(folder: Place, names: Iterable[str], **facts: Any) -> None:
    """Note the checksums of these files of a model's folder, and any `facts` about where it came from."""
    note_checksums(folder, {name: file_checksum(folder / name) for name in names}, **facts)


def note_checksums(folder: Place, files: Mapping[str, str], **facts: Any) -> None:
    write_record(folder / CHECKSUMS_FILE, {"format_version": FORMAT_VERSION, **facts, "files": files})


def read_checksums(folder: Place) -> dict[str, Any] | None:
    return read_record(folder / CHECKSUMS_FILE, FORMAT_VERSION, checked_from_version=1)


def damaged_file(folder: Place, with_weights: bool = True, checksum_of: ChecksumOf | None = None) -> Place | None:
    """The first file that is missing or differs from its checksum. A folder without checksums has none."""
    if not (folder / CHECKSUMS_FILE).exists():
        return None
    if not (listed := read_checksums(folder)):
        return folder / CHECKSUMS_FILE
    for name, expected in listed["files"].items():
        file = folder / name
        is_checked = with_weights or not name.endswith(".safetensors")
        if is_checked and (not file.exists() or (checksum_of or file_checksum)(file) != expected):
            return file
    return None


def verify(folder: Place, with_weights: bool = True) -> None:
    """Refuse a model's folder unless its files are those that were saved together."""
    if file := damaged_file(folder, with_weights):
        raise refusal(file)


def verify_download(folder: Place, copy: Place) -> None:
    """As `verify`, from the folder's copy on this disk. A refusal names the original."""
    if file := damaged_file(copy):
        raise refusal(folder / file.path.removeprefix(f"{copy.path}/"))


def problem_with(file: Place) -> str:
    return f"{file} is damaged, or belongs to another model" if file.exists() else f"{file} is missing"


def refusal(file: Place) -> InputError:
    return InputError(
        f"{problem_with(file)}. Copy the whole folder again, or repeat the command that trained it. If you changed the "
        f"folder on purpose, delete its {CHECKSUMS_FILE}."
    )
