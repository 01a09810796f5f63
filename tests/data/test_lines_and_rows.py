"""Every row of a delimited file is read, whatever its quotes, and no other line is taken for one."""

import csv
import io
import random

import pytest

from scarabs import InputError
from scarabs.data.formats import text
from tests.helpers import read


@pytest.fixture(params=["whole", "in pieces"])
def cut(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(text, "BLOCK_BYTES", 150)
        monkeypatch.setattr(text, "HEAD_BYTES", 150)


def cells(path, **options):
    return [[cell or "" for cell in row.values()] for row in read(path, **options)]


def joined(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def reviews(**texts):
    return [[str(row % 2), texts.get(f"row_{row}", f"the mill and {row} boats")] for row in range(100)]


STRAY = {
    "far apart": reviews(row_20='"Row on said the fox', row_70='a shelf of 12"'),
    "neighbours": reviews(row_50='"Row on', row_51='said the fox"'),
    "first and last": reviews(row_0='"Row on', row_99='12"'),
    "never closed": reviews(row_30='"Row on'),
    "opened twice": reviews(row_30='"Row on', row_33='"Row off'),
    "titles and inches": reviews(row_60='"Heat" (1995)', row_61='a 5" by 7" frame', row_62='"a" or "b"'),
}


@pytest.mark.parametrize("delimiter", [",", "\t", "::"])
@pytest.mark.parametrize("case", STRAY)
def test_stray_quotes_are_text(case, delimiter, save, cut):
    assert cells(save(joined([["label", "text"], *STRAY[case]], delimiter))) == STRAY[case]


@pytest.mark.parametrize("seed", range(5))
def test_a_quote_may_be_a_token(seed, save, cut):
    draw = random.Random(seed)
    rows = [[draw.choice(["a", "fox", ",", "#tag", '"']), draw.choice(["O", "O", "B-person"])] for _ in range(300)]
    content = "".join(joined([row], "\t") + "\n" * (number % 9 == 8) for number, row in enumerate(rows))
    assert cells(save(content), column_names=["token", "tag"]) == rows


def test_an_unclosed_quote_does_not_hold_back_the_rest_of_a_large_file(save, cut, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_RECORD", 4000)
    rows = reviews(row_30='"Row on') + reviews() * 3
    assert cells(save(joined([["label", "text"], *rows]))) == rows


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("escaping", [{}, {"doublequote": False, "escapechar": "\\", "quoting": csv.QUOTE_ALL}])
def test_quoted_cells_keep_their_lines_and_quotes(delimiter, escaping, save, cut):
    texts = [
        "Dear Jo\nthanks, all fine\nbye, Al",
        'say "hi"',
        'a", b',
        '12"',
        "Sum:\n1,000 km",
        "a\n# b\n(3 rows)\n---",
    ]
    rows = reviews(**{f"row_{20 + 9 * number}": cell for number, cell in enumerate(texts)}, row_99="x\nNote: y")
    rows[0][1] = f"one{delimiter} two"
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n", **escaping).writerows([["label", "text"], *rows])
    assert cells(save(file.getvalue())) == rows


def test_stray_quotes_and_quoted_cells_in_one_file(save, cut):
    rows = reviews(row_1="two\nlines, quoted", row_20='"Row on', row_70='12"', row_80='a 12" pizza, hot')
    content = joined([["label", "text"], *rows])
    for row in 1, 80:
        content = content.replace(rows[row][1], f'"{rows[row][1]}"')
    assert cells(save(content)) == rows


def test_a_single_column_says_that_it_joins_lines(save, capsys):
    path = save('text\n"Row on\nsaid the fox"\nend\n')
    assert cells(path) == [["Row on\nsaid the fox"], ["end"]]
    assert "data.quotes=false" in capsys.readouterr().err
    assert len(cells(path, quotes=False)) == 3


HEADER = "city,weight,price,bought\n"
ROWS = [[("Oslo", "Rome", "Lima")[row % 3], str(10 + row), f"{row * 1.5}", str(row % 2)] for row in range(40)]
TOP, BOTTOM = joined(ROWS[:22]), joined(ROWS[22:])
BODY = TOP + BOTTOM
NOT_DATA = {
    "units": HEADER + ",kg,EUR,\n" + BODY,
    "units in brackets": HEADER + "-,[kg],-,0/1\n" + BODY,
    "types": HEADER + "string,int64,double,bool\n" + BODY,
    "descriptions and units": HEADER + "Where,How heavy,Amount paid,Outcome\n,kg,$,\n" + BODY,
    "joined files": HEADER + TOP + HEADER.upper() + BOTTOM + HEADER,
    "joined exports": f"Sales\n{HEADER},kg,EUR,\n{TOP}(22 rows)\nSales\n{HEADER},kg,EUR,\n{BOTTOM}",
    "rules": HEADER + "----,------,-----,------\n" + TOP + "=" * 20 + "\n" + BOTTOM + "-----,,,\n",
    "psql": (HEADER + "----+---+---+---\n" + BODY).replace(",", " | ") + "(40 rows)\n\n",
    "comments": "# By: me, you, them, us\n"
    + HEADER
    + "# one\n"
    + TOP
    + '# a, "b, c, d\n# padded,,,\n'
    + BOTTOM
    + "# end",
    "a long preface": "".join(f"# setting {number}: a, b\n" for number in range(4)) + HEADER + BODY,
    "SQL Server": HEADER + BODY + "\n(40 rows affected)\n\nCompletion time: 2025-01-31T10:00:00\n",
    "totals and notes": HEADER + BODY + "Total,1180,1170,20\nAverage,29.5,29.25,0.5\n,,,\nSource: us,,,\nAsk Jo,,,\n",
    "totals without a name": HEADER + BODY + ",1180,1170,\n",
    "subtotals": HEADER + TOP + "Subtotal,451,346.5,\n" + BOTTOM,
    "a code block": "```csv\n" + HEADER + BODY + "```\n",
    "a note apart": HEADER + BODY + "\nAll prices include tax, where it applies\n",
}


@pytest.mark.parametrize("case", NOT_DATA)
def test_lines_that_are_not_data_are_passed_over_and_named(case, save, cut, capsys):
    path = save(NOT_DATA[case])
    assert [[cell.strip() for cell in row] for row in cells(path)] == ROWS
    assert "Passing over" in capsys.readouterr().err
    read(path)
    assert not capsys.readouterr().err


def test_the_header_may_lie_below_many_comments(save):
    assert cells(save("# a, b\n#\n" * 200 + HEADER + BODY)) == ROWS


@pytest.mark.parametrize("place", [0, 20, 40])
@pytest.mark.parametrize(
    "row",
    [
        "Oslo,unknown,unknown,",
        "Kyiv,missing,missing,",
        "Kyiv,oops,,",
        "Kyiv,NA,?,-",
        "Kyiv,,,",
        "New York,,,",
        "Kyiv,<5,$3,",
        "city,12,3,1",
        "# 1 Main St,12,3,1",
        "---,12,3,1",
        "Total,12,3,1",
        "Note: closed,12,3,1",
        ",12,3,1",
    ],
)
def test_a_real_row_is_never_passed_over(row, place, save):
    rows = [*ROWS[:place], row.split(","), *ROWS[place:]]
    assert cells(save(HEADER + joined(rows))) == rows


def test_rows_of_text_may_look_like_anything(save):
    lines = ["string", "text", "# Title", "-----", "Note: fine", "Total"]
    assert cells(save(joined([["text"], *([line] for line in lines)]))) == [[line] for line in lines]
    unlabelled = [[line, ""] for line in lines]
    assert cells(save(joined([["text", "label"], *unlabelled]))) == unlabelled
    sizes = [[size, f"shirt {row}"] for row, size in enumerate(["M", "38", "40", "XL", *["42"] * 9])]
    assert cells(save(joined([["size", "name"], *sizes]))) == sizes
    tags = [[f"#love number {row}", str(row % 2)] for row in range(30)]
    assert cells(save(joined(tags)), column_names=["text", "label"]) == tags
    assert cells(save("0,1\n5,6\n0,1\n")) == [["5", "6"], ["0", "1"]]


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("# 1 Main St, Oslo,1,2,1\nOslo,1,2,1\n", "line 42 has 5 cells"),
        ("Osl", "line 42 has 1 cell"),
        ("New York,1", "line 42 has 2 cells"),
        ("weight,city,price,bought\n7,Oslo,1,1\n", "columns in another order"),
    ],
)
def test_a_row_that_was_cut_short_or_moved_is_refused(end, message, save):
    with pytest.raises(InputError, match=message):
        read(save(HEADER + BODY + end))


def test_a_query_without_rows_is_empty(save):
    with pytest.raises(InputError, match="is empty"):
        read(save(" a | b\n---+---\n(0 rows)\n"))


def test_a_header_may_be_one_name_short(save):
    assert cells(save(HEADER + BODY.replace("\n", ",\n"))) == [[*row, ""] for row in ROWS]
    from_r = '"a" "b"\n' + "".join(f'"{row}" "x y" {row}\n' for row in range(1, 9))
    assert read(save(from_r), delimiter=" ")[0] == {"Unnamed: 0": "1", "a": "x y", "b": "1"}


def test_movielens_files(save):
    ratings = [["1", "1193", "5", "978300760"], ["1", "661", "3", "978302109"]]
    assert cells(save(joined(ratings, "::"), "ratings.dat"), header_line=0) == ratings
    movies = [["1", "Misérables, Les (1995)", "Drama|Musical"], ["2", '"Heat": Part 2', "Action|Crime"]]
    assert cells(save(joined(movies, "::").encode("latin-1"), "movies.dat"), header_line=0) == movies
