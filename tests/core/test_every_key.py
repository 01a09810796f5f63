"""Each key of a job in turn: changing it changes the run, unless it is declared here to decide something else.

Where other keys, the files or the features leave it nothing to act on, it is refused.
"""

import hashlib
import json
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file
from transformers import BertConfig

import scarabs
from scarabs import InputError, Job
from scarabs.commands.planning import make_plan, open_inputs, prepared_once
from scarabs.commands.sweep.idle import refuse_idle_search
from scarabs.commands.sweep.space import read_space
from scarabs.core.job_file import apply_overrides, load_job
from scarabs.core.settings.base import keys_of
from scarabs.core.settings.events import Past
from scarabs.core.settings.features import KINDS
from scarabs.core.settings.model import Lora
from scarabs.core.settings.tokenizer import TokenizerSettings
from scarabs.core.storage import Place
from scarabs.data.splits import map_in_threads
from scarabs.simulate import click_log, findings
from scarabs.training.run_folder import RunFolder
from tests import language, tasks
from tests.data.test_formats import save_workbook

pytestmark = pytest.mark.usefixtures("registry")

_SPEED = "Trades speed against memory, and leaves the gradients as they are"
_SEARCH = "Steers a search, which test_sweep.py runs. `train` passes it over"
COSMETIC = {
    "train.embedding_sharding": _SPEED,
    "data.index_recall": "Acts on large catalogues alone, which test_search.py has",
    "output_dir": "Where the run lies",
    "overwrite": "Whether an earlier run in that folder is replaced",
    "data.cache_dir": "Where the encoded rows lie",
    "model.trust_remote_code": "A permission, which only a model with code of its own needs",
    "train.mlflow": "Where the metrics are sent besides",
    **dict.fromkeys(("train.micro_batch_size", "train.gradient_checkpointing", "train.engine"), _SPEED),
    **dict.fromkeys(("train.zero_stage", "train.offload", "train.deepspeed"), _SPEED),
    **{f"cluster.{key}": "Where the work is done" for key in ("workers", "device", "cpus_per_worker", "max_restarts")},
    **dict.fromkeys(("tune.space", "tune.trials", "tune.minutes", "tune.metric", "tune.searcher"), _SEARCH),
    **dict.fromkeys(("tune.scheduler", "tune.concurrent", "tune.gpus_per_trial"), _SEARCH),
}

# A job here can only see these refused: the first has no effect anywhere, and the second needs a model on a hub.
REFUSED = ["text.normalize", "model.revision"]

# A scene is a job's task, and the overrides that set it up. Paths are relative to the fixture `folder`.
_TABLE = "data.train=train.parquet data.valid=valid.parquet train.max_steps=4 train.batch_size=16"
_CTR = f"{_TABLE} data.labels=click model.config.hidden_units=[4] model.config.embedding_size=2"
SCENES = {
    "ctr": ("ctr", _CTR),
    "held out": ("ctr", f"{_CTR} data.valid=null"),
    "no validation": ("ctr", f"{_CTR} data.valid=null data.valid_fraction=0"),
    # No later evaluation gains so much on the first.
    "stale": ("ctr", f"{_CTR} train.eval_every=1 train.min_gain=10 train.plateau_patience=1"),
    "two labels": ("ctr", f"{_CTR} data.labels=[click,position]"),
    "history": ("ctr", f"{_CTR} data.features.item_history=sequence data.features.item_history.share=item"),
    "events": ("ctr", f"{_CTR} data.train=events.parquet data.valid=null data.columns.time=step data.past=true"),
    "csv": ("ctr", f"{_CTR} data.train=train.csv data.valid=null"),
    "next day": ("ctr", f"{_CTR} data.train=later.parquet model.name=monday/model"),
    "retrieval": ("retrieval", f"{_TABLE} model.config.embedding_size=2"),
    "pretrain": ("pretrain", "model.name=llama model.tokenizer.vocab_size=280 data.train=[stories.jsonl,texts.jsonl]"),
    "sft": ("sft", ""),
    "adapter": ("sft", "model.lora.rank=2"),
    "dpo": ("dpo", ""),
    "grpo": ("grpo", ""),
    "text": ("text_classification", ""),
    "pairs": ("text_matching", ""),
    "masked": ("masked_lm", ""),
    "seq2seq": ("seq2seq", "data.max_target_length=6 data.beams=1"),
    "images": ("image_classification", ""),
}


