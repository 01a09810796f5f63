"""Messages for the user, on standard error."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Column names and values come from users' files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """For what is noticed on every pass over a file."""
    warn(message)


def rich_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
