"""Large inputs that are made on the spot."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa

# How the 26 columns' distinct values are spread, from a few to a third of all.
SHARES = np.geomspace(1e-5, 1, 26) / np.geomspace(1e-5, 1, 26).sum()


def id_counts(ids: int) -> list[int]:
    return [max(round(share * ids), 3) for share in SHARES]


def _long_tailed(random: np.random.Generator, size: int, rows: int) -> np.ndarray:
    return (size ** random.random(rows)).astype(np.int64) - 1


def criteo_shaped(rows: int, ids: int) -> pa.Table:
    """13 skewed counts and 26 columns of hashes with long tails, both with gaps. Every id occurs."""
    random = np.random.default_rng(0)
    columns = {"label": pa.array((random.random(rows) < 0.25).astype(np.int8))}
    for number in range(1, 14):
        counts = random.lognormal(number / 3, 1.5, rows).astype(np.int64)
        columns[f"I{number}"] = pa.array(counts, mask=random.random(rows) < 0.2)
    for number, size in enumerate(id_counts(ids), 1):
        hashes = pa.array([f"{value:08x}" for value in random.choice(2**32, size, replace=False)])
        chosen = np.concatenate([np.arange(size), _long_tailed(random, size, rows - size)])
        is_gap = np.concatenate([np.zeros(size, bool), random.random(rows - size) < 0.05])
        order = random.permutation(rows)
        columns[f"C{number}"] = hashes.take(pa.array(chosen[order], mask=is_gap[order]))
    return pa.table(columns)


def numbered_clicks(rows: int, sizes: dict[str, int]) -> pa.Table:
    """Ids from 1 to each column's size. Each adds a weight of its own to the click's logit."""
    random = np.random.default_rng(0)
    ids = {name: _long_tailed(random, size, rows) + 1 for name, size in sizes.items()}
    logits = sum(random.normal(0, 0.25, sizes[name] + 1)[found] for name, found in ids.items())
    return pa.table({"label": (random.logistic(size=rows) < logits - logits.mean() - 1).astype(np.int8)} | ids)


def repeated_text(data: Path, megabytes: int, file: Path) -> Path:
    """Four sets over and over, a document a line. A round is longer than what scarabs tokenizes at once."""
    sets = "fairy_tales", "tiny_shakespeare", "rotten_tomatoes", "banking77"
    rows = (
        line for name in sets for line in gzip.decompress((data / name / "train.jsonl.gz").read_bytes()).splitlines()
    )
    lines = "".join(json.dumps({"text": json.loads(row)["text"]}, ensure_ascii=False) + "\n" for row in rows).encode()
    text = lines * (megabytes * 10**6 // len(lines) + 1)
    file.write_bytes(text[: text.index(b"\n", megabytes * 10**6) + 1])
    return file