def feature(column, kind, key, value, *more):
    """Each column lies in a file of its own, with `topic` and the label."""
    at = f"data.features.{column}"
    both = [f"data.train={column}.parquet", f"{at}.kind={kind}", *(f"{at}.{other}" for other in more)]
    return "no validation", f"{at}.{key}={value}", " ".join(both)


def of_ids(kind, column):
    changes = {"min_count": 30, "max_size": 2, "hash_buckets": 3, "share": "topic"}
    cases = {key: feature(column, kind, key, value) for key, value in changes.items()}
    if kind != "text":
        cases["normalize"] = feature(column if kind == "object" else "spelt", kind, "normalize", "false")
    return {f"{kind}.{key}": case for key, case in cases.items()}


def of_quantities(kind):
    changes = {"bins": ("position", 2), "decimal": ("sum", ","), "words": ("age", "[secret,private]")}
    cases = {key: feature(column, kind, key, value) for key, (column, value) in changes.items()}
    cases["unit"] = feature("weight", kind, "unit", "kg", "unit=%")
    return {f"{kind}.{key}": case for key, case in cases.items()}


_OWN_METRIC = "code=my_keys.py train.metrics=[against]"
# For each key: a scene, the change, and any overrides that both of the runs get.
CHANGES = {
    "task": ("ctr", "task=tabular_regression"),
    "seed": ("ctr", "seed=1"),
    "code": ("ctr", "code=my_keys.py", "train.metrics=[spread]"),
    "data.train": ("ctr", "data.train=later.parquet"),
    "data.valid": ("ctr", "data.valid=copy.parquet"),
    "data.test": ("ctr", "data.test=later.parquet"),
    "data.format": ("pretrain", "data.format=text"),
    "data.delimiter": ("csv", "data.delimiter=;", "data.train=two_marks.csv"),
    "data.encoding": ("csv", "data.encoding=cp1252"),
    "data.decimal": ("csv", "data.decimal=,", "data.train=thousands.csv data.features.size=number"),
    "data.quotes": ("csv", "data.quotes=false"),
    "data.column_names": ("csv", "data.column_names=[click,word]", "data.train=no_header.csv"),
    "data.header_line": ("csv", "data.header_line=3", "data.train=two_headers.csv"),
    "data.sheet": ("csv", "data.sheet=b", "data.train=book.xlsx"),
    "data.day_first": ("csv", "data.day_first=true", "data.train=dates.csv"),
    "data.partitions": ("ctr", "data.partitions=false", "data.train=sites data.valid=null"),
    "data.top_k": ("retrieval", "data.top_k=2"),
    "data.exclude_history": ("retrieval", "data.exclude_history=true"),
    "data.labels": ("ctr", "data.labels=[click,position]"),
    "data.label_kinds": ("two labels", "data.label_kinds.position=class"),
    "data.weight": ("ctr", "data.weight=position"),
    "data.group_by": ("ctr", "data.group_by=device"),
    "data.keep_negatives": ("ctr", "data.keep_negatives=0.5"),
    "data.columns": ("retrieval", "data.columns.item=topic"),
    "data.join": ("ctr", 'data.join=[{"table":"items.parquet","key":"item"}]'),
    "data.past": ("events", "data.past=false"),
    "data.past.history": ("events", "data.past.history=1"),
    "data.past.history_of": ("events", "data.past.history_of=all"),
    "data.past.user": ("events", "data.past.user=count"),
    "data.past.item": ("events", "data.past.item=count"),
    "data.past.windows": ("events", "data.past.windows=10"),
    "data.past.smoothing": ("events", "data.past.smoothing=50"),
    "data.label_thresholds": ("ctr", 'data.label_thresholds={"position":3}', "data.labels=[click,position]"),
    "data.negatives": ("events", "data.negatives=1"),
    "data.leave_one_out": ("events", "data.leave_one_out=true"),
    "data.user_features": ("retrieval", "data.user_features=device"),
    "data.item_features": ("retrieval", "data.item_features=topic"),
    "data.max_length": ("text", "data.max_length=4"),
    "data.mix": ("pretrain", "data.mix=[9,1]"),
    "data.chat": ("sft", "data.chat=true", "data.train=plain_pairs.jsonl"),
    "data.mask_rate": ("masked", "data.mask_rate=0.5"),
    "data.prefix": ("seq2seq", "data.prefix=fox"),
    "data.max_target_length": ("seq2seq", "data.max_target_length=3"),
    "data.beams": ("seq2seq", "data.beams=3", "train.max_steps=10 train.learning_rate=0.03"),
    "data.image_size": ("images", "data.image_size=16", "model.name=vit model.config={small_vit}"),
    "data.augment": ("images", "data.augment=[]"),
    "data.skip_bad_rows": ("text", "data.skip_bad_rows=true", "data.train=one_bad.jsonl"),
    "data.ignore": ("ctr", "data.ignore=topic"),
    "data.features": ("ctr", "data.features.price=bucket"),
    "data.min_count": ("ctr", "data.min_count=5"),
    "data.valid_fraction": ("held out", "data.valid_fraction=0.3"),
    "data.max_valid_rows": ("held out", "data.max_valid_rows=5"),
    "data.split_by": ("held out", "data.split_by=position"),
    "train.refit": ("held out", "train.refit=true"),
    "train.calibrate": ("ctr", "train.calibrate=false"),
    "data.grow_vocabulary": ("next day", "data.grow_vocabulary=true"),
    "data.add_columns": ("next day", "data.add_columns=word", "data.train=wider.parquet data.valid=null"),
    "data.vectors": ("ctr", "data.vectors.topic=topics.parquet"),
    "data.retire_after": ("next day", "data.retire_after=1", "data.grow_vocabulary=true data.train=few.parquet"),
    **of_ids("category", "user_id"),
    **of_ids("sequence", "item_history"),
    **of_ids("text", "title"),
    **of_ids("object", "about"),
    "sequence.length": feature("item_history", "sequence", "length", 2),
    "sequence.keep": feature("item_history", "sequence", "keep", "first", "length=2"),
    "sequence.pooling": feature("item_history", "sequence", "pooling", "sum"),
    "sequence.separator": feature("pair", "sequence", "separator", "x"),
    "sequence.wrapped": feature("tuple", "sequence", "wrapped", "false"),
    "text.length": feature("title", "text", "length", 1),
    "object.length": feature("about", "object", "length", 1),
    "object.numbers": feature("about", "object", "numbers", "[]"),
    **of_quantities("number"),
    **of_quantities("integer"),
    **of_quantities("bucket"),
    "integer.min_count": feature("position", "integer", "min_count", 3),
    "integer.max_size": feature("position", "integer", "max_size", 2, "min_count=1"),
    "bucket.boundaries": feature("price", "bucket", "boundaries", "[10,20]"),
    "timestamp.parts": feature("seen", "timestamp", "parts", "[month]", "day_first=true"),
    "timestamp.timeline": feature("seen", "timestamp", "timeline", "false", "day_first=true"),
    "timestamp.format": feature("seen", "timestamp", "format", "%m/%d/%Y"),
    "timestamp.day_first": feature("seen", "timestamp", "day_first", "true"),
    "timestamp.words": feature("left", "timestamp", "words", "[staying]"),
    "timestamp.serial_days": feature("serial", "timestamp", "serial_days", "true"),
    "vector.size": feature("blank", "vector", "size", 3),
    "vector.separator": feature("pair", "vector", "separator", "x"),
    "vector.wrapped": feature("tuple", "vector", "wrapped", "true", "wrapped=false"),
    "model.name": ("ctr", "model.name=dnn"),
    "model.config": ("sft", "model.config.rms_norm_eps=0.5"),
    "model.tokenizer": ("pretrain", "model.tokenizer=./bases/llama"),
    "model.tokenizer.vocab_size": ("pretrain", "model.tokenizer.vocab_size=290"),
    "model.tokenizer.special_tokens": ("pretrain", "model.tokenizer.special_tokens=[saw]"),
    "model.tokenizer.sample_mb": ("pretrain", "model.tokenizer.sample_mb=0.001"),
    "model.chat_template": ("sft", "model.chat_template=template.jinja"),
    "model.add_tokens": ("sft", "model.add_tokens=[Say_]"),
    "model.lora": ("sft", "model.lora={}"),
    "model.quantize": ("adapter", "model.quantize=nf4"),
    "model.lora.rank": ("adapter", "model.lora.rank=3"),
    "model.lora.alpha": ("adapter", "model.lora.alpha=1"),
    "model.lora.dropout": ("adapter", "model.lora.dropout=0.5"),
    "model.lora.targets": ("adapter", "model.lora.targets=[q_proj]"),
    "model.two_towers": ("pairs", "model.two_towers=true"),
    "model.pooling": ("pairs", "model.pooling=first", "model.two_towers=true"),
    "train.epochs": ("ctr", "train.epochs=1", "train.max_steps=null train.epochs=2"),
    "train.max_steps": ("ctr", "train.max_steps=2"),
    "train.batch_size": ("ctr", "train.batch_size=8"),
    "train.optimizer": ("ctr", "train.optimizer=lion"),
    "train.learning_rate": ("ctr", "train.learning_rate=0.1"),
    "train.betas": ("ctr", "train.betas=[0.5,0.5]"),
    "train.momentum": ("ctr", "train.momentum=0.5", "train.optimizer=sgd"),
    "train.average_weights": ("ctr", "train.average_weights=0.5"),
    "train.weight_decay": ("ctr", "train.weight_decay=0.5"),
    "train.max_grad_norm": ("ctr", "train.max_grad_norm=0.001"),
    "train.schedule": ("ctr", "train.schedule=cosine"),
    "train.warmup_steps": ("ctr", "train.warmup_steps=3"),
    "train.plateau_factor": ("stale", "train.plateau_factor=0.5"),
    "train.plateau_patience": ("stale", "train.plateau_patience=3"),
    "train.early_stopping": ("stale", "train.early_stopping=1"),
    "train.min_gain": ("stale", "train.min_gain=0", "data.valid=copy.parquet train.metric=log_loss"),
    "train.metric": (
        "stale",
        "train.metric=against",
        "code=my_keys.py train.metrics=[against] data.valid=copy.parquet",
    ),
    "train.metrics": ("ctr", "train.metrics=[spread]", "code=my_keys.py"),
    "train.callbacks": ("ctr", "train.callbacks=[at_once]", "code=my_keys.py"),
    "train.loss": ("pairs", "train.loss=in_batch", "model.two_towers=true"),
    "train.quantiles": ("two labels", "train.quantiles=[0.1,0.9]", "train.loss=quantile"),
    "train.tweedie_power": ("two labels", "train.tweedie_power=1.2", "train.loss=tweedie"),
    "train.threshold": ("ctr", "train.threshold=f1"),
    "train.class_weights": ("text", "train.class_weights=balanced"),
    "train.label_smoothing": ("text", "train.label_smoothing=0.3"),
    "train.label_weights": ("two labels", "train.label_weights.position=0.1"),
    "train.embedding_l2": ("ctr", "train.embedding_l2=1"),
    "train.embedding_update": ("ctr", "train.embedding_update=lazy"),
    "train.id_dropout": ("ctr", "train.id_dropout=0.5"),
    "train.precision": ("ctr", "train.precision=bf16"),
    "train.log_every": ("ctr", "train.log_every=2"),
    "train.eval_every": ("ctr", "train.eval_every=2"),
    "train.save_every": ("no validation", "train.save_every=1"),
    "train.keep_checkpoints": ("no validation", "train.keep_checkpoints=3", "train.save_every=1"),
    "train.report": ("no validation", "train.report=true"),
    "train.beta": ("dpo", "train.beta=0.9"),
    "train.simpo_gamma": ("dpo", "train.simpo_gamma=2", "train.loss=simpo"),
    "train.rewards": ("grpo", "train.rewards=[pattern_match,exact_match]"),
    "train.reward_weights": ("grpo", "train.reward_weights=[-1]"),
    "train.pattern": ("grpo", "train.pattern=[f-z]"),
    "train.max_new_tokens": ("grpo", "train.max_new_tokens=3"),
    "train.generations": ("grpo", "train.generations=2"),
    "train.iterations": ("grpo", "train.iterations=2"),
    "train.temperature": ("grpo", "train.temperature=0.5"),
    "model.teacher": ("sft", "model.teacher=bases/llama"),
    "train.teacher_weight": ("sft", "train.teacher_weight=0.5", "model.teacher=bases/llama"),
}

