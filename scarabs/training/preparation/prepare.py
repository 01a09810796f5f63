"""From raw sources to a cache of encoded rows, which is named by everything that produced it."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NamedTuple

import scarabs
from scarabs.core import checksums
from scarabs.core.errors import InputError, not_shared
from scarabs.core.hashing import fingerprint
from scarabs.core.job import SPLITS, Job
from scarabs.core.storage import Place
from scarabs.core.task_registry import new_task
from scarabs.data.cache import DamagedCache, Part, Split, write_part
from scarabs.data.cutting import cut_ahead
from scarabs.data.formats.file import File
from scarabs.data.holdout import LatestHoldout
from scarabs.data.small_files import joined
from scarabs.data.source import Source, every_input, every_source
from scarabs.data.splits import TOO_FEW_ROWS, Mapper, Numbered, Share, divide, numbered_runs
from scarabs.training.preparation.origin import Origin
from scarabs.training.preparation.sample import save_sample
from scarabs.training.tasks.abilities import EncodesByShare, LooksUp, Refits, WritesExamples
from scarabs.training.tasks.encoder import Encoder, Findings, tally_of
from scarabs.training.tasks.loading import load_task
from scarabs.training.tasks.task import Task

FORMAT_VERSION = 2
MANIFEST, PREPROCESSING = "manifest.json", "preprocessing"
_SCRATCH = "scratch"  # what the passes hand each other, until the rows are written
_FROZEN = {"grow_vocabulary": False, "retire_after": None}
# Workers check every batch as they read it. Up to this size a local cache is also checked whole before it is used.
_CHECKED_AHEAD_BYTES = 1 << 30


@dataclass(frozen=True)
class Account:
    """What became of the input."""

    rows: dict[str, int] = field(default_factory=dict)  # of data.train: read, trained_on, held_out and skipped
    columns: dict[str, list[str]] = field(default_factory=dict)  # used and not_used
    latest_by: str | None = None  # the column whose latest rows are held out
    has_untimed_rows: bool = False


@dataclass(frozen=True)
class Prepared:
    folder: Place
    splits: dict[str, Split]
    findings: Findings
    identity: dict[str, str]  # digests of the content: the same for files that were only moved or touched
    account: Account = field(default_factory=Account)
    private_files: Sequence[str] = ()  # in `folder`: those that lie beside a model, and never in it

    @property
    def preprocessing(self) -> Place:
        """The files that go into every model folder."""
        return self.folder / PREPROCESSING

    def task(self) -> Task:
        try:
            return load_task(self.preprocessing)
        except InputError:
            if damaged := checksums.damaged_file(self.folder):
                raise DamagedCache(damaged) from None
            raise

    def discard(self) -> None:
        """The next command then prepares the rows anew."""
        (self.folder / MANIFEST).remove()


def cache_key(job: Job, sources: dict[str, list[Source]], origin: Origin | None, *more: Any) -> str:
    settings = {key: value for key, value in job.to_dict()["data"].items() if key not in (*SPLITS, "cache_dir")}
    task = new_task(job.task)
    of_objective = task.objective.cache_settings(job)
    settings["model"] = of_objective if origin else [task.model_source.cache_settings(job), of_objective]
    settings["code"], settings["other files"] = job.needs_code, task.encoder.other_stamps(job)
    side_tables = [[source.stamp() for source in table] for table in sources["train"][0].additions.tables]
    settings["join"] = [[join.model_dump(mode="json") for join in job.data.join], side_tables]
    stamps = {split: [task.encoder.stamp(job, source) for source in opened] for split, opened in sources.items()}
    samples = job.data.keep_negatives < 1 or job.data.negatives
    seed = job.seed if (job.data.holds_out and not job.data.split_by) or samples else None
    earlier = origin and origin.task.identity()
    # A README beside the files may name their classes, and no stamp covers it.
    settings["classes"] = [repr(source.class_columns) for source in every_source(sources) if source.class_columns]
    return fingerprint([FORMAT_VERSION, scarabs.__version__, job.task, settings, stamps, seed, earlier, *more])


def find_prepared(job: Job, cache: Place, key: str) -> Prepared | None:
    """An earlier preparation with this key, if it is finished and undamaged."""
    if not cache.is_folder():
        return None
    for folder in cache.children():
        if folder.name.startswith(f"{key}-"):
            with suppress(OSError, InputError, DamagedCache):
                return _checked(job, folder)
    return None


def _checked(job: Job, folder: Place) -> Prepared:
    manifest = checksums.read_record(folder / MANIFEST, FORMAT_VERSION)
    if not manifest or not (folder / checksums.CHECKSUMS_FILE).exists() or checksums.damaged_file(folder):
        raise DamagedCache(folder)
    prepared, sizes = _open(job, load_task(folder / PREPROCESSING), folder, manifest), folder.sizes()
    parts = [Part(**part) for listed in manifest["parts"].values() for part in listed]
    if any(sizes.get(part.file) != part.size for part in parts):
        raise DamagedCache(folder)
    if folder.is_local and sum(sizes.values()) <= _CHECKED_AHEAD_BYTES:
        Split(folder, parts).verify()
    return prepared


@contextmanager
def unchanged(sources: dict[str, list[Source]]) -> Iterator[None]:
    """Refuse files that change between two passes over them, even where that has caused some other error."""
    files = [source for source in every_input(sources) if isinstance(source, File)]
    stamps = [file.stamp() for file in files]

    def check() -> None:
        for file, stamp in zip(files, stamps, strict=True):
            if not file.place.exists() or file.stamp() != stamp:
                raise InputError(
                    f"{file.name} changed while it was being read. Wait until it is written, or train on a copy."
                ) from None

    try:
        yield
    except Exception:
        check()
        raise
    check()


def prepare(
    job: Job,
    sources: dict[str, list[Source]],
    origin: Origin | None,
    cache: Place,
    key: str,
    mapper: Mapper,
    stored: Task | None = None,
    validated: Task | None = None,
) -> Prepared:
    """With `stored` preprocessing, nothing is fitted. After a `validated` run, the held-out rows are learnt too."""
    # A folder of its own, since jobs that share a cache may prepare the same data at once.
    folder, encoder = cache / f"{key}-{uuid.uuid4().hex[:8]}", new_task(job.task).encoder
    try:
        with unchanged(sources), cut_ahead(every_input(sources), folder / _SCRATCH, mapper):
            sampler, learns_held_out = encoder.sampler(job), validated is not None
            parses_once = (stored or (origin.task if origin else new_task(job.task))).encoder.parses_once(job)
            shares: Sequence[Share] = divide(
                job, sources, mapper, sampler, encoder.share_rows, learns_held_out, folder / _SCRATCH, parses_once
            )
            shares, said = _looked_up(job, sources, origin, shares, folder, mapper, stored)
            task, findings = _fitted(job, sources, origin, shares, mapper, stored)
            findings.notes.extend(said.notes)
            findings.warnings.extend(said.warnings)
            manifest = _write_rows(job, task, findings, shares, mapper, folder, validated)
        checksums.write_record(folder / MANIFEST, {"format_version": FORMAT_VERSION, **manifest})
        return _open(job, task, folder, manifest)
    except BaseException:
        folder.remove()
        raise


def _looked_up(
    job: Job,
    sources: dict[str, list[Source]],
    origin: Origin | None,
    shares: Sequence[Share],
    folder: Place,
    mapper: Mapper,
    stored: Task | None,
) -> tuple[Sequence[Share], Findings]:
    encoder = (stored or (origin.task if origin else new_task(job.task).for_job(job))).encoder
    if not isinstance(encoder, LooksUp):
        return shares, Findings()
    is_stored = bool(stored or (origin and origin.stands_in_for))  # the run's own checkpoint has its store
    return encoder.look_up(job, sources["train"], shares, folder, mapper, is_stored)


def _fitted(
    job: Job,
    sources: dict[str, list[Source]],
    origin: Origin | None,
    shares: Sequence[Share],
    mapper: Mapper,
    stored: Task | None,
) -> tuple[Task, Findings]:
    training = [share for share in shares if share.split == "train"]
    earlier = stored or (origin.task if origin else None)
    if earlier:
        task, findings = earlier.with_events(shares[0].events), Findings()
    else:
        task, findings = new_task(job.task).fit(job, training, mapper)
    if origin and not stored and isinstance(task.encoder, Refits):
        has_grown = origin.stands_in_for is not None
        task.encoder.refit(job.updated(data=_FROZEN) if has_grown else job, training, mapper, findings)
    elif earlier:
        findings.add_columns({"Preprocessing": "As in the run's checkpoint"})
    encoder, first = task.encoder, sources["train"][0]
    task.model_source.needs_code = origin.task.model_source.needs_code if origin else job.needs_code
    encoder.skips_bad_rows = job.data.skip_bad_rows
    encoder.decimal = job.data.decimal or first.decimal or (origin.task.encoder.decimal if origin else None)
    encoder.file_columns, encoder.had_header = first.columns[: len(first.header)], first.has_header
    for opened in sources.values():
        encoder.check_sources(opened, labelled=True)
    return task, findings


class _Written(NamedTuple):
    """What one run of shares gave."""

    parts: list[tuple[str, Part]]
    tallies: dict[str, Counter[str]]  # the task's own, for each split
    rows: Counter[str]


def _encode(encoder_for: Callable[[int], Encoder], folder: Place, run: Sequence[Numbered]) -> _Written:
    number, first = run[0]
    encoder = encoder_for(number)
    written = _Written([], defaultdict(Counter), Counter())
    chunks = (
        (split, part)
        for _, share in run
        for split, whole in share.chunks(encoder.labelled_columns(share.piece.source), written.rows)
        for part in whole.cut(encoder.share_rows)
    )
    for index, (split, chunk) in enumerate(joined(chunks) if len(run) > 1 else chunks):
        table = encoder.encode(chunk, "train" if split == "train" else "score")
        written.tallies[split].update(tally := tally_of(table))
        skipped = int(tally.get("rows_skipped", 0))
        written.rows.update({split: len(chunk) - skipped, "skipped": skipped})
        if len(table):
            file, rows = f"{split}-{number:05d}-{index:03d}.rows", table.replace_schema_metadata()
            written.parts.append((split, write_part(folder, file, rows, first.piece.source.entry)))
    return written


def _write_rows(
    job: Job,
    task: Task,
    findings: Findings,
    shares: Sequence[Share],
    mapper: Mapper,
    folder: Place,
    validated: Task | None,
) -> dict[str, Any]:
    """Fill the folder, and give its manifest."""
    parts: dict[str, list[dict[str, Any]]] = defaultdict(list)
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    encoder, rows, first_shares = task.encoder, Counter[str](), dict[str, list[Share]]()
    by_share = encoder.by_share(shares, mapper) if isinstance(encoder, EncodesByShare) else None
    runs = numbered_runs(shares) if encoder.joins_chunks and not by_share else [[one] for one in enumerate(shares)]
    encoded = mapper(partial(_encode, by_share or (lambda _: encoder), folder), runs)
    for run, written in zip(runs, encoded, strict=True):
        own = [share for _, share in run]
        for split, tally in written.tallies.items():
            tallies[split].update(tally)
        for split, part in written.parts:
            parts[split].append(asdict(part))
            first_shares.setdefault(split, own)
        if written.rows["train"] and isinstance(encoder, WritesExamples):
            first_shares.setdefault("train", own)
        if own[0].split == "train":
            rows.update(written.rows)
    encoder.review_tallies(tallies, findings)
    if rows["train"] and isinstance(encoder, WritesExamples):
        parts["train"] = list(map(asdict, encoder.write_examples(folder, mapper, findings)))
    if validated and isinstance(encoder, Refits):
        encoder.adopt_validation(validated.encoder)
    if job.data.holds_out and not parts.keys() >= {"train", "valid"}:
        raise InputError(TOO_FEW_ROWS)
    if empty := [split for split in SPLITS if getattr(job.data, split) is not None and split not in parts]:
        raise InputError(f"data.{empty[0]} has no row that this task can use. Check its content.")
    part_files = {part["file"] for listed in parts.values() for part in listed}
    if part_files - folder.sizes().keys():
        raise not_shared(folder.parent, "A node that joined the cluster")
    task.save(folder / PREPROCESSING)
    task.save_private_files(folder)
    scored = "valid" if "valid" in parts else "train"
    save_sample(encoder, first_shares[scored], scored, folder)
    (folder / _SCRATCH).remove()
    checksums.write_checksums(folder, sorted(folder.sizes().keys() - part_files))
    return {
        "parts": parts,
        "findings": asdict(findings),
        "preprocessing": task.identity(),
        "account": asdict(_account(encoder, shares, rows)),
    }


def _account(encoder: Encoder, shares: Sequence[Share], counted: Counter[str]) -> Account:
    training = {id(share.piece.source): share.piece.source for share in shares if share.split == "train"}
    unlabelled = sum(source.unlabelled_rows for source in training.values())
    rows = {
        "read": counted["read"] + unlabelled,
        "trained_on": counted["train"],
        "held_out": counted["valid"],
        "skipped": counted["skipped"] + counted["left out"] + unlabelled,
    }
    sources = {id(share.piece.source): share.piece.source for share in shares}.values()
    used = dict.fromkeys(name for source in sources for name in encoder.labelled_columns(source))
    latest = shares[0].holdout if isinstance(shares[0].holdout, LatestHoldout) else None
    used |= {latest.column: None} if latest else {}
    unused = dict.fromkeys(name for source in sources for name in source.columns if name not in used)
    columns = {"used": list(used), "not_used": list(unused)}
    return Account(rows, columns, latest.column if latest else None, bool(latest and latest.has_gaps))


def _open(job: Job, task: Task, folder: Place, manifest: dict[str, Any]) -> Prepared:
    parts = manifest["parts"]
    splits = {name: Split(folder, [Part(**part) for part in parts[name]]) for name in SPLITS if name in parts}
    splits = {name: task.encoder.view(split, job if name == "train" else None) for name, split in splits.items()}
    identity = {"preprocessing": manifest["preprocessing"], **{name: split.digest for name, split in splits.items()}}
    findings, account = Findings(**manifest["findings"]), Account(**manifest["account"])
    return Prepared(folder, splits, findings, identity, account, task.private_files())
