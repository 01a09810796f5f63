"""The model of a task on tables: one of the zoo, or an earlier one with its rows carried over."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.core.zoo import MODEL_TYPE_PREFIX, ZOO, complete_config, reads_histories, stored_config
from scarabs.core.zoo.entry import PRODUCTS, Entry
from scarabs.tables import click_logs, small_tables
from scarabs.tables.encoder import FeatureEncoder
from scarabs.tables.features import growth
from scarabs.tables.features.fitting import SHORT_LIST
from scarabs.tables.ineffective_keys import ineffective_keys
from scarabs.training.model_folder import facts_of
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.model_source import ModelSource, Reasons
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from scarabs.models.growing import RowOrigins


# From about here, updating every row in every step costs more than sorting out the rows in use.
LAZY_FROM_ROWS = 200_000
# A smaller table and its optimizer's state take less memory than a worker's libraries do.
SHARDED_FROM_WEIGHTS = 32_000_000
# A model that has taken fewer has learnt too little to be protected from a later run.
FEW_STEPS = 20
# With fewer events for each embedding, counts from the past say more than the embeddings can learn.
FEW_EVENTS_PER_ROW = 5
# That of a label with 11% of positives. Down to here, the embeddings' penalty needs no correction.
USUAL_LABEL_VARIANCE = 0.1
FULL_BATCH_RATES = {"adamw": 3e-3, "muon": 3e-3, "adagrad": 3e-2, "rowwise_adagrad": 3e-2, "sgd": 0.3, "lion": 9e-4}


class Zoo(ModelSource):
    key_groups = ("named model",)
    encoder: FeatureEncoder

    def __init__(self, full_batch: int) -> None:
        self.full_batch = full_batch  # the default batch size of a large table

    def check_input(self, job: Job, origin: Origin | None) -> None:
        if origin:
            _inherited_config(job, origin)

    def ineffective_keys(self, job: Job, origin: Origin | None, filled: Job | None) -> Reasons:
        return ineffective_keys(job, architecture(job, origin), origin, filled)

    def cache_settings(self, job: Job) -> Any:
        """The models that read rows all share one cache."""
        if not reads_histories(name := job.zoo_model):
            return None
        config = complete_config(name, job.model.config)
        return [name, config.get("max_history"), config.get("max_items")]

    def fill_defaults(self, job: Job, examples: int, origin: Origin | None, defaults: Mapping[str, Any]) -> Job:
        name = architecture(job, origin)
        layout = self.encoder.features.model_layout()
        has_click_defaults = _is_deepfm_with_muon(job, origin)
        stated = click_logs.CONFIG | job.model.config if has_click_defaults else job.model.config
        config = _inherited_config(job, origin) if origin else complete_config(name, stated)
        if ZOO[name].is_for_small_tables and config["penalty"] is None:
            config["penalty"] = float(f"{1 / examples:.2g}")
        self.encoder.check_model(job, name)
        if check := ZOO[name].check:
            check(name, config, layout["fields"], self.encoder.heads())
        rows = sum(table["rows"] for table in layout["tables"])
        update = "lazy" if rows >= LAZY_FROM_ROWS else "dense"
        width = config.get("embedding_size", 1) * (config["members"] if ZOO[name].is_for_small_tables else 1)
        sharding = "rows" if rows * width >= SHARDED_FROM_WEIGHTS else "replicated"
        defaults = {**self._defaults(job, examples, rows, ZOO[name]), **defaults}
        defaults |= click_logs.step_defaults(job, examples) if has_click_defaults else {}
        longest = max(field.get("length", 1) for field in layout["fields"])
        if ZOO[name].group == "sequence" and longest > SHORT_LIST:
            power = 1 if ZOO[name].searches_histories else 2  # attention's memory grows with the square
            defaults["micro_batch_size"] = max(self.full_batch * SHORT_LIST**power // longest**power, 32)
        return job.updated(
            model={"name": job.zoo_model, "config": config},
            train=job.train.unset_among(defaults | {"embedding_update": update, "embedding_sharding": sharding}),
        )

    def default_optimizer(self, job: Job, examples: int, origin: Origin | None) -> str:
        if ZOO[architecture(job, origin)].is_for_small_tables:
            return "muon"
        rows = sum(table["rows"] for table in self.encoder.features.model_layout()["tables"])
        suits_muon = examples >= click_logs.FROM_ROWS and rows < LAZY_FROM_ROWS and not job.data.negatives
        return "muon" if suits_muon and not origin and click_logs.is_untuned(job) else "adamw"

    def loop_defaults(self, job: Job, examples: int, origin: Origin | None) -> Mapping[str, Any]:
        if _is_deepfm_with_muon(job, origin):
            return click_logs.loop_defaults(job, examples)
        if not ZOO[architecture(job, origin)].is_for_small_tables:
            return {}
        has_classes = job.task == "tabular_classification" and len(job.data.labels) == 1
        return small_tables.loop_defaults(job, examples, has_classes, is_new=not origin)

    def _defaults(self, job: Job, examples: int, table_rows: int, entry: Entry) -> dict[str, Any]:
        # Small sets get small batches, so that an epoch is still a few dozen steps, and a rate to match.
        batch_size = job.train.batch_size or min(max(2 ** int(math.log2(max(examples / 32, 1))), 32), self.full_batch)
        rate = FULL_BATCH_RATES[job.train.optimizer] * min(max((batch_size / self.full_batch) ** 0.5, 1 / 3), 1)
        # The loss is a mean, so a fixed prior on the embeddings weighs less the more rows there are.
        penalty, factor = min(2000 / examples, 0.025), entry.pace.penalty
        # A rare label's gradients are small, and the usual penalty would hold the embeddings at zero.
        factor *= min(self.encoder.label_variance() / USUAL_LABEL_VARIANCE, 1)
        # Who chooses what lies in products of embeddings, and those cannot grow under the usual penalty.
        is_sparse = examples / (1 + job.data.negatives) < FEW_EVENTS_PER_ROW * table_rows
        if job.data.negatives and not (job.data.past and is_sparse):
            factor = min(factor, PRODUCTS.penalty)
        defaults = {
            "batch_size": batch_size,
            "learning_rate": float(f"{rate * entry.pace.rate:.2g}"),
            "max_grad_norm": 10.0,
            "embedding_l2": float(f"{penalty * factor:.2g}"),
            "id_dropout": 0.01,
        }
        return defaults | small_tables.step_defaults(job, examples) if entry.is_for_small_tables else defaults

    def new_model(self, job: Job, adjust: Callable[[Any, Job], None]) -> Any:
        from scarabs.models import MODELS
        from scarabs.models.memory import check_memory

        model_class = MODELS[str(job.model.name)]
        config = model_class.config_class(
            **self.encoder.features.model_layout(), **job.model.config, **self.encoder.config_keys(job)
        )
        check_memory(lambda: model_class(config), job, self.encoder.seen.training_rows)
        model = model_class(config)
        adjust(model, job)
        return model

    def load_model(self, folder: Path) -> Any:
        from scarabs.models.tabular_loading import load_tabular

        return load_tabular(folder, self.encoder.features.model_layout(), may_map=True)

    def continue_model(self, job: Job, folder: Path) -> Any:
        from scarabs.models.tabular_loading import load_for_training

        return load_for_training(folder, self.encoder.features.model_layout())

    def loads_in_shards(self, job: Job, continues: bool) -> bool:
        return True

    def inherit_model(self, job: Job, earlier: Task, folder: Path) -> tuple[Any, RowOrigins]:
        from scarabs.models.growing import RowOrigins, with_new_rows

        assert isinstance(earlier.encoder, FeatureEncoder)
        features, earlier_features = self.encoder.features, earlier.encoder.features
        origins = RowOrigins(*growth.row_origins(earlier_features, features))
        old = earlier.model_source.continue_model(job, folder)
        examples = self.encoder.seen.training_rows or 1
        before = max(earlier.encoder.seen.training_rows or 0, growth.examples_in(earlier_features)) or examples
        is_young = not old.is_incremental and facts_of(Place.of(folder)).get("step", FEW_STEPS) < FEW_STEPS
        # A program of 0.1.2 goes on from a checkpoint to train the whole model further, at the rate that it states.
        if is_young or any(column.feature.kind == "nova" for column in features.columns):
            rate, firmness = 1.0, np.broadcast_to(np.float32(1), len(origins.rows))
        else:
            rate = growth.shared_rate(examples, before)
            firmness = growth.row_firmness(earlier_features, features, origins, before)
        changes = features.model_layout() | job.model.config | {"shared_rate": rate}
        changes["new_fields"] = len(features.columns) - len(earlier_features.columns)
        return with_new_rows(old, changes, origins, firmness), origins


def _is_deepfm_with_muon(job: Job, origin: Origin | None) -> bool:
    return not origin and job.zoo_model == "deepfm" and job.train.optimizer == "muon"


def architecture(job: Job, origin: Origin | None) -> str:
    if not origin:
        return job.zoo_model
    name = str(origin.config.get("model_type")).removeprefix(MODEL_TYPE_PREFIX)
    if name not in ZOO:
        raise InputError(f"{origin.folder} holds a model of the unknown type {quoted(name)}. Upgrade scarabs.")
    return name


def _inherited_config(job: Job, origin: Origin) -> dict[str, Any]:
    """The earlier model's settings. Only dropout, which has no weights, may change."""
    name = architecture(job, origin)
    before = stored_config(name, origin.config)
    config = complete_config(name, before | job.model.config)
    for key, value in config.items():
        if value != before[key] and key != "dropout":
            raise InputError(
                f"model.config.{key} is {quoted(value)}, but {origin.folder} was trained with {quoted(before[key])}. "
                "Leave it out, or train a new model."
            )
    return config