_NO_IDS = "data.train=numbers.parquet data.valid=null"
# A scene, and overrides of which the first has no effect there.
IDLE = [
    ("ctr", "train.plateau_factor=0.5 train.schedule=cosine"),
    ("text", "train.plateau_patience=2 train.schedule=null"),
    ("ctr", "train.min_gain=0.1 train.schedule=constant"),
    ("no validation", "train.plateau_factor=0.5"),
    ("no validation", "train.min_gain=0.1"),
    ("no validation", "train.eval_every=2"),
    ("no validation", "train.metric=log_loss"),
    ("no validation", "train.metrics=[spread] code=my_keys.py"),
    ("ctr", "data.valid_fraction=0.2"),
    ("ctr", "train.loss=poisson"),
    ("two labels", "train.quantiles=[0.9]"),
    ("two labels", "train.tweedie_power=1.2 train.loss=poisson"),
    ("ctr", "data.max_valid_rows=5"),
    ("ctr", "data.grow_vocabulary=true"),
    ("ctr", "data.add_columns=topic"),
    ("ctr", "data.user_features=device"),
    ("events", "data.valid_fraction=0.2 data.leave_one_out=true"),
    ("ctr", f"data.min_count=3 {_NO_IDS}"),
    ("ctr", f"train.id_dropout=0.2 {_NO_IDS}"),
    ("next day", "data.min_count=3"),
    ("next day", "data.features.item.max_size=3 data.features.item.kind=category"),
    ("ctr", "data.delimiter=;"),
    ("ctr", "data.encoding=gbk"),
    ("ctr", "data.decimal=,"),
    ("csv", "data.sheet=2"),
    ("text", "data.day_first=false"),
    ("ctr", "data.column_names=[a,b]"),
    ("pretrain", "data.header_line=2"),
    ("pretrain", "data.quotes=true"),
    ("pretrain", "data.mix=[2] data.train=[stories.jsonl]"),
    ("text", "data.format=csv"),
    ("pairs", "data.columns.score=label data.columns.label=sentence2"),
    (
        "no validation",
        "data.features.seen.day_first=true data.features.seen.kind=timestamp data.features.seen.format=%m/%d/%Y "
        "data.train=seen.parquet",
    ),
    ("no validation", "data.features.title.normalize=false data.features.title.kind=text data.train=title.parquet"),
    ("history", "data.features.item_history.pooling=sum model.name=din"),
    ("ctr", "model.config.dropout=0.5 model.config.hidden_units=[]"),
    ("ctr", "model.config.experts=2 model.name=dcnv2"),
    ("ctr", "model.config.bottom_units=[3] model.name=dlrm data.train=no_numbers.parquet data.valid=null"),
    ("retrieval", "model.config.batch_norm=true"),
    ("sft", "model.config.dtype=bfloat16"),
    ("sft", "model.config.initializer_range=0.5"),
    ("sft", "model.config.decoder_start_token_id=3"),
    ("pretrain", "model.config.sliding_window=4 model.name=qwen2"),
    ("text", "model.config.num_labels=7"),
    ("text", "model.config.problem_type=regression"),
    ("text", "model.config.rope_theta=100"),
    ("text", "model.config.tie_word_embeddings=false"),
    ("text", "model.config.pad_token_id=1"),
    ("text", "model.config.position_embedding_type=relative_key model.name=./old_bert"),
    ("pairs", "model.config.classifier_dropout=0.5 model.two_towers=true"),
    ("sft", "model.config.rope_parameters.rope_thta=5 model.config.rope_parameters.rope_type=default"),
    ("text", "model.config.qa_dropout=0.5 model.name=distilbert"),
]

