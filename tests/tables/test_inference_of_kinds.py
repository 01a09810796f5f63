"""What a column's cells are taken for, in the forms in which people store them."""

import json
from datetime import UTC, datetime, time, timedelta

import numpy as np
import pyarrow as pa
import pytest

from scarabs import InputError
from tests.helpers import fit, labelled

N = 240
RANDOM = np.random.default_rng(0)
HISTORIES = [RANDOM.integers(1, 41, size=RANDOM.integers(1, 9)).tolist() for _ in range(N)]
GENRES = ["Action", "Comedy", "Film Noir", "Drama", "Science Fiction", "War", "Western"]
TAGS = [RANDOM.choice(GENRES, RANDOM.integers(1, 4), replace=False).tolist() for _ in range(N)]
VECTORS = RANDOM.normal(size=(N, 30)).round(3)
CENTS = RANDOM.integers(1, 500_000, N).tolist()
SECONDS = RANDOM.integers(1, 86_400, N).tolist()
TIMES = [datetime(2021, 1, 1) + timedelta(seconds=int(n)) for n in RANDOM.integers(10**8, size=N)]
FIRST, LAST = ([f"{start}{letter}" for letter in "abcdefghijklmnopqrst"] for start in ("Jo", "Smith"))


def read(column, name="a", **data):
    """The column's feature and encoding. The feature as job.yaml would state it must give the same."""
    table = labelled(**{name: column})
    encoder, _ = fit(table, **data)
    feature = encoder.features.columns[0].feature
    assert fit(table, features={name: feature.model_dump()})[0].identity() == encoder.identity()
    ids, dense = encoder.features.encode(table)
    few = encoder.features.encode_few(table[:3].to_pylist())
    assert (few[0].tolist(), few[1].tolist()) == (ids[:3].tolist(), dense[:3].tolist())
    return feature, ids, dense


def assert_read_alike(column, clean, **data):
    (_, ids, dense), (_, clean_ids, clean_dense) = read(column, **data), read(clean)
    np.testing.assert_array_equal(ids, clean_ids)
    np.testing.assert_allclose(dense, clean_dense, atol=1e-4)


def joined(separator, around="{}"):
    return lambda items: around.format(separator.join(map(str, items)))


@pytest.mark.parametrize(
    "write",
    [
        *map(joined, ["|", "^", " ", ",", ", ", ";", "\t", "\x02", "#", "->", ":", "-"]),
        *(joined(",", around) for around in ("{{{}}}", "WrappedArray({})", "c({})", "tensor([{}])")),
        joined(";", "[{}]"),
        lambda items: str(tuple(items)),
        lambda items: repr(np.array(items, np.int32)),
        lambda items: str(list(np.array(items))),
    ],
)
def test_a_history_is_the_same_list_in_any_form(write):
    assert_read_alike(list(map(write, HISTORIES)), HISTORIES)


@pytest.mark.parametrize(
    "write",
    [
        *map(joined, [",", "; "]),
        lambda items: "{" + ", ".join(map(repr, items)) + "}",
        lambda items: "{" + ",".join(f'"{item}"' if " " in item else item for item in items) + "}",
        lambda items: repr(np.array(items, object)),
    ],
)
def test_tags_are_the_same_list_in_any_form(write):
    assert_read_alike(list(map(write, TAGS)), TAGS)


@pytest.mark.parametrize("write", [joined(","), joined("  "), joined(", ", "({})"), str, repr])
@pytest.mark.parametrize("features", [{}, {"a": "vector"}])
def test_a_vector_is_the_same_in_any_form(write, features):
    assert_read_alike(list(map(write, VECTORS)), VECTORS.tolist(), features=features)


def test_a_stated_sequence_finds_its_separator_and_a_long_history_stays_whole():
    assert_read_alike(list(map(joined("^"), HISTORIES)), HISTORIES, features={"a": "sequence"})
    assert read([list(range(200))] * (N - 1) + [list(range(5000))])[0].length == 200


