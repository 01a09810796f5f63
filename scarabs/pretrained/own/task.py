"""A user's own `scarabs.Task`, as an encoder, a model source and an objective like any others."""

from __future__ import annotations

import inspect
import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core import plugins
from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job, Lora
from scarabs.core.storage import Place
from scarabs.data.cells import Cells
from scarabs.data.source import BadValue, Chunk
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.own.graph import Prediction, made_up_examples, outline_of
from scarabs.training.engines.deepspeed_settings import uses_deepspeed
from scarabs.training.tasks import rows as row_reading
from scarabs.training.tasks.abilities import Graph
from scarabs.training.tasks.encoder import Encoder, Findings, Roles, Tallies, Use
from scarabs.training.tasks.model_source import ModelSource
from scarabs.training.tasks.objective import Batch, Metrics, Objective, Observed
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    import torch


def own_task(name: str) -> Task:
    return Task(name, OwnEncoder(plugins.TASKS[name]()), OwnModel(), OwnObjective())


class _OwnRoles(Roles):
    def expected(self, job: Job) -> list[str]:
        """A role such as `tokens` means nothing to the readers here."""
        return []


class OwnEncoder(Encoder):
    reads, share_rows = "records", row_reading.SHARE_ROWS
    key_groups = ("bad rows",)
    outline: dict[str, Any] | None = None  # of the fields that `predict` gets

    def __init__(self, own: plugins.Task) -> None:
        self.own, self.roles = own, _OwnRoles(own.inputs, own.labels)
        own.counts = Counter()
        types = {name: pa.int32() if _is_whole(kind) else pa.float32() for name, kind in own.fields.items()}
        self.schema = pa.schema({name: pa.large_list(kind) for name, kind in types.items()})

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        if type(self.own).count is not plugins.Task.count:
            training, _ = row_reading.scan(self, self._count, shares, mapper)
            counts = {key[0]: count for key, count in training.items()}
            self.own.counts = Counter(dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))))
        self.outline = outline_of(self._first_inputs(shares))
        findings.add_columns({"Task": self.task_name, "Fields": ", ".join(self.own.fields)})

    def _first_inputs(self, shares: Sequence[Share]) -> list[Example]:
        examples = []
        for cells in row_reading.first_rows(self, shares, 256):
            with suppress(BadValue, InputError):  # the encoding names it, or leaves it out
                examples += self.examples(cells, "predict")
        return examples

    def _call(self, method: Callable[[dict[str, Any]], Any], cells: Cells, roles: Sequence[str]) -> Any:
        try:
            return method({role: cells.get(role) for role in roles})
        except Exception as error:
            raise cells.bad(None, f"{self.task_name} cannot read it ({type(error).__name__}: {error}).") from None

    def _count(self, cells: Cells) -> None:
        cells.tally.update(
            self._call(lambda row: [(str(key),) for key in self.own.count(row)], cells, list(self.names))
        )

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        found = self._call(self.own.read, cells, self.roles.inputs if use == "predict" else list(self.names))
        fields, example = self.own.fields, {}
        if not isinstance(found, Mapping) or found.keys() - fields or (use != "predict" and fields.keys() - found):
            raise InputError(
                f"The method read of {self.task_name} gave {quoted(found)}, but its fields are {listed(fields)}."
            )
        for name, value in found.items():
            values = np.asarray(value, object)
            kind: Any = numbers.Integral if _is_whole(fields[name]) else numbers.Real
            most = 2**31 if _is_whole(fields[name]) else 3e38
            has_its_shape = values.ndim == (1 if _is_list(fields[name]) else 0)
            if not (has_its_shape and all(isinstance(x, kind) and abs(x) < most for x in values.flat)):
                raise cells.bad(
                    None, f"the field {quoted(name)} is {quoted(value)}, which is no {fields[name]} of 32 bits."
                )
            example[name] = [int(x) if _is_whole(fields[name]) else float(x) for x in values.flat]
        return [example]

    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        return row_reading.encode(self, chunk, partial(self.examples, use=use), self.schema, use != "predict")

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        row_reading.report(self, tallies, {}, findings)

    def take_options(self, options: dict[str, Any]) -> None:
        row_reading.take_options(self, options)

    def window_rows(self) -> int:
        return 1 << 16

    def identity(self) -> str:
        return fingerprint([self.names, self.own.counts])

    def describe(self, folder: Place) -> dict[str, Any]:
        return {"columns": self.names, "counts": dict(self.own.counts), "outline": self.outline}

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        self.names, self.outline = described["columns"], described.get("outline")
        self.own.counts = Counter(described["counts"])


