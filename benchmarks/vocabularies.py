"""How the time and the memory of preprocessing grow with the number of distinct ids. Needs Ray.

Each id occurs once, except for one in a hundred, which occurs five times. Each row of the table is a whole process.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import HERE, arguments, report
from watching import watched

# For comparison: counting and filtering alone, with Ray Data's own aggregation.
GROUP_BY = """
import sys, ray.data
from ray.data.expressions import col
from scarabs.cluster.workarounds import embedded_ray
from scarabs.core.machine import machine_cores

with embedded_ray(num_cpus=machine_cores()):
    counts = ray.data.read_parquet(sys.argv[1], columns=["C1"]).groupby("C1").count()
    print(counts.filter(expr=col("count()") >= 5).count() + 1)
"""


def write_log(distinct: int, file: Path) -> None:
    random = np.random.default_rng(0)
    numbers = random.permutation(np.append(np.arange(distinct), np.repeat(np.arange(distinct // 100), 4)))
    scattered = (numbers * 2654435761).astype(np.uint32)  # the factor is odd, so they stay distinct
    ids = pa.array(np.frombuffer(scattered.tobytes().hex().encode(), "S8")).cast(pa.string())
    pq.write_table(pa.table({"C1": ids, "label": random.integers(2, size=len(ids))}), file, row_group_size=1 << 17)


def counted(*command: object) -> list[str]:
    printed, usage = watched(*command)
    return [f"{int(printed.split()[-1]) - 1:,}", *usage.cells()]


def rows(sizes: list[int], min_counts: list[int]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        for distinct in sizes:
            write_log(distinct, file := Path(folder, "log.parquet"))
            for least in min_counts:
                data = {"train": str(file), "labels": ["label"], "valid_fraction": 0, "min_count": least}
                found = counted(HERE / "prepare_only.py", json.dumps({"task": "ctr", "data": data}))
                yield [f"{distinct:,}", f"scarabs, min_count {least}", *found]
            yield [f"{distinct:,}", "groupby, min_count 5", *counted("-c", GROUP_BY, file)]


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--ids", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--min-counts", type=int, nargs="*", default=[5, 1])
    options = parser.parse_args()
    report(
        ["Distinct ids", "Counted by", "Kept", "Seconds", "CPU seconds", "Driver, MB", "A Ray Data worker, MB"],
        rows(options.ids, options.min_counts),
    )