@pytest.mark.parametrize(
    "column",
    [
        ["New York", "Los Angeles", "Paris", *(f"San {name}" for name in FIRST)] * 10,
        [f"{last}, {first}" for last in LAST[:6] for first in FIRST[:5]] * 10,
        [f"{name}, The (19{year})" for year, name in enumerate(LAST, 70)] * 12,
        [f"555 {100 + n} {1000 + 7 * n}" for n in range(40)] * 6,
        [f"{row}{seat}" for row in range(1, 9) for seat in "ABCDEF"] * 5,
        [f"10.{n % 7}.{n}" for n in range(40)] * 6,
        [f"Mozilla/5.0 (Windows NT 10.0; Win64; x64) Chrome/{n}.0 Safari/537.36" for n in range(20)] * 12,
    ],
)
def test_names_are_neither_lists_nor_numbers(column):
    assert read(column)[0].kind == "category"


@pytest.mark.parametrize(
    "write",
    [
        "${:,.2f}".format,
        "{:,.2f}".format,
        "USD {:.2f}".format,
        "{:.2f}%".format,
        "{:.2f} kg".format,
        "{:.2f} m²".format,
        lambda number: f"{number:,.2f}\xa0€".translate(str.maketrans(",.", ".,")),
        lambda number: f"{number:.2f}".replace(".", ","),
        lambda number: f"{number:.2f} kg" if number > 1000 else f"{number * 1000:.0f} g",
        lambda number: f"{number / 1000:.5f}k" if number > 1000 else str(number),
        lambda number: str(number).translate(str.maketrans("0123", "\uff10\uff11\uff12\uff13")),
    ],
)
def test_a_number_is_the_same_in_any_dress(write):
    numbers = [cents / 100 for cents in CENTS]
    assert_read_alike(list(map(write, numbers)), numbers)


def test_thousands_and_losses_are_numbers_but_three_digit_ids_are_a_list():
    numbers = [cents - 100_000 for cents in CENTS]
    assert_read_alike([f"{n:,}" if n > 0 else f"({-n:,})" for n in numbers], numbers)
    assert_read_alike([f"${n:,}" for n in CENTS], CENTS, features={"a": "number"})
    lists = [[100 + 7 * item for item in items[:4]] for items in HISTORIES]
    assert_read_alike(list(map(joined(","), lists)), lists)