class OwnModel(ModelSource):
    encoder: OwnEncoder
    key_groups = ("large models", "deepspeed")
    config: dict[str, Any]
    lora: Lora | None = None
    is_fused = False  # whether torch's encoder layers score with their one kernel, as in the models of 0.2.0

    def cache_settings(self, job: Job) -> Any:
        """Rows are read again once the code has changed. Where it has no file, they always are."""
        digests = plugins.code_digests(type(self.encoder.own)) or np.random.default_rng().random()
        return [job.model.config, digests, *([job.model.lora.model_dump()] if job.model.lora else [])]

    def fit(self, job: Job, shares: Sequence[Share], findings: Findings) -> Job:
        self.config, self.lora = job.model.config, job.model.lora
        try:
            inspect.signature(self.encoder.own.build).bind(**self.config)
        except TypeError as error:
            raise InputError(f"model.config does not suit the method build of {job.task}: {error}.") from None
        return job

    def new_model(self, job: Job, adjust: Callable[[Any, Job], None]) -> Any:
        return self._built()

    def _built(self) -> Any:
        from scarabs.pretrained.own.adapters import with_own_adapter

        return with_own_adapter(self.encoder.own.build(**self.config), self.lora, self.encoder.task_name)

    def load_model(self, folder: Path) -> Any:
        from scarabs.models.loading import load_into

        return load_into(self._built(), folder)

    def configure(self, model: Any, job: Job | None) -> None:
        from scarabs.models.layers.torch_layers import checkpoint_blocks, checkpoints_itself, disable_fused_layers
        from scarabs.pretrained.causal.experts import autocast_experts

        if not self.is_fused or (job and uses_deepspeed(job.train)):
            disable_fused_layers(model)
        if job and job.train.gradient_checkpointing:
            if checkpoints_itself(model):
                model.activation_checkpointing_enable()
            else:
                checkpoint_blocks(model)
        if job and job.train.precision != "fp32":
            autocast_experts(model)

    def describe(self) -> dict[str, Any]:
        return {"config": self.config, "lora": self.lora and self.lora.model_dump(), "is_fused": self.is_fused}

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        self.config, self.is_fused = described["config"], described.get("is_fused", True)
        self.lora = Lora(**described["lora"]) if described.get("lora") else None


class OwnObjective(Objective):
    encoder: OwnEncoder
    defaults: Mapping[str, Any] = {"batch_size": 32, "learning_rate": 1e-3, "max_grad_norm": 1.0}

    @property
    def name(self) -> str:
        return self.encoder.task_name

    @property
    def own(self) -> plugins.Task:
        return self.encoder.own

    @property
    def metric_signs(self) -> Mapping[str, int]:  # type: ignore[override]
        signs = {name: plugins.SIGNS[goal] for name, goal in self.own.goals.items()}
        signs.setdefault("loss", -1)
        return signs

    def collate(self, table: pa.Table) -> Batch:
        """A list is padded with zeros, and `NAME_mask` marks its own items."""
        import torch

        batch: dict[str, np.ndarray] = {}
        for name, kind in self.own.fields.items():
            if not (column := table[name].combine_chunks()).null_count:
                lengths = column.value_lengths().to_numpy()
                mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
                matrix = np.zeros(mask.shape, np.int64 if _is_whole(kind) else np.float32)
                matrix[mask] = column.flatten().to_numpy()
                batch |= {name: matrix, f"{name}_mask": mask} if _is_list(kind) else {name: matrix[:, 0]}
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    def _losses(self, model: Any, batch: Batch) -> torch.Tensor:
        losses, rows = self.own.loss(model, batch), len(next(iter(batch.values())))
        if tuple(losses.shape) != (rows,):  # a mean would weigh the workers' shares wrongly
            raise InputError(
                f"The loss of {self.name} has the shape {tuple(losses.shape)} for {rows} examples. Give one for each, "
                "as reduction='none' does."
            )
        return losses.float()

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return self._losses(model, batch).sum()

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        found = {f"predicted/{name}": _rows(values) for name, values in self.own.predict(model, batch).items()}
        if odd := [name for name, values in found.items() if len(values) != len(next(iter(batch.values())))]:
            raise InputError(
                f"The column {quoted(odd[0].partition('/')[2])} of {self.name} needs a value for each example."
            )
        if self.own.fields.keys() - batch.keys():
            return found
        for name, kind in self.own.fields.items():
            values = batch[name].cpu()
            lists = zip(values, batch[f"{name}_mask"].cpu(), strict=True) if _is_list(kind) else None
            found[f"field/{name}"] = _rows([row[mask].tolist() for row, mask in lists] if lists else values)
        return found | {"loss": _rows(self._losses(model, batch))}

    def metrics(self, observed: Observed) -> Metrics:
        found = {"loss": observed["loss"].mean(dtype=np.float64)}
        found |= self.own.metrics(_part(observed, "predicted/"), _part(observed, "field/"))
        if absent := [name for name in self.metric_signs if name not in found]:
            raise InputError(
                f"The goals of {self.name} name {quoted(absent[0])}, which its method metrics does not give."
            )
        return {name: None if found[name] is None else float(found[name]) for name in {**self.metric_signs, **found}}

    def predictions(self, observed: Observed) -> pa.Table:
        return pa.table({name: values.tolist() for name, values in _part(observed, "predicted/").items()})

    def truths(self, observed: Observed) -> dict[str, Any]:
        return _part(observed, "field/")

    def graph(self) -> Graph:
        if not (outline := self.encoder.outline):
            raise InputError(
                f"This model of {self.name} has no record of its inputs' lengths, which an export needs. Train it "
                "again, with a method read that also takes a row without its labels."
            )

        def inputs(table: pa.Table) -> Batch:
            names = {*outline, *(f"{name}_mask" for name in outline)}
            return {name: tensor for name, tensor in self.collate(table).items() if name in names}

        examples = pa.Table.from_pylist(made_up_examples(outline, self.own.fields), self.encoder.schema)
        return Graph(inputs, None, examples, Prediction(self.own, self.name))


def _is_whole(kind: Any) -> bool:
    return kind in (int, list[int])


def _is_list(kind: Any) -> bool:
    return kind not in (int, float)


def _rows(values: Any) -> np.ndarray:
    """Anything but single numbers is kept a row at a time, since batches may be padded to different lengths."""
    values = values.cpu().numpy() if hasattr(values, "cpu") else values
    if getattr(values, "ndim", None) == 1:
        return values
    rows = values.tolist() if hasattr(values, "tolist") else values
    return np.fromiter(rows if isinstance(rows, list | tuple) else [], object)


def _part(observed: Observed, prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): values for name, values in observed.items() if name.startswith(prefix)}
