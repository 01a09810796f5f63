"""The cost of a DeepFM step with 2 and with 20 million embedding rows. Ids are uniform, the worst case for caches."""

from statistics import median

import numpy as np
import pyarrow as pa
from common import arguments, report, train

FIELDS, STEPS, TABLE_ROWS = 26, 100, (2_000_000, 20_000_000)


def step_seconds(table: pa.Table, rows: int, hidden_units: list[int]) -> float:
    features = {name: {"kind": "category", "hash_buckets": rows // FIELDS} for name in table.column_names[1:]}
    job = {
        "data": {"train": table, "labels": ["label"], "features": features, "valid_fraction": 0},
        "model": {"config": {"hidden_units": hidden_units}},
        "train": {"batch_size": 4096, "max_steps": STEPS},
        "cluster": {"workers": 0},
    }
    return train(job).train_seconds / STEPS


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    # A small network leaves little but the table's own cost, as fast matrix hardware would.
    parser.add_argument("--units", type=int, nargs="+", default=[64], help="of the hidden layers")
    options, random, size = parser.parse_args(), np.random.default_rng(0), 4096 * STEPS
    table = pa.table(
        {"label": random.random(size) < 0.3} | {f"C{n}": random.integers(2**40, size=size) for n in range(FIELDS)}
    )
    step_seconds(table, TABLE_ROWS[0], options.units)  # or the smaller table alone would pay for the warm-up
    rounds = [[step_seconds(table, count, options.units) for count in TABLE_ROWS] for _ in range(options.rounds)]
    small, large = map(median, zip(*rounds, strict=True))
    row = [options.units, f"{small * 1000:.1f}", f"{large * 1000:.1f}", f"{large / small:.2f}"]
    report(["Hidden units", "2 million rows, ms a step", "20 million", "Ratio"], [row])