@pytest.mark.parametrize(
    "write",
    [
        lambda n: timedelta(seconds=n),
        lambda n: time(n // 3600, n // 60 % 60, n % 60),
        lambda n: str(timedelta(seconds=n)),
        lambda n: f"0 days {n // 3600:02d}:{n // 60 % 60:02d}:{n % 60:02d}",
        lambda n: time(n // 3600, n // 60 % 60, n % 60).strftime("%I:%M:%S %p"),
        lambda n: str(timedelta(seconds=n)).removeprefix("0:"),
        lambda n: f"{n // 3600}h {n // 60 % 60}m {n % 60}s",
        lambda n: f"PT{n // 60}M{n % 60}S",
    ],
)
def test_a_duration_or_time_of_day_is_its_seconds(write):
    assert_read_alike(list(map(write, SECONDS)), SECONDS)


@pytest.mark.parametrize("step", [1, 0.5])
def test_words_among_numbers_get_rows_of_their_own(step):
    feature, ids, dense = read([*(str(n * step) for n in range(200)), *["unknown", "<5", None, "unknown"] * 10])
    assert (feature.kind, feature.words) == ("number", ["<5", "unknown"])
    assert (np.diff(dense[:200], axis=0) > 0).all()
    assert len({*ids[200:203, 0]} - {*ids[:200, 0]}) == 3


@pytest.mark.parametrize(
    "form",
    [
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%A, %B %d, %Y at %I:%M:%S %p",
        "%Y%m%dT%H%M%SZ",
        "%d.%m.%y %H:%M:%S",
        "%d-%m-%y %H:%M:%S",
        "%Y년 %m월 %d일 %H:%M:%S",
        "%Y-%m-%d %H:%M:%S,000",
    ],
)
def test_a_time_is_the_same_in_any_form(form):
    assert_read_alike([moment.strftime(form) for moment in TIMES], TIMES)


def test_a_word_among_dates_is_a_missing_date():
    times = [moment if row % 3 else None for row, moment in enumerate(TIMES)]
    assert_read_alike([str(moment or "never") for moment in times], times)


def test_months_quarters_and_foreign_dates_are_times():
    months = [moment.date().replace(day=1) for moment in TIMES]
    german = "Januar Februar März April Mai Juni Juli August September Oktober November Dezember".split()  # noqa: SIM905
    for write in ("{:%Y-%m}".format, "{:%b %Y}".format, lambda day: f"1. {german[day.month - 1]} {day.year}"):
        assert_read_alike(list(map(write, months)), months)
    quarters = [day.replace(month=(day.month - 1) // 3 * 3 + 1) for day in months]
    assert_read_alike([f"{day.year}Q{day.month // 3 + 1}" for day in quarters], quarters)


@pytest.mark.parametrize("name", ["seen_at", "last_login", "createdOn", "date_of_sale"])
def test_serial_days_under_a_name_like_a_times_are_times(name):
    serial = [moment.replace(tzinfo=UTC).timestamp() / 86_400 + 25_569 for moment in TIMES]
    np.testing.assert_array_equal(read(serial, name)[1], read(TIMES)[1])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([f"{day}/02/2025" for day in range(1, 13)], r"data\.day_first"),
        ([f"{moment:%y/%m/%d}" for moment in TIMES], r"data\.day_first.*%y/%m/%d"),
        ([f"{moment:%Y.%m.%d_%H}" for moment in TIMES], r"data\.features\.sold_at=\{kind: timestamp, format"),
        ([f"{'$€'[n % 2]}{n}" for n in CENTS], r"several currencies.*data\.features\.sold_at=category"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_key(column, message):
    with pytest.raises(InputError, match=message):
        fit(labelled(sold_at=column))


def test_an_object_is_the_same_in_any_form():
    objects = [{"tags": tags, "box": {"new": n % 2 == 0, "price": n / 7}} for n, tags in zip(CENTS, TAGS, strict=True)]
    feature, _, dense = read(objects)
    assert (feature.kind, feature.numbers) == ("object", ["box.price"])
    assert np.corrcoef(dense[:, 1], CENTS)[0, 1] > 0.999
    for write in json.dumps, str:
        assert_read_alike(list(map(write, objects)), objects)


def test_lookalike_spellings_are_one_value_and_others_are_not():
    same = ["New York", "New\xa0York", "\uff2eew\u3000York", "\ufeffNew  Yo\u200brk", "New York\u200d"]
    different = ["m2", "m²", "new york", "👩\u200d💻", "👩💻", "می\u200cرود", "میرود", "007", "\uff17"]
    ids = read([*same, *different, "7"], features={"a": "category"})[1][:, 0].tolist()
    assert (len({*ids[:5]}), len({*ids}), ids[-1]) == (1, 1 + len(different), ids[-2])
    assert len({*read(same, features={"a": {"kind": "category", "normalize": False}})[1][:, 0]}) == 5


def test_text_is_split_into_words_and_unspaced_scripts_into_characters_and_pairs():
    encoder, _ = fit(labelled(a=["Don't stop, CAFÉ-au-lait! 北京好 5G"] * 2), features={"a": "text"})
    expected = {"don't", "stop", "café", "au", "lait", "!", "北", "京", "好", "北京", "京好", "5g"}
    assert set(encoder.features.vocabularies["a"].values.to_pylist()) == expected
    assert encoder.features.encode(pa.table({"a": [None, "", "..."]}))[0].max() == -1


@pytest.mark.parametrize(
    "numbers",
    [1_735_689_600 + 50 * np.arange(N), 1_735_689_600 * 10**9 + 10**10 * np.arange(N), 52.52 + 1e-7 * np.arange(N)],
)
def test_small_differences_on_a_large_offset_are_kept(numbers):
    feature, _, dense = read(numbers)
    assert feature.kind == "number"
    np.testing.assert_allclose(dense[:, 1], (np.arange(N) - (N - 1) / 2) / np.arange(N).std(), atol=1e-3)


def test_unlike_places_of_a_vector_are_each_standardised():
    points = [52.52, 13.4] + VECTORS[:, :2] * 1e-5
    np.testing.assert_allclose(read(points.tolist())[2], (points - points.mean(0)) / points.std(0), atol=1e-3)
