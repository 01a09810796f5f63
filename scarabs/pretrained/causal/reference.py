"""What the first model makes of each example. It is computed once and cached, so no second model stays in memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from scarabs.core.checksums import checksum
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.training.engines.engine import Engine
from scarabs.training.engines.freeing import free_engine
from scarabs.training.plan import Channel, Plan
from scarabs.training.scoring import observe_split
from scarabs.training.tasks.objective import Objective
from scarabs.training.world import World


class WithReference(Split):
    def __init__(self, split: Split, reference: np.ndarray, names: Sequence[str]) -> None:
        super().__init__(split.folder, split.parts)
        self.reference, self.names = reference.reshape(len(split), len(names)), names

    def take(self, rows: np.ndarray) -> pa.Table:
        table = super().take(rows)
        for name, scores in zip(self.names, self.reference[rows].T, strict=True):
            table = table.append_column(name, pa.array(scores))
        return table


def with_reference(
    plan: Plan,
    objective: Objective,
    names: Sequence[str],
    world: World,
    first_engine: Callable[[], Engine],
    channel: Channel,
) -> Plan:
    """The objective's `probe` gives an example's `scores`, which become the columns `names`."""
    splits = plan.prepared.splits
    files = {name: plan.prepared.folder / f"{name}-reference-{plan.job.train.precision}.f32" for name in splits}
    cached = {name: _read(file) for name, file in files.items()}
    found = {name: scores for name, scores in cached.items() if scores is not None}
    if not all(world.gather(len(found) == len(splits))):
        if world.is_first:
            channel.send("noted", message="Scoring every example with the reference model, once.")
        engine = first_engine()
        try:
            model = engine.model.eval()
            found = {
                name: observe_split(objective, objective.probe, model, engine, plan, name, for_all=True)["scores"]
                for name in splits
            }
        finally:
            free_engine(engine)
        if world.is_first:
            for name, file in files.items():
                content = found[name].astype("<f4").tobytes()
                file.write_bytes(checksum(content).encode() + content)
    splits = {name: WithReference(splits[name], found[name], names) for name in splits}
    return replace(plan, prepared=replace(plan.prepared, splits=splits))


def _read(file: Place) -> np.ndarray | None:
    """`None` if it is missing or damaged. Its checksum comes first, in 16 digits."""
    stored = file.read_bytes() if file.exists() else b""
    return np.frombuffer(stored, "<f4", offset=16) if stored[:16] == checksum(stored[16:]).encode() else None
