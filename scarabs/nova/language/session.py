"""One call of `TaskFactoryWithLLM.train`, on the engine's loop."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file

from scarabs.core.errors import InputError, optional
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cache import Part, Split, write_part
from scarabs.models.loading import save_model
from scarabs.nova.language.rows import Reader
from scarabs.nova.outputs import RunState, read_state
from scarabs.nova.reporting import ScoringClock
from scarabs.nova.rows import remove_other_parts
from scarabs.nova.session import Session
from scarabs.nova.start import Start, resumed, stopped_run
from scarabs.nova.translation import followed_metric
from scarabs.pretrained.building import loaded
from scarabs.pretrained.causal.parts import LanguageTask
from scarabs.pretrained.causal.pretrain import PretrainTask
from scarabs.pretrained.causal.sft import SftTask
from scarabs.pretrained.named import Named


class _Reporting(LanguageTask, ScoringClock):
    model: Any
    has_best = False

    def penalty(self) -> float:
        return 0.0

    def write_model(self, folder: Place) -> None:
        """File by file, since the folder may hold an earlier model and other things beside it."""
        with tempfile.TemporaryDirectory(dir=folder.parent.path) as staging:
            save_model(self.model, Path(staging))
            self.tokens.save(Place.of(staging))
            folder.make_folder()
            for file in Path(staging).iterdir():
                file.replace(Path(folder.path) / file.name)

    def observe(self, model: Any, batch: Any) -> dict[str, np.ndarray]:
        self.count_batch()
        return super().observe(model, batch)

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        pace = self.stop_clock(len(observed["nats"]))
        return {"loss": LanguageTask.metrics(self, observed)["loss"], **pace}


class ReportingBlocks(_Reporting, PretrainTask):
    """A split that a program has tokenized itself is in blocks already."""

    def view(self, split: Split, job: Job | None) -> Split:
        return split if "tokens" in split.take(np.zeros(1, int)).column_names else super().view(split, job)

    def observe_examples(self, model: Any, batch: Any) -> dict[str, np.ndarray]:
        return LanguageTask.observe_examples(self, model, batch)


class ReportingRows(_Reporting, SftTask):
    pass


class LanguageSession(Session):
    def __init__(self, reader: Reader, model: Any) -> None:
        followed, task = followed_metric(reader.args, ["loss"]), reader.task
        assert isinstance(task, _Reporting)
        task.model, task.has_best, task.metric_signs = model, followed is not None, dict([followed or ("loss", -1)])
        super().__init__(reader.args, task, followed)
        self.reader = reader

    def write_split(self, split: str, given: Any, folder: Place) -> list[Part]:
        tables = enumerate(self.reader.examples(split, given))
        if not (parts := [write_part(folder, f"_{number:05d}.rows", table) for number, table in tables]):
            raise InputError(f"The {split} rows hold no text. Check {split}_file.")
        remove_other_parts(folder, parts)
        return parts

    def job(self, train: dict[str, Any], seed: int) -> Job:
        train = train | {"gradient_checkpointing": self.args.gradient_checkpointing}
        train["micro_batch_size"] = self.args.per_gpu_train_batch_size or self.args.per_device_train_batch_size
        return Job(task=self.task.name, seed=seed, data={"train": str(self.home)}, train=train)

    def start(self) -> Start:
        stopped = stopped_run(self.args, self.output)
        if not (location := stopped or self.args.load_resume_from_checkpoint):
            return Start()
        self.load_weights(folder := Place.of(location))
        start = Start(folder, run=RunState(first_step=read_state(folder)["global_step"]))
        return resumed(start, self.output) if stopped else start

    def load_weights(self, folder: Place) -> None:
        if not hasattr(self.model, "peft_config"):
            self.model.load_state_dict(loaded(Named(folder.path), {}).state_dict())
        elif (file := folder / "adapter_model.safetensors").exists():
            optional("peft").set_peft_model_state_dict(self.model, load_file(file.path))
        else:
            raise InputError(f"{folder} holds no adapter to continue. Name a checkpoint of a run with peft_config.")

    def release_model(self) -> None:
        vars(self.model.eval()).pop("forward", None)

    def evaluate(self, split: str) -> None:
        self.task.meet(self.model.to(self.world.device), None)
        try:
            super().evaluate(split)
        finally:
            self.release_model()
