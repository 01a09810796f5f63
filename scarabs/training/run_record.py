"""What makes a job this job and no other, and `run.json`, by which a later command knows the run in a folder."""

import re
from dataclasses import dataclass, field
from typing import Any

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import SPLITS, Job
from scarabs.core.location import as_location
from scarabs.core.settings.base import flatten
from scarabs.core.settings.keys import keys_in
from scarabs.core.task_registry import TABULAR_TASKS

# A run's default folder is named by a hash of its keys. These count even at their defaults, as they did in 0.2.0. Any
# other counts only once it is set, so a new key renames no folder. Never add to this list.
_HASHED_AT_THEIR_DEFAULTS = re.compile(
    r"task|seed|model\.(name|config|tokenizer|chat_template|add_tokens|lora)"
    r"|model\.lora\.(rank|alpha|dropout|targets)|model\.tokenizer\.(vocab_size|special_tokens|sample_mb)"
    r"|data\.(column_names|top_k|exclude_history|labels|label_kinds|weight|group_by|keep_negatives|columns|mix|ignore)"
    r"|data\.(user_features|item_features|max_length|min_count|valid_fraction|split_by|grow_vocabulary|retire_after)"
    r"|data\.features(\..*\.(bins|keep|kind|parts|pooling))?"
    r"|train\.(batch_size|optimizer|learning_rate|betas|momentum|weight_decay|max_grad_norm|schedule|warmup_steps)"
    r"|train\.(plateau_factor|plateau_patience|early_stopping|min_gain|metric|label_weights|embedding_l2)"
    r"|train\.(embedding_update|id_dropout|precision|beta)",
    re.DOTALL,
)
# These were the defaults of 0.2.0, where a folder's name and a sweep's ledger could not tell them from unset keys.
_UNSET_AS = {"train.optimizer": "adamw", "train.weight_decay": 0.0}


class OtherJob(InputError):
    """The folder holds the run of another job."""


def defining_keys(job: Job) -> dict[str, Any]:
    """The settings that make a job this job and no other."""
    keys = job.to_dict()
    keys["data"] = {key: value for key, value in keys["data"].items() if key not in SPLITS}
    keys["data"]["join"] = [join.model_dump(mode="json", exclude_defaults=True) for join in job.data.join]
    if job.starts_from_folder:  # compared by content too
        keys["model"]["name"] = "a trained model"
    changeable = tuple(f"{name}." for name, key in keys_in(Job).items() if key.may_change)
    return {key: value for key, value in flatten(keys).items() if not f"{key}.".startswith(changeable)}


def stated_keys(job: Job) -> dict[str, Any]:
    """The defining keys of a job whose defaults are not filled in, as every release spells them."""
    keys = defining_keys(job)
    return keys | {key: value for key, value in _UNSET_AS.items() if keys[key] in (None, "auto")}


def naming_keys(job: Job) -> dict[str, Any]:
    """Those that name a run's default folder."""
    stated = flatten(job.model_dump(mode="json", exclude_defaults=True, exclude={"data": set(SPLITS), "tune": True}))
    keys = {"data.past": True} | stated_keys(job)  # which has that key only where it is unset
    return {key: value for key, value in keys.items() if key in stated or _HASHED_AT_THEIR_DEFAULTS.fullmatch(key)}


@dataclass(frozen=True)
class Record:
    run_id: str
    job: dict[str, Any]  # its `defining_keys`, with every default filled in
    content: dict[str, str]  # digests of the data, the preprocessing and the earlier model
    total_steps: int
    release: str | None = None  # of scarabs, when the run began. 0.2.0 did not note it
    # Until a run that began with overwrite=true has finished: a digest of the user's code, and whether the folder's
    # model is still that of the run before.
    overwrites_with: str | None = None
    keeps_older_model: bool = False
    data_commits: dict[str, str] = field(default_factory=dict)  # of data sets on the hub, by the job's names for them

    def refuse_other_job(self, folder: object, keys: dict[str, Any], identity: dict[str, str]) -> None:
        """Compare as far as `keys` and `identity` go. A key that one release lacks says nothing."""
        # 0.2.0 stored a model's location with its secrets.
        before = {key: as_location(value) if key.startswith("model.") else value for key, value in self.job.items()}
        before |= {"data.split_by": self.job.get("data.split_by") or None}
        keys = keys | ({"data.split_by": None} if keys.get("data.split_by") is False else {})
        changes = [
            f"{key} was {quoted(before[key])} and is now {quoted(value)}"
            for key, value in keys.items()
            if key in before and before[key] != value
        ]
        # Other settings make another encoding too, so the content is blamed only if no stated one explains it.
        stated = [change for change in changes if not change.startswith("data.features.")]
        if identity and not any(change.startswith(("data.", "seed", "model.name")) for change in stated):
            differing = [key for key in {**self.content, **identity} if self.content.get(key) != identity.get(key)]
            splits = ["train"] if "preprocessing" in differing else [key for key in differing if key in SPLITS]
            if "origin" in differing:
                changes.insert(0, "the model that model.name names has changed")
            elif models := [key for key in differing if "." in key]:
                changes.insert(0, f"the model that {models[0]} names has changed")
            elif splits:
                named = " and ".join(f"data.{split}" for split in splits)
                if keys.get("data.join") or "data.past.history" in keys:  # all of them are in the store
                    named = "the events or the side tables"
                changes.insert(0, f"the rows of {named}, or their encoding, have changed")
        if changes:
            more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
            raise OtherJob(
                f"{folder} holds a different job: {'; '.join(changes[:3])}{more}. Choose another output_dir, or "
                "pass overwrite=true to replace it."
            )


def with_stored_split(job: Job, stored: dict[str, Any]) -> Job:
    """A run from before `data.max_valid_rows` had no limit, and goes on with the rows that it held out."""
    had_no_limit = stored.get("data.max_valid_rows", False) is False
    if had_no_limit and job.data.holds_out and job.data.max_valid_rows is None:
        return job.updated(data={"max_valid_rows": False})
    return job


def with_first_default_model(job: Job) -> Job:
    """In 0.2.0 that was DeepFM, for every task on a table's labels."""
    return job.updated(model={"name": "deepfm"}) if job.task in TABULAR_TASKS and not job.model.name else job


def with_stored_optimizer(job: Job, stored: dict[str, Any]) -> Job:
    """That of the built-in Llama depends on DeepSpeed's keys, which may change when a run continues."""
    if job.model.name or {job.task, stored.get("task", job.task)} != {"pretrain"}:
        return job
    return job.updated(train=job.train.unset_among({"optimizer": stored.get("train.optimizer", "adamw")}))


def with_stored_defaults(job: Job, stored: dict[str, Any]) -> Job:
    """The job with whatever it leaves open as an earlier release chose it. `stored` holds that run's defining keys."""
    train = {key.removeprefix("train."): value for key, value in stored.items() if key.startswith("train.")}
    train = {"refit": False, "calibrate": False} | train
    train = {key: value for key, value in train.items() if key in type(job.train).model_fields}
    data: dict[str, Any] = {}
    if job.data.split_by is None and job.data.holds_out:
        data["split_by"] = stored.get("data.split_by") or False
    if job.data.partitions is None:
        data["partitions"] = stored.get("data.partitions", False)
    return job.updated(data=data, train=job.train.unset_among(train))
