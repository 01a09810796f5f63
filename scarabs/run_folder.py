"""A run's folder: what lies where, who may write to it, and whether a job continues the run in it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from scarabs.errors import InputError, check_version, quoted
from scarabs.job import SPLITS, Job
from scarabs.job_file import job_text, parse_job_text
from scarabs.lock import locked
from scarabs.result import Result
from scarabs.settings.base import flatten
from scarabs.storage import Place, is_partial, refuse_file_as_folder

FORMAT_VERSION = 1
PREPROCESSING_FILE = "preprocessing.json"  # written last and removed first, so it marks a model as whole
CARD_FILE, CARD_SIGNATURE = "README.md", "<!-- Written by scarabs. Remove this line to keep your own changes. -->"
STATE_FILE = "state.json"
REPORT_SIGNATURE = '<meta name="generator" content="scarabs">'
OPTIMIZER_FILE = "optimizer.safetensors"
# Keys that may differ when a run continues. The data is compared by its content, not by its paths.
_MAY_CHANGE = re.compile(
    r"output_dir|overwrite|cluster\..*|data\.(train|valid|test|cache_dir|format|delimiter|encoding|decimal|quotes)"
    r"|train\.(epochs|max_steps|micro_batch_size|engine|log_every|eval_every|save_every|keep_checkpoints)"
    r"|train\.(gradient_checkpointing|zero_stage|offload|deepspeed(\..*)?)|model\.trust_remote_code"
    r"|tune(\..*)?|code|train\.(callbacks|metrics|report|mlflow)"
)
TOKENIZER_FILE = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|(target_)?vocab)\.json|chat_template\.jinja"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(source|target)\.spm"
)
_MODEL_FILE = re.compile(
    r"(adapter_|generation_|preprocessor_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors.*"
    rf"|preprocessing\.json|(catalogue|choices|vocabularies/\d+)\.parquet|{TOKENIZER_FILE.pattern}"
)
_ADDED_KEYS = {
    *(f"data.{key}" for key in ("prefix", "max_target_length", "beams", "image_size", "augment", "skip_bad_rows")),
    *("data.header_line", "data.day_first", "data.partitions"),
    *("model.two_towers", "model.pooling", "train.loss", "train.class_weights", "train.label_smoothing"),
}
_CACHE_ENTRY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}")


def defining_keys(job: Job) -> dict[str, Any]:
    """The settings that make a job this job and no other."""
    keys = job.to_dict()
    keys["data"] = {key: value for key, value in keys["data"].items() if key not in SPLITS}
    if job.starts_from_folder:  # compared by content too
        keys["model"]["name"] = "a trained model"
    return {key: value for key, value in flatten(keys).items() if not _MAY_CHANGE.fullmatch(key)}


def naming_keys(job: Job) -> dict[str, Any]:
    """Those that name a folder. A key that is added later counts only when it is set, so that old runs are found."""
    keys = defining_keys(job)
    return {key: value for key, value in keys.items() if key not in _ADDED_KEYS or not _is_unset(key, value)}


def _is_unset(key: str, value: Any) -> bool:
    return value in (None, "") or (key == "data.skip_bad_rows" and not value)


class RunFolder:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.model, self.checkpoints, self.cache = place / "model", place / "checkpoints", place / "cache"
        self.job, self.record, self.result = place / "job.yaml", place / "run.json", place / "result.json"
        self.metrics, self.tensorboard = place / "metrics.jsonl", place / "tensorboard"
        self.ray_log, self.report = place / "ray.log", place / "report.html"

    def __str__(self) -> str:
        return str(self.place)

    @contextmanager
    def claimed(self, check: Callable[[], None] | None = None) -> Iterator[None]:
        """Hold the folder for one run. If the run is refused, no new folder is left behind."""
        refuse_file_as_folder(self.place, "output_dir")
        with ExitStack() as stack:
            created, place = [], self.place
            while place.is_local and not place.exists():
                created.append(place)
                place = place.parent
            for folder in [*reversed(created), self.cache]:
                stack.callback(_remove_if_empty, folder)
            try:
                self.place.make_folder()
            except OSError as error:
                raise InputError(f"Cannot create {self}: {error.strerror}. Choose another output_dir.") from None
            if self.place.is_local and not os.access(self.place.path, os.W_OK):
                raise InputError(f"Cannot write to {self}: permission denied. Choose another output_dir.")
            stack.enter_context(locked(self.place))
            (check or self._refuse_foreign_files)()
            yield

    def _refuse_foreign_files(self) -> None:
        has_our_job = self.job.exists() and self.job.read_bytes().startswith(b"format_version:")
        is_ours = self.record.exists() and (self.run_id() or has_our_job)
        for place in () if is_ours else (self.record, self.job, *self._outputs()):
            if place.exists():
                raise InputError(
                    f"{self} already holds {quoted(place.name)}, which is not from a scarabs run and would be "
                    "replaced. Choose another output_dir."
                )

    def _outputs(self) -> list[Place]:
        return [self.result, self.model, self.checkpoints, self.metrics, self.tensorboard, self.ray_log]

    def checkpoint(self, step: int) -> Place:
        return self.checkpoints / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", place.name) for place in self.checkpoints.children())
        return sorted(int(name[1]) for name in names if name)

    def earlier_run(self) -> dict[str, Any] | None:
        """The record of the run in this folder, if it has saved anything that could be lost."""
        if not self.record.exists() or not (self.checkpoint_steps() or self.has_model()):
            return None
        try:
            record = self.record.read_json()
            check_version(record["format_version"], FORMAT_VERSION, self.record)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.record} is damaged. Restore it, or start again with overwrite=true.") from None
        return record

    def first_reading(self, job: Job) -> dict[str, Any]:
        """Keys of `data` that keep a run as it began, if that was before partitions and local dates were read."""
        earlier = None if job.overwrite or job.data.partitions else self.earlier_run()
        if not earlier or earlier["job"].get("data.partitions", False) is not False or not self.job.exists():
            return {}
        began = parse_job_text(self.job.read_bytes(), self.job)["data"]
        features = {name: kind for name, kind in began["features"].items() if kind["kind"] in ("category", "timestamp")}
        features = {} if job.starts_from_folder else features
        return {"partitions": False, "features": features | job.to_dict()["data"]["features"]}

    def run_id(self) -> str | None:
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            record = self.record.read_json()
            return record["format_version"] and record["run_id"]
        return None

    def refuse_other_job(self, earlier: dict[str, Any], keys: dict[str, Any], identity: dict[str, str]) -> None:
        """Compare as far as `keys` and `identity` go. A key that one release lacks says nothing."""
        before, content = earlier["job"], earlier["content"]
        changes = [
            f"{key} was {quoted(before[key])} and is now {quoted(value)}"
            for key, value in keys.items()
            if key in before and before[key] != value
        ]
        # Other settings make another encoding too, so the content is blamed only if no stated one explains it.
        stated = [change for change in changes if not change.startswith("data.features.")]
        if identity and not any(change.startswith(("data.", "seed", "model.name")) for change in stated):
            differing = [key for key in {**content, **identity} if content.get(key) != identity.get(key)]
            splits = ["train"] if "preprocessing" in differing else [key for key in differing if key in SPLITS]
            if "origin" in differing:
                changes.insert(0, "the model that model.name names has changed")
            elif splits:
                named = " and ".join(f"data.{split}" for split in splits)
                changes.insert(0, f"the rows of {named}, or their encoding, have changed")
        if changes:
            more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
            raise InputError(
                f"{self} holds a different job: {'; '.join(changes[:3])}{more}. Choose another output_dir, or "
                "pass overwrite=true to replace it."
            )

    def finished_result(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, ValueError):
            return self.result.read_json() if self.has_model() else None
        return None

    def clear(self) -> None:
        """Remove an earlier run, and leave whatever else the user keeps here."""
        self.result.remove()
        # Newest first, so that an interrupted clearing leaves a run that can still continue.
        for step in reversed(self.checkpoint_steps()):
            self.remove_checkpoint(step)
        self.clear_model()
        self.metrics.remove()
        if self.may_write_report():
            self.report.remove()
        self.ray_log.remove()
        for place in self.tensorboard.children():
            if place.name.startswith("events.out.tfevents."):
                place.remove()

    def clear_model(self) -> None:
        own = [self.model / name for name in self.model.sizes() if _MODEL_FILE.fullmatch(name)]
        own += [self.model / CARD_FILE] * self.may_write_card()
        for place in (self.model / PREPROCESSING_FILE, *own):
            place.remove()
        if not self.model.sizes():
            self.model.remove()

    def may_write_card(self) -> bool:
        """Earlier releases wrote neither a card nor a report, so a file of that name may be the user's."""
        card = self.model / CARD_FILE
        return not card.exists() or CARD_SIGNATURE.encode() in card.read_bytes()

    def may_write_report(self) -> bool:
        return not self.report.exists() or REPORT_SIGNATURE.encode() in self.report.read_bytes()[:500]

    def has_model(self) -> bool:
        return (self.model / PREPROCESSING_FILE).exists()

    def remove_checkpoint(self, step: int) -> None:
        self.checkpoint(step).withdraw(last=STATE_FILE)

    def tidy(self, cache_in_use: Place) -> None:
        """Remove what a killed run left half-written, and data that was prepared for an earlier job."""
        for place in (*self.place.children(), *self.checkpoints.children(), *self.model.children()):
            if is_partial(place.name):
                place.remove()
        for place in self.cache.children():
            if _CACHE_ENTRY.fullmatch(place.name) and place.path != cache_in_use.path:
                place.remove()

    def write_job(self, job: Job, identity: dict[str, str], total_steps: int, run_id: str) -> None:
        record = {"run_id": run_id, "job": defining_keys(job), "content": identity, "total_steps": total_steps}
        self.record.write_json({"format_version": FORMAT_VERSION, **record})
        self.job.write_bytes(job_text(job).encode())

    def to_result(self, report: dict[str, Any]) -> Result:
        names = ("steps", "best_step", "resumed_from_step", "train_seconds", "examples_per_second")
        metrics: dict[str, Any] = {split: report[split] for split in ("valid", "test") if split in report}
        figures = {name: report[name] for name in names}
        return Result(str(self), str(self.model), metrics, **figures, skipped_rows=report.get("skipped_rows", {}))


def _remove_if_empty(folder: Place) -> None:
    if folder.is_local:
        with suppress(OSError):
            os.rmdir(folder.path)
