from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scarabs.core.storage import Place
from scarabs.data.cache import Split, column_matrix, matrix_column, write_part
from scarabs.data.loader import evaluation_batches, shares_of_whole_batches, training_batches
from scarabs.data.order import Order


def numbered_split(folder, rows, parts=3, width=1):
    written = []
    for index, numbers in enumerate(np.array_split(np.arange(rows, dtype=np.int32), min(parts, rows))):
        table = pa.table({"ids": matrix_column(np.repeat(numbers[:, None], width, axis=1))})
        written.append(write_part(Place.of(folder), f"{parts}-{index}.arrow", table))
    return Split(Place.of(folder), written)


def lengths(table):
    return column_matrix(table, "ids")[:, 0] % 50


def batches(split, order, steps, start=0, rank=0, workers=1, grouped=False):
    read = partial(shares_of_whole_batches, lengths=lengths) if grouped else training_batches
    taken = islice(read(split, order, start, rank, workers), steps)
    return [[] if batch.is_dummy else column_matrix(batch.table, "ids")[:, 0].tolist() for batch in taken]


@given(st.integers(1, 300), st.integers(1, 150), st.integers(1, 4), st.integers(1, 400), st.data())
def test_batches_depend_on_the_step_alone_and_cover_each_epoch(tmp_path, rows, size, workers, window, data):
    split, order = numbered_split(tmp_path, rows), Order(rows, size, seed=1, window_rows=window)
    steps, grouped = order.steps_per_epoch, data.draw(st.booleans())
    alone = batches(split, order, 2 * steps, grouped=grouped)
    for epoch in (alone[:steps], alone[steps:]):
        assert sorted(row for batch in epoch for row in batch) == list(range(rows))
    assert [len(batch) for batch in alone] == [order.size_of(step) for step in range(2 * steps)]
    start = data.draw(st.integers(0, 2 * steps - 1))
    shares = [batches(split, order, 2 * steps - start, start, rank, workers, grouped) for rank in range(workers)]
    assert [[row for share in step for row in share] for step in zip(*shares, strict=True)] == alone[start:]


@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 5))
def test_evaluation_sees_every_row_once(tmp_path, rows, size, workers):
    split = numbered_split(tmp_path, rows)
    tables = [batch.table for rank in range(workers) for batch in evaluation_batches(split, size, rank, workers)]
    assert column_matrix(pa.concat_tables(tables), "ids")[:, 0].tolist() == list(range(rows))


def test_the_order_changes_with_seed_and_epoch():
    first, second = Order(1000, 100, seed=1), Order(1000, 100, seed=2)
    assert len({frozenset(order.window(step)[0]) for order in (first, second) for step in (0, 10)}) == 4


def test_a_sorted_file_is_mixed_in_every_batch():
    order = Order(3_000_000, 4096, seed=0)
    for step in (0, 300, 700):
        tenths = np.bincount(order.window(step)[0] // 300_000, minlength=10) / 4096
        np.testing.assert_allclose(tenths, 0.1, atol=0.03)


def test_a_worker_reads_about_its_own_share(tmp_path):
    rows, width = 1_000_000, 40
    split, order = numbered_split(tmp_path, rows, width=width), Order(rows, 4096, seed=0)
    split.take(np.concatenate([batch[: len(batch) // 4] for batch in order.window(0)]))
    assert split.bytes_read / (rows * width * 4) == pytest.approx(0.25, abs=0.06)


def test_a_digest_follows_the_rows_and_not_the_parts(tmp_path):
    assert numbered_split(tmp_path, 100, parts=1).digest == numbered_split(tmp_path, 100, parts=7).digest
    split = numbered_split(tmp_path, 100, parts=2)
    assert Split(split.folder, split.parts[::-1]).digest != split.digest


def test_grouped_batches_hold_similar_lengths_in_no_order(tmp_path):
    found = np.array(batches(numbered_split(tmp_path, 1024), Order(1024, 16, seed=1), 128, grouped=True))
    assert np.ptp(found % 50, axis=1).max() <= 4
    assert abs(np.corrcoef(np.arange(128) % 32, (found % 50).mean(1))[0, 1]) < 0.3
    assert not {*map(frozenset, found[:64])} & {*map(frozenset, found[64:])}
