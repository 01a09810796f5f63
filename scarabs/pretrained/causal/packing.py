"""Sequences of tokens as the rows of a batch.

In the cache, a token that the model should learn to predict is its id, and any other is its id's complement.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

TOKENS_IN_A_PASS = 4096
# Without variable-length attention, a row's mask and attention grow with the square of its width.
ROW_TOKENS = 384
MASKED_ROW_TOKENS = 4096  # where only the mask does
_SHARING_TOKENS = 512  # of the answers that read one copy of their prompt


def token_column(sequences: Sequence[np.ndarray]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, sequences)], dtype=np.int64)
    return pa.LargeListArray.from_arrays(offsets, np.concatenate([np.zeros(0, np.int32), *sequences], dtype=np.int32))


def sequences_in(table: pa.Table, name: str) -> list[np.ndarray]:
    column = table[name].combine_chunks()
    return np.split(column.flatten().to_numpy(), np.cumsum(column.value_lengths().to_numpy())[:-1])


def ids_of(tokens: np.ndarray) -> np.ndarray:
    return np.maximum(tokens, ~tokens)


def split_answer(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All that comes before the last run of learnt tokens, and that run."""
    start = np.flatnonzero(tokens < 0)[-1] + 1 if (tokens < 0).any() else 1
    return tokens[:start], tokens[start:]


def with_last_token_read(tokens: np.ndarray, limit: int) -> np.ndarray:
    """A last token predicts nothing, so it is no input unless one that is not learnt follows it."""
    return np.append(tokens, np.int32(~0)) if len(tokens) <= limit else tokens


def _rows(lengths: list[int], width: int) -> list[list[int]]:
    """First fit, longest first."""
    rows, room = list[list[int]](), list[int]()
    for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        row = next((row for row, left in enumerate(room) if left >= lengths[at]), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(width)
        rows[row].append(at)
        room[row] -= lengths[at]
    return rows


def _tightest_rows(lengths: list[int], limit: int) -> list[list[int]]:
    def size(rows: list[list[int]]) -> int:
        return len(rows) * max(sum(lengths[at] for at in row) for row in rows)

    longest = max(lengths)
    widths = np.unique(np.linspace(longest, min(max(ROW_TOKENS, longest * 5 // 4), max(limit, longest)), 8, dtype=int))
    return min((_rows(lengths, width) for width in widths), key=size)


def packed(sequences: Sequence[np.ndarray], layout: str, limit: int) -> dict[str, np.ndarray]:
    """`layout` is "apart" for a row each, "rows" to share rows of up to `limit` tokens, or "flat" for one row.
    "masked" is flat while the row's mask stays small.

    `places` are the positions whose next token counts, `targets` those tokens, and `owners` their sequences.
    `is_token` is false for padding.
    """
    lengths = [len(tokens) - 1 for tokens in sequences]
    if layout == "masked":
        layout = "flat" if sum(lengths) <= MASKED_ROW_TOKENS else "rows"
    rows = [list(range(len(lengths)))] if layout == "flat" else [[at] for at in range(len(lengths))]
    rows = _tightest_rows(lengths, limit) if layout == "rows" else rows
    width, longest = max(sum(lengths[at] for at in row) for row in rows), max(lengths)
    inputs, positions = np.zeros((2, len(rows), width), np.int64)
    is_token = np.zeros((len(rows), width), bool)
    places, targets = [np.zeros(0, np.int64)] * len(lengths), [np.zeros(0, np.int64)] * len(lengths)
    for number, row in enumerate(rows):
        start = 0
        for at in row:
            tokens, end = sequences[at], start + lengths[at]
            inputs[number, start:end] = ids_of(tokens)[:-1]
            # Padding continues the last sequence, which cannot see it. A row of one sequence then needs no mask.
            # It stays within the longest, since LongRoPE rescales a whole pass by its highest position.
            positions[number, start:] = np.arange(width - start) % longest
            counted = np.flatnonzero(tokens[1:] >= 0)
            places[at], targets[at], start = number * width + start + counted, tokens[1:][counted], end
        is_token[number, :start] = True
    return {
        "input_ids": inputs,
        "position_ids": positions,
        "is_token": is_token,
        "places": np.concatenate(places),
        "targets": np.concatenate(targets, dtype=np.int64),
        "owners": np.repeat(np.arange(len(places)), list(map(len, places))),
    }


def with_shared_prompts(sequences: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """As `packed`, in one row, where neighbours with the same prompt read one copy of it. That takes a mask."""
    inputs, positions, owners, copies, places = [], [], [], [], []
    shared, shared_at, answer_tokens, end = np.zeros(0), 0, 0, 0
    parts = list(map(split_answer, sequences))
    for number, (prompt, answer) in enumerate(parts):
        # Attention is computed between all answers of a copy, and then masked.
        if not np.array_equal(prompt, shared) or answer_tokens + len(answer) > max(_SHARING_TOKENS, len(prompt)):
            shared, shared_at, answer_tokens = prompt, end, 0
            inputs.append(ids_of(prompt))
            positions.append(np.arange(len(prompt)))
            owners.append(np.full(len(prompt), -1))
            copies.append(np.full(len(prompt), shared_at))
            end += len(prompt)
        read = np.arange(len(answer) - 1)
        inputs.append(answer[:-1])
        positions.append(len(prompt) + read)
        owners.append(np.full(len(read), number))
        copies.append(np.full(len(read), shared_at))
        places.append(np.append(shared_at + len(prompt) - 1, end + read))
        answer_tokens, end = answer_tokens + len(answer), end + len(read)
    owner, copy = np.concatenate(owners), np.concatenate(copies)
    sees = np.tril((copy == copy[:, None]) & ((owner == -1) | (owner == owner[:, None])))
    return {
        "input_ids": np.concatenate(inputs, dtype=np.int64)[None],
        "position_ids": np.concatenate(positions)[None],
        "attention_mask": sees[None, None],
        "places": np.concatenate(places),
        "targets": np.concatenate([answer for _, answer in parts], dtype=np.int64),
        "owners": np.repeat(np.arange(len(places)), list(map(len, places))),
    }
