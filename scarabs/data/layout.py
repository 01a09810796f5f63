"""Which split each file of a folder belongs to, by the usual conventions for their names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import PurePosixPath

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_EVAL = "eval"  # `datasets` takes it for the test split. Beside one, it is the validation split.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "validate", "val", "dev", "devel", "development", "testa"), VALIDATION),
    **dict.fromkeys(("test", "testing", "testb", "holdout", "heldout"), TEST),
    **dict.fromkeys(("eval", "evaluation"), _EVAL),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$")  # as `push_to_hub` names them
_CODE = re.compile(r"\.(py|pyc|ipynb|sh|log)$", re.IGNORECASE)
_TABLE = re.compile(r"\.(parquet|arrow|feather|orc|csv|tsv|(nd)?jsonl?|xlsx?)(\.\w+)?$", re.IGNORECASE)
_ONLY_A_SPLIT = re.compile(r"(test|val|valid|validation)([-_.\d]|of)*\.[a-z.\d]+", re.IGNORECASE)
_PLAINLY_TRAINING = re.compile(r"(data/)?(train/.+|(\w+[._-])?train([-_.\d]|of)*(\.(?!md|rst)\w+)*)", re.IGNORECASE)
# Those that Pillow cannot open are images too, and must not be passed over in silence.
IMAGE = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|p[bgp]m|hei[cf])$", re.IGNORECASE)
SPLIT_PARTITION = re.compile(r"(data_?)?(split|set|subset|fold|partition)=.*", re.IGNORECASE)

Splits = dict[str, list[str]]  # each split's name, and the relative paths of its files


def _split_of(word: str) -> str | None:
    word = word.lower()
    return _SPLIT_OF_WORD.get(word) or _SPLIT_OF_WORD.get(re.sub(r"(set|data|dataset)$", "", word))


@lru_cache(maxsize=4096)  # a folder's name comes up for each of its files
def _splits_in(name: str) -> frozenset[str]:
    """Those that the name of one file or folder mentions. `contest` mentions none, and neither does `group=test`."""
    if "=" in name and not SPLIT_PARTITION.fullmatch(name):
        return frozenset()
    return frozenset(filter(None, map(_split_of, _WORD.findall(name))))


def names_a_split(name: str) -> bool:
    return bool(_splits_in(name))


def splits_in_role(role: str, names: Iterable[str]) -> list[str]:
    """Those among a data set's splits that can serve as `TRAIN`, `VALIDATION` or `TEST`. A plain name wins."""
    mentioned = {name: _splits_in(name) for name in names}
    has_test = {TEST} in mentioned.values()
    found = [name for name, splits in mentioned.items() if splits == {role}]
    if not found and role == (VALIDATION if has_test else TEST):
        found = [name for name, splits in mentioned.items() if splits == {_EVAL}]
    return [name for name in found if _split_of(name)] or found


def splits_by_name(files: Sequence[str], reads_images: bool) -> Splits:
    """Empty unless the files are laid out in splits. Some of them may belong to none."""
    if shards := _sharded_splits(files):
        return shards
    code = [file for file in files if _CODE.search(file)]  # `train.py` is no split
    files = [file for file in files if not _CODE.search(file)]
    parts = {file: part for file in files if (part := _deciding_part(file, reads_images))}
    splits = _grouped(parts)
    others = [file for file in files if not any(map(names_a_split, _parts(file, reads_images)))]
    if TRAIN not in splits and (rest := _rest_as_training_split(files, splits)):
        return {TRAIN: rest} | {split: own for split, own in splits.items() if own[0] not in rest}
    if len(splits) < 2:
        return {}
    if reads_images and _are_classes(splits, parts, others):
        return {}
    if others and not _belong_together(splits, parts):
        return {}
    # Among many documents, `training.md` and `testing.md` are two more.
    documents = [file for file in (*others, *code) if not (reads_images or _TABLE.search(file))]
    if len(documents) > len(parts) and not any(map(_PLAINLY_TRAINING.fullmatch, parts)):
        return {}
    return splits


