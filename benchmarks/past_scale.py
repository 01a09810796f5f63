"""How the time and the memory of `data.past` grow with the number of events. Needs Ray.

The events are in no order, and cover 90 days. There is a user for every 50 of them, and an item for every 200.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import HERE, arguments, report
from watching import watched

BLOCK = 100_000


def write_log(events: int, hot_share: float, file: Path) -> None:
    random = np.random.default_rng(0)
    schema = pa.schema(dict.fromkeys(["user", "item", "time", "label"], pa.int64()))
    with pq.ParquetWriter(file, schema) as writer:
        for _ in range(events // BLOCK):
            items = random.integers(events // 200, size=BLOCK) * (random.random(BLOCK) >= hot_share)
            times = 1_700_000_000 + random.integers(90 * 86_400, size=BLOCK)
            columns = [random.integers(events // 50, size=BLOCK), items, times, (random.random(BLOCK) < 0.2) * 1]
            writer.write_table(pa.table(columns, schema=schema))


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--hot", type=float, nargs="+", default=[0.5], help="one item's share of the events")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for hot_share in options.hot:
            for events in options.events:
                write_log(events, hot_share, file := Path(folder, "log.parquet"))
                data = {"train": str(file), "labels": ["label"], "columns": {"time": "time"}, "past": True}
                stored, usage = watched(HERE / "past_only.py", json.dumps({"task": "ctr", "data": data}))
                rows.append([f"{hot_share:.0%}", f"{events:,}", *usage.cells(), f"{int(stored.split()[-1]):,}"])
    header = [
        "Hot share",
        "Events",
        "Seconds",
        "CPU seconds",
        "Driver, MB",
        "A Ray Data worker, MB",
        "Store, MB",
    ]
    report(header, rows)
