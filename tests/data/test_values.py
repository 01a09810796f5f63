import json
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from scarabs.core import metrics
from scarabs.core.hashing import hash_text, mix
from scarabs.data import histogram, values
from scarabs.data.histogram import Histogram
from scarabs.data.source import BadValue


def keys(items, kind=None):
    found = values.keys(pa.array(items, kind))
    return found.texts.take(found.codes).to_pylist()


@given(st.integers(-(2**53), 2**53))
def test_a_whole_number_has_one_key(number):
    forms = [number, float(number), str(number), f"{number}.0", f" {number} ", repr(float(number)), Decimal(number)]
    assert {keys([form])[0] for form in forms} == {str(number)}


@given(st.floats(1e-9, 1e9))
def test_a_fraction_has_one_key(number):
    assert keys([number]) == keys([repr(number)])


def test_different_values_keep_different_keys():
    texts = ["007", "7", "1e5", "100000", "NA", "na", "1.10", "1.1", "18446744073709551617", "18446744073709551616"]
    assert keys(texts) == texts


def test_accents_flags_dates_and_gaps_have_one_key():
    assert keys(["e\u0301", None]) == ["\xe9", ""]
    assert keys([True, False]) == keys(["True", "FALSE"]) == ["true", "false"]
    assert keys([date(2025, 1, 2)]) == keys([datetime(2025, 1, 2)]) == ["2025-01-02"]
    assert keys([None, float("nan"), float("inf")]) == keys([None, "", " "]) == keys([None] * 3) == [values.GAP] * 3


def test_what_is_not_finite_is_a_gap():
    found = values.numbers(pa.array(["1.5", " -2e3", "", None, "NA", "n/a", "inf", "-Infinity", "NaN", "1e999"]))
    np.testing.assert_array_equal(found, [1.5, -2000] + [np.nan] * 8)
    np.testing.assert_array_equal(values.numbers(pa.array([np.inf, None, 2.0])), [np.nan, np.nan, 2])


@pytest.mark.parametrize("text", ["1,5", "12 kg", "0x10", "1_000"])
def test_a_word_is_no_number(text):
    with pytest.raises(BadValue) as bad:
        values.numbers(pa.array(["1", "1", text]))
    assert bad.value.row == 2


@given(st.datetimes(datetime(1980, 1, 1), datetime(2100, 1, 1)).map(lambda time: time.replace(microsecond=0)))
def test_an_instant_is_the_same_in_every_form(time):
    seconds = int(time.replace(tzinfo=UTC).timestamp())
    forms = [time, time.replace(tzinfo=UTC), str(time), f"{time.isoformat()}Z", f"{time}.000000000 UTC", str(seconds)]
    forms += [f"{time:%Y/%m/%d %H:%M:%S}"]
    forms += [seconds * 1000**power for power in range(4)]
    assert [values.instants(pa.array([form]))[0] for form in forms] == pytest.approx([seconds] * len(forms), abs=1e-3)
    assert values.instants(pa.array([f"{time}+02:00"]))[0] == seconds - 7200
    assert values.instants(pa.array([f"{time:%d/%m/%Y %H.%M.%S}"]), "%d/%m/%Y %H.%M.%S")[0] == seconds


@pytest.mark.parametrize("text", ["2025-02-30", "01/02/2025", "soon"])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(BadValue) as bad:
        values.instants(pa.array(["2025-01-01", None, "2025-01-02", text, "2025-01-03"]))
    assert bad.value.row == 3


def items_of(texts, separator=None):
    lists = values.lists(pa.array(texts), separator)
    return [list(part) for part in np.split(keys(lists.items), np.cumsum(lists.lengths)[:-1])]


WORDS = st.text("ab, 'é[]\"", max_size=5).map(lambda word: f"x{word}x")


@given(st.lists(st.lists(WORDS, max_size=4) | st.lists(st.integers(-99, 10**12), max_size=4), min_size=1, max_size=5))
def test_lists_written_as_json_read_back(lists):
    assert items_of([json.dumps(items) for items in lists]) == [[str(item) for item in items] for items in lists]


def test_lists_written_by_python_numpy_and_spark_read_back():
    written = [
        "['a, b', \"it's\"]",
        "[ 1  2\n 3]",
        "['a' 'b c']",
        "[New York, Paris]",
        "[1.0, nan, 2.5]",
        "[]",
        None,
        "z",
    ]
    expected = [["a, b", "it's"], ["1", "2", "3"], ["a", "b c"], ["New York", "Paris"], ["1", "", "2.5"], [], [], ["z"]]
    assert items_of(written) == expected
    assert items_of(["a|b", "c"], "|") == [["a", "b"], ["c"]]


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=200), st.integers(1, 9), st.randoms())
def test_a_histogram_does_not_depend_on_the_division(monkeypatch, numbers, parts, random):
    monkeypatch.setattr(histogram, "MOST_BINS", 16)
    whole = Histogram.of(np.array(numbers))
    random.shuffle(numbers)
    merged = sum((Histogram.of(part) for part in np.array_split(np.array(numbers), parts)), Histogram())
    assert (merged.shift, list(merged.bins), list(merged.counts)) == (whole.shift, list(whole.bins), list(whole.counts))
    assert len(whole.bins) <= 16
    assert whole.total == len(numbers)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_quantiles_are_close_to_numpys(offset):
    numbers, shares = np.random.default_rng(0).lognormal(0, 2, 50_000) + offset, np.linspace(0.05, 0.95, 19)
    found = Histogram.of(numbers)
    reached = [(numbers < edge).mean() for edge in found.values[found.quantiles(shares)]]
    np.testing.assert_allclose(reached, shares, atol=0.02)


def splitmix(word):
    word = (word + 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def test_mixing_gives_the_published_first_output():
    assert mix(np.array([0]))[0] == 0xE220A8397B1DCDAF


@given(st.lists(st.text(max_size=30), min_size=2))
def test_text_hashes_follow_their_definition(texts):
    expected = []
    for raw in (text.encode() for text in texts[1:]):
        state = splitmix(len(raw))
        for start in range(0, max(len(raw), 1), 8):
            state = splitmix(state ^ int.from_bytes(raw[start : start + 8], "little"))
        expected.append(state)
    assert hash_text(pa.array(texts, pa.large_string())[1:]).tolist() == expected


@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), min_size=1, max_size=60))
def test_metrics_agree_with_scikit_learn(rows):
    logits, labels = map(np.array, zip(*rows, strict=True))
    expected = reference.roc_auc_score(labels, logits) if len(set(labels)) == 2 else None
    assert metrics.roc_auc(logits, labels, ~labels) == pytest.approx(expected)
    expected = reference.log_loss(labels, 1 / (1 + np.exp(-logits)), labels=[False, True])
    assert metrics.log_loss(logits, labels) == pytest.approx(expected)
