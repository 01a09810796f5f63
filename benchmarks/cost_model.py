"""Estimates for large jobs on 8 to 256 GPUs, and how the same formulas compare with the small runs that were measured.

It runs no job. docs/scale.md explains the terms.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

GPUS = (8, 32, 64, 256)
# Assumed, and never measured
GPUS_IN_A_NODE, GPU_BYTES, GPU_FLOPS = 8, 80e9, 400e12
WITHIN_NODE, BETWEEN_NODES, DISK = 300e9, 12.5e9, 500e6  # bytes a second, for each GPU
TOKENS_IN_A_PASS = 4096
# Fitted to the measured runs
WORKER_OVERHEAD = 1.85e9  # libraries, the loader's windows, and freed memory that is kept
ZERO_TRAFFIC = {2: 8.0, 3: 7.3}  # by stage, the bytes that a pass in bf16 sends for each weight

CRITEO_ROWS, CRITEO_BATCH = 4.4e9, 65_536
# The distinct ids of its 26 columns. Each of its 13 counts looks up two rows more, in small tables.
CRITEO_IDS = (
    *(227_605_432, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 130_229_467, 3_067_956, 405_282, 10),
    *(2_209, 11_938, 155, 4, 976, 14, 292_775_614, 40_790_948, 187_188_510, 590_152, 12_973, 108, 36),
    *[100] * 26,
)


def distinct_ids(examples: float, ids: int) -> float:
    """How many of a column's ids so many examples name, if the kth most common has a share that falls as 1/k."""
    edges = np.unique(np.geomspace(1, ids + 1, 2000).round())
    sizes = np.diff(edges)
    shares = np.diff(np.log(edges)) / np.log(ids + 1) / sizes
    return float(sizes @ -np.expm1(-examples * shares))


@dataclass(frozen=True)
class TableJob:
    columns: Sequence[int]  # the ids of each
    width: int
    dense_weights: float
    batch: int
    buckets: int | None = None  # that each column is hashed to

    @property
    def rows(self) -> int:
        return sum(self.buckets or ids for ids in self.columns)

    def rows_named(self, examples: float) -> float:
        found = np.array([distinct_ids(examples, ids) for ids in self.columns])
        return float(sum(self.buckets * -np.expm1(-found / self.buckets) if self.buckets else found))

    def state_bytes(self, workers: int) -> float:
        """A worker's weights, and AdamW's two moments."""
        return 12 * self.width * self.rows / workers

    def updated_rows(self, workers: int) -> float:
        return self.rows_named(self.batch) / workers

    def sent_bytes(self, workers: int) -> float:
        """For each row that it fetches or serves: the id twice, a vector and a gradient. And DDP's all-reduce."""
        of_rows = self.rows_named(self.batch / workers) * (16 + 8 * self.width)
        return (workers - 1) / workers * (of_rows + 8 * self.dense_weights)


def zero_peak_bytes(weights: float, stage: int, workers: int) -> float:
    """Of a worker with AdamW in a step, without activations. Stage 3 keeps two bytes more for rounding."""
    return weights * (6 + 16 / workers if stage == 2 else 18 / workers)


def zero_sent_bytes(weights: float, stage: int, workers: int) -> float:
    return ZERO_TRAFFIC[stage] * (workers - 1) / workers * weights


def seconds_to_send(size: float, gpus: int) -> float:
    return size / (WITHIN_NODE if gpus <= GPUS_IN_A_NODE else BETWEEN_NODES)


def show(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def comparison() -> Iterable[Sequence[str]]:
    """The measured figures are those of sharding.py, scale.py and zero_memory.py, in docs/benchmarks.md."""
    large, small = (TableJob([10**9] * 26, 16, 26 * 16 * 64, 4096, rows // 26) for rows in (20_000_000, 1_000_000))
    found = [
        (f"Peak GB of a worker, of {workers} (fitted)", (WORKER_OVERHEAD + 2 * large.state_bytes(workers)) / 1e9, peak)
        for workers, peak in ((1, 8.33), (4, 3.75))
    ]
    for workers, sent, updated in (2, 3.11, 39_287), (4, 2.55, 19_659), (8, 1.67, 9_837):
        found.append((f"MB sent in a step by a worker, of {workers}", small.sent_bytes(workers) / 1e6, sent))
        found.append((f"Rows updated by a worker, of {workers}", small.updated_rows(workers), updated))
    for stage, workers, sent in (2, 2, 67.3), (2, 4, 100.9), (3, 2, 61.2), (3, 4, 91.5):
        estimate = zero_sent_bytes(16.8e6, stage, workers) / 1e6
        found.append((f"MB sent under ZeRO-{stage} by a worker, of {workers} (fitted)", estimate, sent))
    for stage, measured in (2, 14.1), (3, 9.6):
        found.append((f"Bytes a weight under ZeRO-{stage}, on 2 workers", zero_peak_bytes(1, stage, 2), measured))
    return ([what, f"{estimate / measured:.2f}"] for what, estimate, measured in found)


def criteo() -> Iterable[Sequence[object]]:
    job = TableJob(CRITEO_IDS, width=11, dense_weights=480_000, batch=CRITEO_BATCH)
    for gpus in GPUS:
        sent, state = job.sent_bytes(gpus), job.state_bytes(gpus)
        seconds = seconds_to_send(sent, gpus) * CRITEO_ROWS / CRITEO_BATCH
        figures = f"{state / 1e9:.1f}", f"{job.updated_rows(gpus):,.0f}", f"{sent / 1e6:.1f}", f"{seconds:.0f}"
        yield gpus, *figures, f"{state / DISK:.0f}"


def fine_tunes() -> Iterable[Sequence[object]]:
    for weights in 7e9, 70e9:
        for gpus in GPUS:
            stage = 2 if zero_peak_bytes(weights, 2, gpus) < 0.75 * GPU_BYTES else 3
            peak, saved = zero_peak_bytes(weights, stage, gpus), 12 * weights / gpus
            computing = 6 * weights * TOKENS_IN_A_PASS / GPU_FLOPS
            sending = seconds_to_send(zero_sent_bytes(weights, stage, gpus), gpus)
            gathering = seconds_to_send(12 * weights, gpus)
            memory = f"{peak / 1e9:.0f}" + (", too much" if peak > 0.75 * GPU_BYTES else "")
            times = f"{computing:.1f}", f"{sending:.1f}", f"{saved / 1e9:.1f}", f"{gathering:.1f}"
            yield f"{weights / 1e9:.0f}B", gpus, stage, memory, *times


if __name__ == "__main__":
    show(["Figure", "Estimate over measurement"], comparison())
    traffic = ["Rows updated in a step", "MB sent in a step", "Seconds sending in an epoch"]
    show(["GPUs", "Table and optimizer, GB", *traffic, "Seconds writing a checkpoint"], criteo())
    seconds = ["Seconds computing a pass", "Seconds sending", "GB that a worker saves", "Seconds gathering them"]
    show(["Model", "GPUs", "ZeRO stage", "Peak GB", *seconds], fine_tunes())
