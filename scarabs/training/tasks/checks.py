"""What each task asks of a job, checked without reading data or importing torch."""

from collections.abc import Collection
from typing import Any

from scarabs.core import plugins
from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.job import Job, is_folder_name
from scarabs.core.task_registry import LANGUAGE_TASKS, PRETRAINED_TASKS
from scarabs.core.zoo import ZOO, complete_config
from scarabs.data.labels import METRIC_SIGNS

LABEL_KINDS = {"ctr": "binary", "tabular_classification": "class", "tabular_regression": "number"}
RETRIEVAL_METRICS = {"recall_at_k": 1, "ndcg_at_k": 1}
_RETRIEVAL_KEYS = ("data.columns", "data.user_features", "data.item_features", "data.top_k", "data.exclude_history")
_LABEL_KEYS = ("data.label_kinds", "data.group_by", "data.keep_negatives", "train.label_weights")
_TABLE_KEYS = (
    *(f"data.{key}" for key in ("labels", "weight", "ignore", "features", "min_count", "grow_vocabulary")),
    *("train.embedding_l2", "train.embedding_update", "train.id_dropout", *_LABEL_KEYS, *_RETRIEVAL_KEYS[1:]),
)
_TEXT_TASKS = tuple(task for task in PRETRAINED_TASKS if task != "image_classification")
_CLASSIFIERS = ("text_classification", "text_matching", "image_classification")
# The keys that no task on tables has a use for, each with the tasks that do.
_ONLY_FOR: dict[str, Collection[str]] = {
    **dict.fromkeys(("model.lora", "model.trust_remote_code", "train.gradient_checkpointing"), PRETRAINED_TASKS),
    "model.revision": PRETRAINED_TASKS,
    **dict.fromkeys(("model.tokenizer", "model.add_tokens", "data.max_length"), _TEXT_TASKS),
    **dict.fromkeys(("model.chat_template", "train.zero_stage", "train.offload", "train.deepspeed"), LANGUAGE_TASKS),
    **dict.fromkeys(("model.two_towers", "model.pooling", "train.loss"), ("text_matching",)),
    **dict.fromkeys(("data.prefix", "data.max_target_length", "data.beams"), ("seq2seq",)),
    **dict.fromkeys(("data.image_size", "data.augment"), ("image_classification",)),
    "data.mix": ("pretrain",),
    "data.chat": ("sft", "dpo"),
    "train.beta": ("dpo",),
    "train.class_weights": _CLASSIFIERS,
    "train.label_smoothing": ("seq2seq", *_CLASSIFIERS),
}
_FOR_OWN_TASKS = ("model.lora", "train.gradient_checkpointing", "train.zero_stage", "train.offload", "train.deepspeed")
COLUMNS = {
    "pretrain": ("text",),
    "sft": ("prompt", "completion", "messages", "text", "input", "system", "history", "tools"),
    "dpo": ("prompt", "chosen", "rejected", "input", "system", "history", "tools"),
    "text_classification": ("text", "label"),
    "text_matching": ("sentence1", "sentence2", "negative", "label", "score"),
    "token_classification": ("tokens", "tags", "text"),
    "information_extraction": ("text", "entities", "triples"),
    "question_answering": ("question", "context", "answers"),
    "seq2seq": ("source", "target"),
    "image_classification": ("image", "label"),
}
_OF_LABELS = ("accuracy", "macro_f1", "micro_f1", "log_loss", "roc_auc", "spearman", "pearson", "rmse")
TEXT_METRICS = {
    "token_classification": {"f1": 1, "precision": 1, "recall": 1, "accuracy": 1},
    "information_extraction": {"f1": 1, "entity_f1": 1, "precision": 1, "recall": 1},
    "question_answering": {"f1": 1, "exact_match": 1},
    "seq2seq": {"bleu": 1, "rouge_l": 1, "rouge_1": 1, "rouge_2": 1, "loss": -1},
}
# Which of these a classifier has depends on its labels.
METRICS: dict[str, Collection[str]] = {
    "text_classification": _OF_LABELS,
    "text_matching": (*_OF_LABELS, "mrr"),
    **TEXT_METRICS,
    "image_classification": _OF_LABELS,
}
LANGUAGE_METRICS = {
    "pretrain": {"loss": -1, "perplexity": -1, "bits_per_byte": -1},
    "sft": {"loss": -1, "perplexity": -1},
    "dpo": {"reward_accuracy": 1, "loss": -1, "reward_margin": 1},
}
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its norm and its rotary base are those that llama2.c has built in.
SMALL_LLAMA = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def check_tabular(job: Job) -> None:
    data = job.data
    if not data.labels:
        raise InputError("The job needs 'data.labels', the column to predict. Pass 'data.labels=[click]', say.")
    _refuse_keys(job, _RETRIEVAL_KEYS)
    if "set" in data.label_kinds.values():
        raise InputError("data.label_kinds has 'set', which is for texts and images. Give each class a column.")
    _check_roles({"data.labels": data.labels, "data.ignore": data.ignore, "data.features": list(data.features)})
    _check_roles({"data.labels": data.labels, "data.weight": [data.weight], "data.group_by": [data.group_by]})
    for key, names in ("data.label_kinds", data.label_kinds), ("train.label_weights", job.train.label_weights):
        if odd := [name for name in names if name not in data.labels]:
            hint = suggestion(odd[0], data.labels, "labels")
            raise InputError(f"{key} names {quoted(odd[0])}, which is not a label. {hint}")
    if not any(job.train.label_weights.get(name, 1) for name in data.labels):
        raise InputError("train.label_weights gives every label a weight of 0. Raise one.")
    if data.keep_negatives < 1 and (job.task != "ctr" or len(data.labels) > 1):
        raise InputError("data.keep_negatives needs the task ctr and one label, whose negatives it thins. Remove it.")
    # With several labels, only the scan tells which has which kind.
    kinds = list(METRIC_SIGNS) if len(data.labels) > 1 else [LABEL_KINDS[job.task]]
    kinds += ["binary"] * ("class" in kinds)  # for two classes
    prefixes = ["", *(f"{name}_" for name in data.labels if len(data.labels) > 1)]
    check_metric(job, [prefix + name for prefix in prefixes for kind in kinds for name in METRIC_SIGNS[kind]])
    if str(job.train.metric).endswith("group_auc") and not data.group_by:
        raise InputError("train.metric is an AUC within groups, so name their column with data.group_by.")
    _check_model(job)


