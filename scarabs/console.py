"""Messages for the user, on standard error."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from scarabs.errors import without_secrets

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def _printable(text: str) -> str:
    """Column names and values come from users' files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def say(message: str, style: str | None = None) -> None:
    console.print(_printable(without_secrets(message)), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    console.print(drawn_table(header, rows))


def drawn_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in header:
        table.add_column(Text(_printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))
    return table
