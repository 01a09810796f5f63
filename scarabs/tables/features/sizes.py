"""Refusing a job that cannot fit in memory, before anything is allocated for it."""

from collections.abc import Mapping

from scarabs.core.machine import memory_at_hand, require_memory
from scarabs.core.settings.features import Feature
from scarabs.data.source import CHUNK_ROWS

# Encoding holds a chunk's 32-bit numbers by column, stacked, and turned.
_BYTES_WHILE_ENCODING = 3 * 4


def check_encoded_rows(features: Mapping[str, Feature], rows: int) -> None:
    widths = {
        f"data.features.{name}.{key}": width
        for name, feature in features.items()
        for key in ("length", "size")
        if (width := getattr(feature, key, None))
    }
    if widths:
        key, rows = max(widths, key=widths.__getitem__), min(rows, CHUNK_ROWS)
        needed = rows * sum(widths.values()) * _BYTES_WHILE_ENCODING
        require_memory(needed, memory_at_hand(), f"{key} is {widths[key]:,}, so encoding the rows", "Lower it.")