OWN_CODE = """
import scarabs

scarabs.register_metric("spread")(lambda probability: float(probability.std()))
scarabs.register_metric("against")(lambda label, probability: float(abs(label - probability).mean()))


@scarabs.register_callback("at_once")
class AtOnce(scarabs.Callback):
    def on_step(self, run):
        run.stop()
"""


def write_tables(folder):
    rows = click_log(120, seed=1, users=20, items=12).drop_columns("time")
    numbers = range(len(rows))
    spellings = ["a b", "a\xa0b", "\uff41 b", "c"]
    more = {
        **{name: rows[name].to_pylist() for name in ("user_id", "item_history", "position", "price")},
        "spelt": [spellings[row % 4] for row in numbers],
        "title": [f"{spellings[row % 4]} w{row % 7}" for row in numbers],
        "about": [json.dumps({"name": spellings[row % 4], "size": row % 7, "code": f"c{row % 7}"}) for row in numbers],
        "tuple": [f"({row % 3}, {row % 5})" for row in numbers],
        "weight": [f"{row % 9} kg" for row in numbers],
        "sum": [f"{1 + row % 9},{row:03}" if row % 2 else str(row) for row in numbers],
        "age": [str(20 + row % 40) if row % 9 else "secret" for row in numbers],
        "seen": [f"{1 + row % 12}/{1 + row % 5}/2025" for row in numbers],
        "left": [f"2025-01-{1 + row % 28:02}" if row % 9 else "staying" for row in numbers],
        "serial": [45688 + row % 9 for row in numbers],
        "blank": pa.nulls(len(rows), pa.list_(pa.float32())),
        "pair": [f"{row % 3}x{row % 5}" for row in numbers],
    }
    for name, values in more.items():
        pq.write_table(
            rows.select(["topic", "click"]).append_column(name, pa.array(values)), folder / f"{name}.parquet"
        )
    save_workbook(folder / "book.xlsx", **{name: [["click", name], *[[0, 1], [1, 2]] * 9] for name in ("a", "b")})
    events = rows.select(["user_id", "item", "click"]).append_column("step", pa.array(numbers))
    pq.write_table(events, folder / "events.parquet")
    items = rows["item"].unique()
    pq.write_table(pa.table({"item": items, "shelf": [at % 3 for at in range(len(items))]}), folder / "items.parquet")
    pq.write_table(rows[:80], folder / "copy.parquet")
    pq.write_table(rows[100:], folder / "few.parquet")
    pq.write_table(rows[20:], folder / "later.parquet")
    pq.write_table(rows.append_column("word", pa.array(more["spelt"])), folder / "wider.parquet")
    topics = rows["topic"].unique()
    pq.write_table(pa.table({"topic": topics, "size": range(len(topics))}), folder / "topics.parquet")
    pq.write_table(rows[:80], folder / "train.parquet")
    pq.write_table(rows[80:], folder / "valid.parquet")
    pq.write_table(rows.select(["price", "click"]), folder / "numbers.parquet")
    pq.write_table(rows.select(["item", "topic", "click"]), folder / "no_numbers.parquet")
    for site in range(2):
        (folder / "sites" / f"site={site}").mkdir(parents=True)
        pq.write_table(rows.slice(40 * site, 40), folder / "sites" / f"site={site}" / "rows.parquet")
    for name, (header, line) in {
        "train": ("click,word", '{click},"thé {three}"'),
        "two_marks": ("click;size,word", "{click};{three},{five}"),
        "thousands": ("click;size", "{click};{three},{five}00"),
        "no_header": ("0,w0", "{click},w{three}"),
        "two_headers": ("click,size\n1,w9\nclick,word", "{click},w{three}"),
        "dates": ("click,seen", "{click},{three}/{five}/2025"),
    }.items():
        lines = (line.format(click=row % 2, three=1 + row % 3, five=1 + row % 5) for row in range(40))
        (folder / f"{name}.csv").write_text("\n".join([header, *lines]), encoding="utf-8")