def check_retrieval(job: Job) -> None:
    data = job.data
    _refuse_keys(job, _LABEL_KEYS)
    if len(data.labels) > 1:
        raise InputError(f"data.labels names {listed(data.labels)}. Name one that marks the rows to learn, or none.")
    if odd := [role for role in data.columns if role not in ("user", "item")]:
        raise InputError(f"data.columns has the key {quoted(odd[0])}. It takes 'user' and 'item'.")
    sides = {f"data.{side}_features": getattr(data, f"{side}_features") for side in ("user", "item")}
    for side, name in data.columns.items():
        sides[f"data.{side}_features"] = list(dict.fromkeys([name, *sides[f"data.{side}_features"]]))
    _check_roles({**sides, "data.labels": data.labels, "data.ignore": data.ignore})
    check_metric(job, RETRIEVAL_METRICS)
    _check_model(job)


def check_language(job: Job) -> None:
    data = job.data
    _check_shared(job, COLUMNS[job.task])
    _refuse_keys(job, tuple(key for key in _TABLE_KEYS if key != "data.ignore" or job.task == "pretrain"))
    _check_roles({"data.columns": list(data.columns.values()), "data.ignore": data.ignore})
    if len(kinds := [role for role in ("messages", "prompt", "text") if role in data.columns]) > 1:
        raise InputError(
            f"data.columns names both {kinds[0]} and {kinds[1]}, and a row is read by one. Remove the other."
        )
    if data.mix and not (isinstance(data.train, list) and len(data.train) == len(data.mix)):
        raise InputError("data.mix needs one weight for each entry in the list data.train.")
    check_metric(job, LANGUAGE_METRICS[job.task])
    _check_deepspeed(job)


def _check_deepspeed(job: Job) -> None:
    train = job.train
    if asks := [f"train.{key}" for key in ("zero_stage", "offload", "deepspeed") if getattr(train, key)]:
        if train.engine == "ddp":
            raise InputError(f"{asks[0]} belongs to DeepSpeed, and train.engine is ddp. Remove one of them.")
        if train.offload == "all" and train.zero_stage not in (None, 3):
            raise InputError("train.offload=all moves the weights too, which needs train.zero_stage=3.")
    if (asks or train.engine == "deepspeed") and train.precision == "fp16":
        raise InputError("DeepSpeed runs here in bf16 or fp32. For fp16, set train.engine=ddp.")