def only_training_split(files: Sequence[str], reads_images: bool) -> Splits:
    """On the hub, as for `datasets`, a training split alone sets its files apart from the others."""
    own = [file for file in files if _splits_in(_deciding_part(file, reads_images) or "") == {TRAIN}]
    is_a_class = all(IMAGE.search(file) and file.count("/") == 1 for file in own)
    return {} if is_a_class else {TRAIN: own}


def single_split(files: Sequence[str]) -> Splits:
    """Where all the files are named after the same split."""
    mentioned = {split for file in files for split in _splits_in(_deciding_part(file, False) or "") or {""}}
    return {min(mentioned): list(files)} if len(mentioned) == 1 and "" not in mentioned else {}


def _sharded_splits(files: Sequence[str]) -> Splits:
    """Here a split may have any name, such as `unsupervised` or `test_matched`."""
    splits: Splits = defaultdict(list)
    for file in files:
        if shard := _SHARD.search(file):
            splits[shard[1]].append(file)
        elif _TABLE.search(file) and names_a_split(file):
            return {}
    return dict(splits) if len(splits) > 1 and any(map(names_a_split, splits)) else {}


def _parts(file: str, reads_images: bool) -> list[str]:
    """An image's own name says nothing: `train_01.jpg` may show a train."""
    parts = file.split("/")
    return parts[:-1] if reads_images and IMAGE.search(file) else parts


def _deciding_part(file: str, reads_images: bool) -> str | None:
    """The outermost, so that `test/train/1.jpg` is a test image of a train."""
    return next(filter(names_a_split, _parts(file, reads_images)), None)


def _grouped(parts: dict[str, str]) -> Splits:
    mentioned = {part: _splits_in(part) for part in set(parts.values())}
    # In `blood_test_train.csv` and `blood_test_test.csv`, the word that both have is the subject.
    subject = frozenset.intersection(*mentioned.values()) if len(mentioned) > 1 else frozenset()
    splits: Splits = defaultdict(list)
    for file, part in parts.items():
        if len(own := mentioned[part] - subject or mentioned[part]) == 1:
            splits[min(own)].append(file)
    return dict(splits)


def _rest_as_training_split(files: Sequence[str], splits: Splits) -> list[str]:
    """For `data.csv` beside `test.csv` or `data_test.csv`. Only the plainest names count."""
    held_out = {file for own in splits.values() for file in own}
    rest = [file for file in files if file not in held_out]
    stems = set(map(_remainder, rest)) - {()}
    are_plain = all(
        _TABLE.search(file) and (_ONLY_A_SPLIT.fullmatch(file) or _remainder(file) in stems) for file in held_out
    )
    has_opposite = any("invalid" in file.lower() for file in rest)
    return rest if held_out and are_plain and not has_opposite and all(map(_TABLE.search, rest)) else []


def _are_classes(splits: Splits, parts: dict[str, str], others: Sequence[str]) -> bool:
    """Whether `train/1.jpg` and `test tube/2.jpg` lie beside `bus/3.jpg`."""
    in_splits = [file for own in splits.values() for file in own]
    are_flat = all(IMAGE.search(file) and file == f"{parts[file]}/{PurePosixPath(file).name}" for file in in_splits)
    return are_flat and any(IMAGE.search(file) and "/" in file for file in others)


def _remainder(part: str) -> tuple[str, ...]:
    """A name without its split, numbers and extensions: `x` for `x_train-01.csv`."""
    words = _WORD.findall(part.partition(".")[0])
    return tuple(word.lower() for word in words if not _split_of(word) and word != "of")


def _belong_together(splits: Splits, parts: dict[str, str]) -> bool:
    """`x_train` and `x_test` do. `the_great_train_robbery` and `the_turing_test` do not."""
    remainders = [{_remainder(part) for part in {parts[file] for file in own}} for own in splits.values()]
    everything = set.union(*remainders)
    return () in everything or len(everything) < sum(map(len, remainders))