@pytest.fixture(scope="module")
def folder(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    write_tables(folder)
    (folder / "bases").symlink_to(bases)
    BertConfig(position_embedding_type="absolute").save_pretrained(folder / "old_bert")
    (folder / "my_keys.py").write_text(OWN_CODE)
    (folder / "template.jinja").write_text(language.CHATML.replace("<|im_start|>", "<|im_start|>Now "))
    language.write_rows(folder / "stories.jsonl", [{"text": language.story(row)} for row in range(12)])
    language.write_rows(folder / "texts.jsonl", [{"text": row["text"]} for row in findings(40)])
    language.write_rows(folder / "plain_pairs.jsonl", [{"prompt": "Say", "completion": " cat"}] * 12)
    language.write_rows(folder / "one_bad.jsonl", [*findings(12), findings(1)[0] | {"label": None}])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(folder)
        scarabs.train(job_of(folder, "ctr", "output_dir=monday"))
        yield folder


def job_of(folder, scene, overrides=""):
    task, setting = SCENES[scene]
    if task in ("ctr", "retrieval"):
        train = {"precision": "fp32", "report": False, "log_every": 1}
        keys = {"task": task, "train": train, "cluster": {"workers": 0, "device": "cpu", "cpus_per_worker": 1}}
    else:
        keys = tasks.job("", task, folder / "bases", 12, max_steps=2)
    if task == "pretrain":
        keys["model"]["config"], keys["data"]["valid"] = language.GROUPED, [{"text": language.story(99)}]
    name = hashlib.sha256(f"{scene} {overrides}".encode()).hexdigest()[:12]
    small_vit = json.dumps(tasks.BERT | {"patch_size": 8})
    given = [f"output_dir=runs/{name}", *setting.split(), *overrides.split()]
    return apply_overrides(keys, [override.replace("{small_vit}", small_vit) for override in given])


@cache
def outcome(folder, scene, overrides):
    """What a user could tell two runs apart by. The job's own record and the timings are left out."""
    try:
        result = scarabs.train(job_of(folder, scene, overrides))
    except InputError as error:
        return error
    run = Path(result.output_dir)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    weights = load_file(next((run / "model").glob("*model.safetensors")))
    return {
        "weights": {name: tensor.tobytes() for name, tensor in weights.items()},
        "vocabularies": [pq.read_table(file).to_pylist() for file in sorted(run.glob("model/vocabularies/*"))],
        "log": [{key: value for key, value in line.items() if "second" not in key} for line in lines],
        "metrics": result.metrics,
        "files": sorted(path.name for path in (*run.iterdir(), *run.glob("checkpoints/*"))),
    }


def every_key():
    keys = [key for key in keys_of(Job) if key not in ("data", "model", "train", "cluster", "tune")]
    keys += [f"data.past.{key}" for key in keys_of(Past)]
    keys += [f"model.lora.{key}" for key in keys_of(Lora)]
    keys += [f"model.tokenizer.{key}" for key in keys_of(TokenizerSettings)]
    return keys + [f"{kind}.{key}" for kind, fields in KINDS.items() for key in keys_of(fields) if key != "kind"]


def test_each_key_is_either_tried_or_declared_cosmetic():
    untried = set(every_key()).difference(CHANGES, COSMETIC, REFUSED)
    assert not untried, f"Add {sorted(untried)} to CHANGES, with a scene in SCENES for a new task, or to COSMETIC."
    assert sorted([*CHANGES, *COSMETIC, *REFUSED]) == sorted(every_key())


def test_the_same_job_has_the_same_outcome(folder):
    """Or any key would seem to have an effect."""
    for scene in ("ctr", "retrieval", "adapter", "text"):
        assert outcome(folder, scene, "") == outcome(folder, scene, "overwrite=true")


@pytest.mark.parametrize("key", CHANGES)
def test_changing_a_key_changes_the_run(key, folder):
    scene, change, both = (*CHANGES[key], "")[:3]
    assert key.rpartition(".")[2] in change.partition("=")[0]
    before, after = outcome(folder, scene, both), outcome(folder, scene, f"{both} {change}")
    assert not isinstance(after, InputError), after
    assert after != before


@pytest.mark.parametrize("scene", ["ctr", "sft"])
def test_a_revision_is_refused_for_a_model_that_is_not_on_a_hub(scene, folder):
    refusal = outcome(folder, scene, "model.revision=v2")
    assert isinstance(refusal, InputError) and "model.revision" in str(refusal)


def test_the_setting_that_a_task_reads_for_its_model_changes_the_run(folder):
    assert (
        outcome(folder, "retrieval", "model.name=bpr")["log"]
        != (outcome(folder, "retrieval", "model.name=bpr model.config.negatives=1")["log"])
    )


@pytest.mark.parametrize(("scene", "overrides"), IDLE)
def test_a_key_without_effect_is_refused(scene, overrides, folder):
    refusal, key = outcome(folder, scene, overrides), overrides.partition("=")[0]
    assert isinstance(refusal, InputError)
    assert str(refusal).startswith(f"{key} has no effect: ")
    assert not Path(job_of(folder, scene, overrides)["output_dir"]).exists()


@pytest.mark.parametrize(
    ("scene", "overrides"),
    [
        ("ctr", "train.schedule=cosine train.eval_every=2"),
        ("retrieval", "data.valid=null data.valid_fraction=0 train.schedule=constant"),
        ("no validation", "data.train=numbers.parquet data.features={}"),
        ("retrieval", "train.epochs=3"),
    ],
)
def test_what_a_run_wrote_into_its_job_file_is_not_held_against_it(scene, overrides, folder, tmp_path, capsys):
    outcome(folder, scene, "")
    written = Path(job_of(folder, scene)["output_dir"]) / "job.yaml"
    scarabs.train(load_job(written, [f"output_dir={tmp_path}", *overrides.split()]))
    assert "no effect" not in capsys.readouterr().err


def test_a_run_that_began_with_such_a_key_continues(folder, capsys):
    keys = job_of(folder, "ctr", "output_dir=begun train.schedule=constant train.plateau_factor=0.5")
    with patch("scarabs.commands.driver.refuse_ineffective_keys"):  # as an earlier release did
        scarabs.train(keys)
    assert scarabs.train(load_job(keys, ["train.max_steps=6"])).resumed_from_step == 4
    assert scarabs.train(load_job("begun/job.yaml", ["output_dir=begun-again"])).steps == 6
    assert capsys.readouterr().err.count("train.plateau_factor has no effect") == 2


def test_a_search_may_vary_a_key_that_only_some_of_its_trials_use(folder):
    job = load_job(job_of(folder, "ctr", "train.schedule=cosine data.cache_dir=cache"))
    inputs = open_inputs(job)
    plan = make_plan(inputs, prepared_once(inputs, map_in_threads), RunFolder(Place.of(job.output_dir)), None)
    space = {"train.plateau_factor": {"choice": [0.1, 0.5]}}
    with pytest.raises(InputError, match=r"train\.plateau_factor has no effect on any trial"):
        refuse_idle_search(job, read_space(space), inputs, plan)
    refuse_idle_search(job, read_space(space | {"train.schedule": {"choice": ["cosine", "plateau"]}}), inputs, plan)
