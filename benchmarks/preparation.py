"""Rows a second from a raw Criteo-shaped file to encoded data, beside FuxiCTR. Each is timed as a whole process."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from common import CLUSTERS, HERE, arguments, report, run_peer, run_timed
from made_up import criteo_shaped
from pyarrow import csv

PLAIN_CSV = csv.WriteOptions(quoting_style="none", quoting_header="none")
WRITERS = {"csv": partial(csv.write_csv, write_options=PLAIN_CSV), "parquet": pq.write_table}

if __name__ == "__main__":
    parser = arguments(__doc__, peers=True)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--ids", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=["csv"])
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        table = criteo_shaped(options.rows, options.ids)
        files = [Path(folder, f"log.{suffix}") for suffix in options.formats]
        for file in files:
            WRITERS[file.suffix[1:]](table, file)
        del table
        for file in files:
            job = {"task": "ctr", "data": {"train": str(file), "labels": ["label"], "valid_fraction": 0}}
            found = {"FuxiCTR": run_peer(options.peers, "fuxictr_prepare.py", {"train": file})}
            for name, cluster in CLUSTERS.items():
                found[name] = run_timed(
                    sys.executable, HERE / "prepare_only.py", json.dumps(job | {"cluster": cluster})
                )
            timed = {name: run for name, run in found.items() if run}
            first = next(iter(timed.values()))[0]
            rows += [
                [file.suffix[1:], name, f"{took:.1f}", f"{options.rows / took:,.0f}", f"{first / took:.2f}", f"{ids:,}"]
                for name, (took, ids) in timed.items()
            ]
    report(["Format", "Trainer", "Seconds", "Rows a second", "Times the first", "Ids found"], rows)