def check_pretrained(job: Job) -> None:
    data, model, train = job.data, job.model, job.train
    _check_shared(job, COLUMNS[job.task])
    allowed = ("data.labels", "data.label_kinds") if job.task in _CLASSIFIERS else ()
    _refuse_keys(job, tuple(key for key in _TABLE_KEYS if key not in allowed))
    check_metric(job, METRICS[job.task])
    if data.labels and {"label", "score"}.intersection(data.columns):
        raise InputError("data.labels and data.columns both name the label. Remove one of them.")
    roles = {role: data.columns.get(role, role) for role in COLUMNS[job.task] if role in data.columns}
    _check_roles({"data.labels": data.labels} | {f"data.columns.{role}": [name] for role, name in roles.items()})
    if model.two_towers is False and (train.loss or model.pooling):
        raise InputError("train.loss and model.pooling belong to two towers, and model.two_towers is false.")
    if train.loss == "in_batch" and train.micro_batch_size:
        raise InputError(
            "The loss in_batch compares all pairs of a batch, so train.micro_batch_size cannot cut it. Remove that, "
            "and to save memory set train.gradient_checkpointing."
        )


def check_users(job: Job) -> None:
    own = plugins.TASKS[job.task]
    _check_shared(job, [*own.inputs, *own.labels])
    _refuse_keys(job, (*_TABLE_KEYS, "model.name"))
    check_metric(job, own.goals)
    _check_deepspeed(job)


def _check_shared(job: Job, roles: Collection[str] | None = None) -> None:
    is_own = job.task in plugins.TASKS
    of_others = [key for key, tasks in _ONLY_FOR.items() if job.task not in tasks]
    _refuse_keys(job, tuple(key for key in of_others if not (is_own and key in _FOR_OWN_TASKS)))
    if job.task not in (*METRICS, *plugins.TASKS):
        _refuse_keys(job, ("data.skip_bad_rows",))
    if roles and (odd := [role for role in job.data.columns if role not in roles]):
        raise InputError(f"data.columns has the key {quoted(odd[0])}. For {job.task} it takes {listed(roles)}.")
    if job.train.engine == "deepspeed" and not (job.is_language or is_own):
        raise InputError("train.engine is deepspeed, which trains language models and tasks of your own. Use ddp.")
    check_own_metrics(job.task, job.train.metrics, "train.metrics")
    plugins.require(job.train.callbacks, plugins.CALLBACKS, "train.callbacks")


def check_own_metrics(task: str, names: Collection[str], key: str) -> None:
    plugins.require(names, plugins.METRICS, key)
    if names and task in (*LANGUAGE_TASKS, "retrieval"):
        raise InputError(f"{key} compare predictions with labels, and {task} makes none as it validates. Remove it.")


def language_model(job: Job) -> tuple[str, dict[str, Any]]:
    """Its name, and what is laid over its config."""
    if job.model.name or job.task != "pretrain":
        return job.model.name or CHAT_MODEL, job.model.config
    longest = max(job.data.max_length or 0, SMALL_LLAMA["max_position_embeddings"])
    return "llama", SMALL_LLAMA | {"max_position_embeddings": longest} | job.model.config


def check_metric(job: Job, known: Collection[str]) -> None:
    if (metric := job.train.metric) and metric not in (known := [*known, *job.train.metrics]):
        raise InputError(f"train.metric cannot be {quoted(metric)}. Choose from {listed(dict.fromkeys(known), 40)}.")


def _refuse_keys(job: Job, keys: tuple[str, ...]) -> None:
    for key in keys:
        section, name = key.split(".")
        settings = getattr(job, section)
        if getattr(settings, name) != type(settings).model_fields[name].get_default(call_default_factory=True):
            raise InputError(f"{key} has no use in the task {job.task}. Remove it.")


def _check_roles(roles: dict[str, list]) -> None:
    for key, names in roles.items():
        for name in filter(None, names):
            if names.count(name) > 1 and key != "data.ignore":
                raise InputError(f"{key} names {quoted(name)} twice. Remove one.")
            if len(keys := [other for other in roles if name in roles[other]]) > 1:
                raise InputError(f"Column {quoted(name)} is in both {keys[0]} and {keys[1]}. Remove it from one.")


def model_name(job: Job) -> str:
    return job.model.name or ("two_tower" if job.task == "retrieval" else "deepfm")


def _check_model(job: Job) -> None:
    _check_shared(job)
    name, is_retrieval = model_name(job), job.task == "retrieval"
    if name in ZOO and (ZOO[name].group == "retrieval") != is_retrieval:
        models = [other for other, entry in ZOO.items() if entry.group == "retrieval"]
        fix = f"Choose one of {listed(models)}." if is_retrieval else "Set task=retrieval, or choose another."
        raise InputError(f"model.name is {name}, which is not a model for the task {job.task}. {fix}")
    if not is_folder_name(name):
        complete_config(name, job.model.config)
