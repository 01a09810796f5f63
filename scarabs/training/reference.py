"""What the first model makes of each example. It is computed once and cached, so no second model stays in memory."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa

from scarabs.data.cache import Split
from scarabs.tasks.base import Task
from scarabs.training.engine import Engine
from scarabs.training.plan import Channel, Plan
from scarabs.training.scoring import observe_split
from scarabs.world import World


class WithReference(Split):
    def __init__(self, split: Split, reference: np.ndarray) -> None:
        super().__init__(split.folder, split.parts)
        self.reference = reference

    def take(self, rows: np.ndarray) -> pa.Table:
        return super().take(rows).append_column("reference", pa.array(self.reference[rows]))


def with_reference(plan: Plan, task: Task, world: World, first_engine: Callable[[], Engine], channel: Channel) -> Plan:
    splits = plan.prepared.splits
    files = {name: plan.prepared.folder / f"{name}-reference-{plan.job.train.precision}.f32" for name in splits}
    is_cached = all(files[name].exists() and files[name].info().size == 4 * len(splits[name]) for name in splits)
    if all(world.gather(is_cached)):
        found = {name: np.frombuffer(file.read_bytes(), "<f4") for name, file in files.items()}
    else:
        if world.is_first:
            channel.send("noted", message="Scoring every pair with the reference model, once.")
        with closing(first_engine()) as engine:
            model = engine.model.eval()
            found = {
                name: observe_split(task, lambda *both: {"": task.observe_reference(*both)}, model, engine, plan, name)[
                    ""
                ]
                for name in splits
            }
        for name, file in files.items() if world.is_first else ():
            file.write_bytes(found[name].astype("<f4").tobytes())
    prepared = replace(plan.prepared, splits={name: WithReference(splits[name], found[name]) for name in splits})
    return replace(plan, prepared=prepared)
