"""From raw sources to a cache of encoded rows, which is named by everything that produced it."""

import uuid
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import scarabs
from scarabs.data.cache import Part, Split, write_part
from scarabs.data.source import Source
from scarabs.data.splits import TOO_FEW_ROWS, Mapper, Share, divide
from scarabs.errors import InputError, not_shared
from scarabs.hashing import fingerprint
from scarabs.job import SPLITS, Job
from scarabs.storage import Place
from scarabs.tasks.base import Findings, Task, tally_of
from scarabs.tasks.loading import load_task, task_class
from scarabs.tasks.origin import Origin

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_FROZEN = {"grow_vocabulary": False, "retire_after": None}
_PREPROCESSING = "preprocessing"


@dataclass(frozen=True)
class Prepared:
    folder: Place
    splits: dict[str, Split]
    findings: Findings
    identity: dict[str, str]  # digests of the content: the same for files that were only moved or touched

    @property
    def preprocessing(self) -> Place:
        """The files that go into every model folder."""
        return self.folder / _PREPROCESSING

    def task(self) -> Task:
        return load_task(self.preprocessing)


def cache_key(job: Job, sources: dict[str, list[Source]], origin: Origin | None) -> str:
    settings = {key: value for key, value in job.to_dict()["data"].items() if key not in (*SPLITS, "cache_dir")}
    kind = task_class(job.task)
    settings |= {"task": kind.preparation_settings(job, origin), "code": job.needs_code}
    stamps = {split: [kind.stamp(job, source) for source in opened] for split, opened in sources.items()}
    seed = job.seed if (job.data.holds_out and not job.data.split_by) or job.data.keep_negatives < 1 else None
    return fingerprint(
        [FORMAT_VERSION, scarabs.__version__, job.task, settings, stamps, seed, origin and origin.task.identity()]
    )


def find_prepared(job: Job, cache: Place, key: str) -> Prepared | None:
    """An earlier preparation with this key, if it is finished and undamaged."""
    for folder in cache.children() if cache.is_folder() else ():
        if folder.name.startswith(f"{key}-"):
            try:
                manifest = (folder / _MANIFEST).read_json()
                task, sizes = load_task(folder / _PREPROCESSING), folder.sizes()
                prepared = _open(job, task, folder, manifest)
                parts = [part for split in prepared.splits.values() for part in split.parts]
                whole = all(sizes.get(part.file) == part.size for part in parts)
                if whole and task.identity() == manifest["preprocessing"]:
                    return prepared
            except (OSError, ValueError, KeyError):
                continue
    return None


def prepare(
    job: Job, sources: dict[str, list[Source]], origin: Origin | None, cache: Place, key: str, mapper: Mapper
) -> Prepared:
    kind = task_class(job.task)
    shares = divide(job, sources, mapper, kind.sampler(job), kind.share_rows)
    training = [share for share in shares if share.split == "train"]
    fit = origin.task.refit if origin else kind.fit
    has_grown = origin and origin.stands_in_for
    task, findings = fit(job.updated(data=_FROZEN) if has_grown else job, training, mapper)
    task = task.with_options({"skip_bad_rows": job.data.skip_bad_rows})
    first, task.needs_code = sources["train"][0], origin.task.needs_code if origin else job.needs_code
    task.decimal = job.data.decimal or first.decimal or (origin.task.decimal if origin else None)
    task.file_columns, task.had_header = first.columns[: len(first.header)], first.has_header
    for opened in sources.values():
        task.check_sources(opened, labelled=True)
    # A folder of its own, since jobs that share a cache may prepare the same data at once.
    folder = cache / f"{key}-{uuid.uuid4().hex[:8]}"
    try:
        parts: dict[str, list[dict[str, Any]]] = defaultdict(list)
        tallies: dict[str, Counter[str]] = defaultdict(Counter)
        for written in mapper(partial(_encode, task, folder), list(enumerate(shares))):
            for split, part, tally in written:
                tallies[split].update(tally)
                if part:
                    parts[split].append(asdict(part))
        task.conclude(tallies, findings)
        if job.data.holds_out and not parts.keys() >= {"train", "valid"}:
            raise InputError(TOO_FEW_ROWS)
        if empty := [split for split in sources if split not in parts]:
            raise InputError(f"data.{empty[0]} has no row that this task can use. Check its content.")
        if {part["file"] for written in parts.values() for part in written} - folder.sizes().keys():
            raise not_shared(cache, "A node that joined the cluster")
        task.save(folder / _PREPROCESSING)
        manifest = {"parts": parts, "findings": asdict(findings), "preprocessing": task.identity()}
        (folder / _MANIFEST).write_json({"format_version": FORMAT_VERSION, **manifest})
        return _open(job, task, folder, manifest)
    except BaseException:
        folder.remove()
        raise


def _encode(task: Task, folder: Place, numbered: tuple[int, Share]) -> list[tuple[str, Part | None, dict[str, Any]]]:
    number, share = numbered
    written = []
    chunks = share.chunks(task.labelled_columns(share.piece.source))
    parts = ((split, part) for split, whole in chunks for part in whole.cut(task.share_rows))
    for index, (split, chunk) in enumerate(parts):
        table = task.encode_chunk(chunk, "train" if split == "train" else "score")
        file, rows = f"{split}-{number:05d}-{index:03d}.rows", table.replace_schema_metadata()
        written.append(
            (split, write_part(folder, file, rows, share.piece.source.entry) if len(rows) else None, tally_of(table))
        )
    return written


def _open(job: Job, task: Task, folder: Place, manifest: dict[str, Any]) -> Prepared:
    parts = manifest["parts"]
    splits = {name: Split(folder, [Part(**part) for part in parts[name]]) for name in SPLITS if name in parts}
    splits = {name: task.view(split, job if name == "train" else None) for name, split in splits.items()}
    identity = {"preprocessing": manifest["preprocessing"], **{name: split.digest for name, split in splits.items()}}
    return Prepared(folder, splits, Findings(**manifest["findings"]), identity)
