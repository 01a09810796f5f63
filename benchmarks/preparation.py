"""Rows a second from a raw Criteo-shaped file to encoded data, beside FuxiCTR. Each is timed as a whole process."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import HERE, arguments, report, run_timed
from pyarrow import csv

# How the 26 columns' distinct values are spread, from a few to a third of all.
SHARES = np.geomspace(1e-5, 1, 26) / np.geomspace(1e-5, 1, 26).sum()


def criteo_shaped(rows: int, ids: int) -> pa.Table:
    """13 skewed counts and 26 columns of hashes with long tails, both with gaps."""
    random = np.random.default_rng(0)
    columns = {"label": pa.array((random.random(rows) < 0.25).astype(np.int8))}
    for number in range(1, 14):
        counts = random.lognormal(number / 3, 1.5, rows).astype(np.int64)
        columns[f"I{number}"] = pa.array(counts, mask=random.random(rows) < 0.2)
    for number, share in enumerate(SHARES, 1):
        size = max(round(share * ids), 3)
        hashes = pa.array([f"{value:08x}" for value in random.choice(2**32, size, replace=False)])
        chosen = np.concatenate([np.arange(size), (size ** random.random(rows - size)).astype(np.int64) - 1])
        is_gap = np.concatenate([np.zeros(size, bool), random.random(rows - size) < 0.05])
        order = random.permutation(rows)
        columns[f"C{number}"] = hashes.take(pa.array(chosen[order], mask=is_gap[order]))
    return pa.table(columns)


if __name__ == "__main__":
    parser = arguments(__doc__, peers=True)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--ids", type=int, default=1_000_000)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        table, files = criteo_shaped(options.rows, options.ids), [Path(folder, "log.csv"), Path(folder, "log.parquet")]
        csv.write_csv(table, files[0], csv.WriteOptions(quoting_style="none", quoting_header="none"))
        pq.write_table(table, files[1])
        for file in files:
            theirs, their_ids = run_timed(options.peers, HERE / "peers/fuxictr_prepare.py", file)
            ours, our_ids = run_timed(sys.executable, HERE / "prepare_only.py", file)
            rates = [f"{options.rows / seconds:,.0f} ({seconds:.1f} s)" for seconds in (theirs, ours)]
            rows.append([file.suffix[1:], *rates, f"{theirs / ours:.2f}", f"{their_ids:,} / {our_ids:,}"])
    report(["Format", "FuxiCTR, rows a second", "scarabs", "Ratio", "Ids found"], rows)
