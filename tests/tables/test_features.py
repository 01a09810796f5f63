import json
from collections import Counter
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import scarabs
from scarabs import InputError
from scarabs.data.formats import text
from scarabs.data.source import BadValue
from scarabs.models import memory
from scarabs.tables.features import sizes, vocabulary
from scarabs.tables.features.id_dropout import IdDropout
from tests.helpers import fit, labelled, train

RANDOM = np.random.default_rng(0)
N = 1000


def encode(encoder, **columns):
    return encoder.features.encode(pa.table(columns))


@pytest.mark.parametrize(
    ("name", "column", "kind"),
    [
        ("a", RANDOM.choice(["p", "q", "NA"], N), "category"),
        ("a", RANDOM.random(N) < 0.5, "category"),
        ("a", RANDOM.integers(5, size=N), "category"),
        ("a", [f"{n:05d}" for n in RANDOM.integers(9999, size=N)], "category"),
        ("a", RANDOM.integers(2**60, 2**62, size=N), "category"),
        ("a", [f"10.0.{n}.1" for n in RANDOM.integers(99, size=N)], "category"),
        ("a", ["[deleted]", "p", "q", "r"] * (N // 4), "category"),
        ("a", [None] * N, "category"),
        ("shopId", RANDOM.integers(900, size=N), "category"),
        ("paid", RANDOM.integers(10**6, size=N), "number"),
        ("a", RANDOM.integers(50, size=N), "integer"),
        ("a", np.where(RANDOM.random(N) < 0.1, np.nan, RANDOM.integers(50, size=N)), "integer"),
        ("a", RANDOM.random(N), "number"),
        ("a", ["1.5", "NA", "2", ""] * (N // 4), "number"),
        ("watch_time", RANDOM.integers(10**5, size=N), "number"),
        ("created_at", RANDOM.integers(1.6e12, 1.7e12, size=N), "timestamp"),
        ("a", ["2025-01-02", "2025-03-04 05:06", None, ""] * (N // 4), "timestamp"),
        ("a", [datetime(2025, 1, 2)] * N, "timestamp"),
        ("a", [[1, 2], []] * (N // 2), "sequence"),
        ("a", ["[1, 2]", "[]"] * (N // 2), "sequence"),
        ("a", ["Comedy|Drama", "War"] * (N // 2), "sequence"),
        ("a", RANDOM.random((N, 3)).tolist(), "vector"),
        ("a", np.eye(5)[RANDOM.integers(5, size=N)].tolist(), "vector"),
        ("a", [json.dumps(row) for row in RANDOM.random((N, 3)).tolist()], "vector"),
    ],
)
def test_kinds_are_inferred_and_stating_them_changes_nothing(name, column, kind):
    table = labelled(**{name: column})
    encoder, _ = fit(table)
    (found,) = encoder.features.columns
    assert found.feature.kind == kind
    assert fit(table, features={name: found.feature})[0].identity() == encoder.identity()


def test_a_slip_among_measurements_does_not_make_them_names():
    odd = ["1.5"] * 99 + ["about 2"]
    with pytest.raises(BadValue, match="is not a number"):
        encode(fit(labelled(a=odd))[0], a=odd)


@given(st.lists(st.sampled_from("abcdefgé"), min_size=2, max_size=50), st.integers(1, 4), st.integers(1, 8))
def test_a_vocabulary_keeps_the_most_frequent_values(items, min_count, max_size):
    encoder, _ = fit(
        labelled(a=items), features={"a": {"kind": "category", "min_count": min_count, "max_size": max_size}}
    )
    counts = Counter(items)
    kept = sorted((item for item in counts if counts[item] >= min_count), key=lambda item: (-counts[item], item))
    rows = {item: row for row, item in enumerate(kept[:max_size], 1)}
    assert encode(encoder, a=[*items, "new"])[0][:, 0].tolist() == [rows.get(item, 0) for item in [*items, "new"]]


def test_values_whose_hashes_collide_keep_their_own_rows(monkeypatch):
    monkeypatch.setattr(vocabulary, "hash_text", lambda texts: np.zeros(len(texts), np.uint64))
    encoder, _ = fit(labelled(a=["p", "q", "r", "p"]))
    assert encode(encoder, a=["r", "q", "p", "new"])[0][:, 0].tolist() == [3, 2, 1, 0]


def test_hashing_spreads_values_and_keeps_their_identity():
    encoder, _ = fit(labelled(a=[1, 2]), features={"a": {"kind": "category", "hash_buckets": 10}})
    ids = encode(encoder, a=range(5000))[0][:, 0]
    assert np.bincount(ids)[0] == 0
    assert 400 < np.bincount(ids)[1:].min() <= np.bincount(ids).max() < 600
    assert encode(encoder, a=["7", "7.0", None])[0][:, 0].tolist() == [ids[7], ids[7], 0]


def test_a_gap_has_its_own_row_only_if_training_had_gaps():
    assert encode(fit(labelled(a=["p", "p", None]))[0], a=[None, "new"])[0].tolist() == [[2], [0]]
    assert encode(fit(labelled(a=["p", "p"]))[0], a=[None, "new"])[0].tolist() == [[0], [0]]


def test_a_skewed_number_becomes_its_rank():
    numbers = np.random.default_rng(1).lognormal(0, 4, 5000)
    encoder, _ = fit(labelled(a=numbers))
    ids, dense = encode(encoder, a=numbers)
    np.testing.assert_allclose(dense[:, 0], (numbers.argsort().argsort() / 5000 - 0.5) * 12**0.5, atol=0.06)
    np.testing.assert_allclose(np.bincount(ids[:, 0])[1:], 5000 / 16, rtol=0.1)
    ids, dense = encode(encoder, a=[None, np.inf, np.nan, 1e300, -1e300])
    assert ids[:, 0].tolist() == [0, 0, 0, 16, 1]
    np.testing.assert_allclose(dense[:, 0], [0, 0, 0, 3**0.5, -(3**0.5)], atol=0.01)


def test_buckets_follow_their_boundaries_in_any_float_type():
    encoder, _ = fit(labelled(a=[0.0, 1.0]), features={"a": {"kind": "bucket", "boundaries": [0.7, 10]}})
    numbers = [None, 0.69, 0.7, 9.9, 10]
    for column in (numbers, pa.array(numbers, pa.float32()), [number and str(number) for number in numbers]):
        assert encode(encoder, a=column)[0][:, 0].tolist() == [0, 1, 2, 2, 3]


@given(
    st.lists(st.none() | st.lists(st.none() | st.integers(0, 9), max_size=7), min_size=1),
    st.integers(1, 5),
    st.booleans(),
)
def test_a_sequence_keeps_its_end_and_pads_the_rest(lists, length, keeps_last):
    feature = {"kind": "sequence", "length": length, "keep": "last" if keeps_last else "first"}
    encoder, _ = fit(labelled(a=[[0, 1, 2], [3, 4, 5]]), features={"a": feature})
    for found, items in zip(encode(encoder, a=pa.array(lists, pa.list_(pa.int64())))[0], lists, strict=True):
        rows = [item + 1 if item < 6 else 0 for item in items or [] if item is not None]
        rows = rows[-length:] if keeps_last else rows[:length]
        assert found.tolist() == rows + [-1] * (length - len(rows))


def test_a_history_shares_its_items_table():
    encoder, _ = fit(labelled(item_id=[5, 6], hist_item_id=[["7"], ["7", "5"]]))
    assert [field["tables"] for field in encoder.features.layout()["fields"]] == [[0], [0]]
    assert encode(encoder, item_id=[7], hist_item_id=[[7, 6]])[0].tolist() == [[2, 2, 3]]
    with pytest.raises(InputError, match=r"data.features.b.share is 'itme'.*Did you mean 'item'"):
        fit(labelled(item=[1, 2], b=[[1], [2]]), features={"b": {"kind": "sequence", "share": "itme"}})


@given(st.datetimes(datetime(1950, 1, 1), datetime(2100, 1, 1)))
def test_a_timestamp_becomes_its_places_in_the_calendar(time):
    feature = {"kind": "timestamp", "parts": ["hour", "weekday", "day", "month"], "timeline": False}
    encoder, _ = fit(labelled(a=["2025-01-01"] * 2), features={"a": feature})
    assert encode(encoder, a=[time, None])[0].tolist() == [
        [time.hour + 1, time.isoweekday(), time.day, time.month],
        [0] * 4,
    ]


@pytest.mark.parametrize("pattern", ["%Y%m%d%H", "%Y%m%d%H%M%S"])
def test_a_time_written_as_digits_is_not_taken_for_seconds(pattern):
    times = [int(datetime(2024, 1, 1, hour).strftime(pattern)) for hour in (0, 12)]
    assert encode(fit(labelled(time=times))[0], time=times)[0][:, :2].tolist() == [[1, 1], [13, 1]]


def test_a_vector_is_standardised_and_its_size_is_held():
    encoder, _ = fit(labelled(a=[[0.5, 2.5], [2.5, 0.5]]))
    ids, dense = encode(encoder, a=[[0.5, 3.5], None, [np.nan, 2.5]])
    assert (ids.tolist(), dense.tolist()) == ([[1], [0], [1]], [[-1, 2], [0, 0], [0, 1]])
    with pytest.raises(BadValue, match="3 numbers, not 2"):
        encode(encoder, a=[[1.0, 2.0, 3.0]])


def test_a_nested_column_is_refused_with_the_fix():
    with pytest.raises(InputError, match=r"row 2, column 'a'.*data\.ignore"):
        fit(labelled(a=[None, [[1], [2]]]))


def test_preprocessing_depends_on_neither_format_nor_division(clicks, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 20_000)
    table = clicks.rename_columns({"click": "y"}).append_column("noise", [np.random.default_rng(0).random(len(clicks))])
    whole, _ = fit(table)
    frame = table.to_pandas().sample(frac=1, random_state=0)
    frame["item_history"] = frame["item_history"].map(list)
    frame[:1].to_csv(tmp_path / "1.csv", index=False)
    frame[1:900].astype({"user_id": float}).to_csv(tmp_path / "2.tsv.gz", sep="\t", index=False)
    frame[900:1500].astype({"time": str}).to_json(
        tmp_path / "3.jsonl", orient="records", lines=True, double_precision=15
    )
    frame[1500:2500].to_csv(tmp_path / "4.csv", index=False)
    pq.write_table(
        pa.Table.from_pandas(frame[2500:].astype({"user_id": str, "topic": "category"})), tmp_path / "5.parquet"
    )
    assert fit(tmp_path)[0].identity() == whole.identity()


@pytest.mark.parametrize("pair", [(0, 1), (-1, 1), (False, True), ("no", "yes"), ("No", "Yes"), (0.0, 1.0)])
def test_labels_come_back_as_they_were_written(pair):
    table = pa.table({"a": ["p"] * 3, "y": [pair[1], pair[0], pair[0]]})
    (label,) = fit(table)[0].targets.labels
    assert label.encode(table["y"].chunk(0)).tolist() == [1, 0, 0]
    assert label.predictions({"logits": np.array([-1.0, 1.0])})["prediction"].to_pylist() == list(pair)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 2], "row 3, column 'y': the label '2' is neither class"),
        ([0, 1, 0.5], "row 3, column 'y': the label '0.5'"),
        ([0, None, 1], "row 2, column 'y': the label is missing"),
        ([0, 1, float("nan")], "row 3, column 'y': the label is missing"),
        ([0, 0, 1, -1], "row 4, column 'y': the label '-1' is a third value"),
        (["no", "yes", "yes", "1"], "row 4, column 'y': the label '1' is a third value"),
        ([1, 1], "both classes"),
    ],
)
def test_a_label_that_is_not_binary_is_refused(labels, message):
    with pytest.raises(InputError, match=message):
        fit(pa.table({"a": ["p"] * len(labels), "y": labels}))


def test_suspicious_columns_are_pointed_out():
    random, y = np.random.default_rng(0), np.arange(N) % 2
    columns = {
        "request": [f"r{row}" for row in range(N)],
        "row": np.arange(N),
        "outcome": np.where(y, "bought", "left"),
        "dwell": y + random.random(N) / 2,
        "amount": np.where(y, random.random(N), np.nan),
        "nothing": [None] * N,
        "age": [str(age) if age > 5 else "unknown" for age in random.integers(80, size=N)],
        "useful": y + random.normal(size=N),
        "user": [f"u{user}" for user in random.integers(600, size=N)],
    }
    warnings = {message.split("'")[1]: message for message in fit(labelled(**columns))[1].warnings}
    expected = dict.fromkeys(["request", "row"], "unique per row") | {"nothing": "is empty"}
    expected |= dict.fromkeys(["outcome", "dwell", "amount"], "gives the label away")
    assert warnings.keys() == expected.keys()
    assert all(words in warnings[name] for name, words in expected.items())


def test_id_dropout_follows_the_row_and_spares_padding():
    rows = 40_000
    table = labelled(a=[f"u{row % 40}" for row in range(rows)], h=[[1]] * rows, n=np.linspace(0, 1, rows))
    encoder, _ = fit(table, features={"h": {"kind": "sequence", "length": 2}})
    ids, drop = encoder.features.encode(table)[0], IdDropout(encoder.features, 0.2, seed=1)

    def dropped(numbers, epoch):
        copy = ids[numbers]
        drop(copy, numbers, epoch)
        return copy

    first = dropped(np.arange(rows), 0)
    assert (first[:, 0] == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert (first[:, 2:] == ids[:, 2:]).all()
    assert (dropped(np.arange(500, 0, -1), 0) == first[500:0:-1]).all()
    assert (dropped(np.arange(rows), 1) != first).any()


def test_an_outlier_leaves_the_other_magnitudes_alone_and_is_bounded():
    numbers = np.random.default_rng(0).normal(size=N)
    encoder, _ = fit(labelled(a=np.append(numbers, [1e12] + [-9999] * 50)))
    assert encode(encoder, a=numbers)[1][:, 1].std() > 0.7
    assert np.abs(encode(encoder, a=[1e300, -1e300, 1e12])[1]).max() < 6


def test_a_time_keeps_its_place_in_the_year_and_a_later_one_counts_as_the_latest():
    days = np.datetime64("2022-01-01") + np.arange(800)
    encoder, _ = fit(labelled(a=days))
    assert encoder.features.columns[0].parts == ["hour", "weekday", "day", "month", "week"]
    ids, dense = encode(encoder, a=np.array([days[-1], "2090-03-10"], "datetime64[D]"))
    assert (ids[0, 2:].tolist(), dense[0].tolist()) == (ids[1, 2:].tolist(), dense[1].tolist())
    assert fit(labelled(a=days[:60]))[0].features.columns[0].parts == [
        "hour",
        "weekday",
    ]  # May would find no trained row


def case(name, rows=3000):
    """A column, and a label that it decides."""
    random = np.random.default_rng(0)
    if name == "time line":
        days = np.datetime64("2020-01-01") + random.integers(1800, size=rows)
        return days.astype(str), days >= np.datetime64("2023-01-01")
    if name == "magnitude":
        return (numbers := random.lognormal(1, 1.5, rows)), 3 * numbers
    if name == "ids":
        ids = random.integers(rows // 4, size=rows)
        return np.where(random.random(rows) < 0.02, np.nan, ids), random.permutation(rows)[ids] % 2
    words = random.integers(600, size=(rows, 8))
    spelt = [("", 0x4E00), (" ", 0xA000)][name == "words"]
    texts = [spelt[0].join(chr(spelt[1] + word) for word in row) for row in words]
    return texts, (words % 2).sum(1) > 4


@pytest.mark.parametrize(
    ("name", "least"), [("time line", 0.99), ("magnitude", 0.95), ("ids", 0.85), ("words", 0.9), ("chinese", 0.8)]
)
def test_what_a_column_knows_is_learnt(name, least, tmp_path):
    rows, is_number = pa.table(case(name), ["a", "y"]), name == "magnitude"
    data, task = (
        {"train": rows[500:], "valid": rows[:500], "labels": ["y"]},
        "tabular_regression" if is_number else "ctr",
    )
    result = train(tmp_path, data, task=task, max_steps=60, eval_every=60, save_every=60, learning_rate=0.02)
    assert result.metrics["valid"]["r2" if is_number else "roc_auc"] > least


def test_a_quantity_that_repeats_by_chance_gets_no_rows_of_its_own():
    numbers = np.random.default_rng(0).integers(1000, size=3000)
    liked = np.random.default_rng(1).random(3000) < numbers / 1000
    assert fit(pa.table({"a": numbers, "y": liked}))[0].features.columns[0].feature.kind == "number"


@pytest.mark.parametrize(
    ("features", "keys", "message"),
    [
        ({"a": {"kind": "category", "hash_buckets": 200_000_000}}, {}, r"12\.0 GB.*data\.features\.a\.hash_buckets"),
        ({"a": {"kind": "sequence", "length": 10**9}}, {}, r"data\.features\.a\.length.*12\.0 GB"),
        ({"a": {"kind": "sequence", "length": 10**7}}, {}, r"data\.features\.a\.length.*24\.0 GB"),
        ({"a": {"kind": "vector", "size": 10**10}}, {}, r"data\.features\.a\.size"),
        ({}, {"config": {"embedding_size": 10**9}}, r"model\.config"),
        ({}, {"config": {"hidden_units": [10**5, 10**5]}}, r"160\.0 GB.*model\.config"),
        ({"a": {"kind": "sequence", "length": 20_000}}, {"config": {"embedding_size": 1000}}, r"train\.batch_size"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_with_both_sizes(features, keys, message, tmp_path, monkeypatch):
    for module in sizes, memory:
        monkeypatch.setattr(module, "memory_at_hand", lambda: 8e9)
    data = {"train": labelled(a=[1, 2] * 100), "labels": ["y"], "features": features, "valid_fraction": 0}
    with pytest.raises(InputError, match=message) as refusal:
        train(tmp_path, data, embedding_update="lazy", **keys)
    assert "8.0 GB is at hand" in str(refusal.value)


def test_scoring_says_when_a_column_is_unknown_or_empty(tmp_path, capsys):
    rows = labelled(city=["Rome", "Oslo", "Lima", "Bern", None] * 40, age=np.arange(200.0) / 3, tags=[[1, 2]] * 200)
    model = scarabs.load(train(tmp_path, {"train": rows, "valid": rows, "labels": ["y"]}).model_dir)
    capsys.readouterr()
    model.evaluate(rows)
    model.predict({"city": "Nice", "age": None, "tags": []})
    assert capsys.readouterr().err == ""
    broken = labelled(city=["ROME"] * 20, age=[None] * 20, tags=[[1]] * 20)
    for score in model.evaluate, model.predict, lambda table: model.predict(table.to_pylist()):
        score(broken)
        said = " ".join(capsys.readouterr().err.split())
        assert "'city' is unknown or empty in 100% of the 20 given rows, against 20% in validation" in said
        assert ("'age'" in said, "'tags'" in said) == (True, False)


def test_only_words_that_bear_on_the_label_are_spared_the_penalty():
    texts, labels = case("words")
    for column, penalty in (labels, 0), (np.roll(labels, 1), None):
        (table,) = fit(pa.table({"a": texts, "y": column}))[0].features.layout()["tables"]
        assert table.get("penalty") == penalty
