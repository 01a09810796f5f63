"""Hashes and seeded draws. Stored models and seeded runs depend on their exact values, so they never change."""

import hashlib
import json
from typing import Any

import numpy as np
import pyarrow as pa

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def mix(words: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser (Steele et al. 2014), a bijection on 64-bit words."""
    words = words.astype(np.uint64) + _GOLDEN
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def seeded(counters: np.ndarray, *seeds: int) -> np.ndarray:
    """A random word for each counter, which depends on nothing but it and the seeds."""
    state = np.zeros(1, np.uint64)
    for seed in seeds:
        state = mix(state ^ np.uint64(seed))
    return mix(counters.astype(np.uint64) * _GOLDEN + state)


def shuffled(count: int, *seeds: int) -> np.ndarray:
    """A permutation that, unlike NumPy's own, is the same in every NumPy release."""
    return np.argsort(seeded(np.arange(count), *seeds))


def hash_text(texts: pa.Array) -> np.ndarray:
    """Hash each text's UTF-8 bytes: start from its length, and mix in one little-endian word at a time."""
    texts = texts.cast(pa.large_string())
    if not len(texts):
        return np.zeros(0, np.uint64)
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, texts.offset * 8)
    size = int(offsets[-1] - offsets[0])
    padded = np.zeros(size + 8, np.uint8)
    if size:
        padded[:size] = np.frombuffer(data, np.uint8, size, int(offsets[0]))
    word_at = np.ndarray((size + 1,), "<u8", padded, strides=(1,))
    starts, left = offsets[:-1] - offsets[0], np.diff(offsets)
    hashes = mix(mix(left) ^ (word_at[starts] & _LOW_BYTES[np.minimum(left, 8)]))
    unfinished = np.arange(len(texts))
    while (longer := left > 8).any():
        unfinished, starts, left = unfinished[longer], starts[longer] + 8, left[longer] - 8
        hashes[unfinished] = mix(hashes[unfinished] ^ (word_at[starts] & _LOW_BYTES[np.minimum(left, 8)]))
    return hashes
