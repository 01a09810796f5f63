"""Rows that tasks spill come back whole, with equal keys together."""

from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scarabs import InputError
from scarabs.core.storage import Place
from scarabs.data import shuffle

KEYS = {
    "hashes": (pa.uint64(), st.integers(0, 20) | st.integers(2**64 - 20, 2**64 - 1)),
    "bytes": (pa.large_binary(), st.lists(st.sampled_from([0, 1, 255]), max_size=3).map(bytes)),
}


@pytest.mark.parametrize("name", KEYS)
@given(data=st.data())
def test_every_row_is_in_one_range_and_the_ranges_are_in_order(name, data, tmp_path, monkeypatch):
    for constant, value in {"TASK_ROWS": 12, "BATCH_ROWS": 3, "MOST_OVERLAPPING": 2}.items():
        monkeypatch.setattr(shuffle, constant, value)
    kind, keys = KEYS[name]
    tasks = data.draw(st.lists(st.lists(keys, max_size=20), max_size=6))
    tables = [pa.table({"key": pa.array(own, kind), "task": [task] * len(own)}) for task, own in enumerate(tasks)]
    spills = [one for table in tables for one in shuffle.spill(Place.of(tmp_path), table)]
    ranges = shuffle.even_ranges(shuffle.consolidated(spills, map))
    found = [[(row["key"], row["task"]) for row in part.table().to_pylist()] for part in ranges]
    expected = [(key, task) for task, own in enumerate(tasks) for key in own]
    assert Counter(row for rows in found for row in rows) == Counter(expected)
    distinct = [key for rows in found for key in sorted({key for key, _ in rows})]
    assert distinct == sorted({key for key, _ in expected})


def test_a_file_that_another_node_wrote_to_its_own_disk_is_explained(tmp_path):
    spills = shuffle.spill(Place.of(tmp_path), pa.table({"key": [1]}))
    shuffle.discard(spills)
    with pytest.raises(InputError, match=r"cannot see .* all of them mount"):
        shuffle.even_ranges(spills)[0].table()
