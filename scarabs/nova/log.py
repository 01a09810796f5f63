"""The log of a 0.1.2 program, on standard output and in `roll.log`."""

import logging
import os
import re
import sys
from collections.abc import Mapping
from logging.handlers import RotatingFileHandler
from typing import Any

logger = logging.getLogger("scarabs.task_factory")
_LINE = "%(asctime)s - %(name)s - [%(levelname)8s] - %(module)s.%(funcName)s:%(lineno)d :: %(message)s"
_COLOURS = ("black", "red", "green", "yellow", "blue", "pink", "cyan", "white")


class _Plain(logging.Formatter):
    """Column names come from users' files, and must not steer a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        text = re.sub(r"\x1b\[[\d;]*m", "", super().format(record))
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class _Screen(logging.StreamHandler):
    """Writes to whatever standard output is at the time, in whatever it can encode."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stdout
        super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        encoding = sys.stdout.encoding or "utf-8"
        return super().format(record).encode(encoding, "replace").decode(encoding)


def set_log(task_name_or_path: str | os.PathLike[str]) -> None:
    """Send the root logger, and so a program's own messages too, to the screen and to this folder's `roll.log`."""
    os.makedirs(task_name_or_path, exist_ok=True)
    root, path = logging.getLogger(), os.path.join(task_name_or_path, "roll.log")
    for earlier in [handler for handler in root.handlers if isinstance(handler.formatter, _Plain)]:
        root.removeHandler(earlier)
        earlier.close()
    for handler in _Screen(), RotatingFileHandler(path, maxBytes=10 << 20, backupCount=5, encoding="utf-8"):
        handler.setFormatter(_Plain(_LINE))
        root.addHandler(handler)
    root.setLevel(logging.INFO)


def set_color(log: str, color: str, highlight: bool = True) -> str:
    """The text in a terminal's colour; white if `color` is unknown."""
    return f"\x1b[{int(highlight)};3{_COLOURS.index(color if color in _COLOURS else 'white')}m{log}\x1b[0m"


def log_values(line: Mapping[str, Any]) -> None:
    """As a table in the log, and as a dict on standard output: scripts read either."""
    widths = [max(len(name), len(str(value))) + 2 for name, value in line.items()]
    rule = "+" + "+".join("-" * width for width in widths) + "+"
    names, cells = ("|" + "|".join(map(str.center, map(str, row), widths)) + "|" for row in (line, line.values()))
    logger.info("\n".join(["", rule, names, rule, cells, rule]))
    print(dict(line), flush=True)


def print_metrics(split: str, metrics: Mapping[str, Any]) -> None:
    width = max(map(len, metrics))
    print(f"***** {split} metrics *****")
    for name, value in sorted(metrics.items()):
        print(f"  {name:<{width}} = {round(value, 4) if isinstance(value, float) else value!s:>10}")
