"""The log of a program, on standard output and in `roll.log`."""

import logging
import os
import sys
from logging.handlers import RotatingFileHandler

logger = logging.getLogger("scarabs.task_factory")
_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
_COLOURS = ("black", "red", "green", "yellow", "blue", "pink", "cyan", "white")


def set_log(task_name_or_path: str | os.PathLike[str]) -> None:
    """Send the root logger, and so a program's own messages too, to the screen and to this folder's `roll.log`."""
    os.makedirs(task_name_or_path, exist_ok=True)
    root, path = logging.getLogger(), os.path.join(task_name_or_path, "roll.log")
    for earlier in [handler for handler in root.handlers if handler.formatter is _FORMAT]:
        root.removeHandler(earlier)
        earlier.close()
    file = RotatingFileHandler(path, maxBytes=10 << 20, backupCount=5, encoding="utf-8")
    for handler in logging.StreamHandler(sys.stdout), file:
        handler.setFormatter(_FORMAT)
        root.addHandler(handler)
    root.setLevel(logging.INFO)


def set_color(log: str, color: str, highlight: bool = True) -> str:
    """The text in a terminal's colour; white if `color` is unknown."""
    return f"\x1b[{int(highlight)};3{_COLOURS.index(color if color in _COLOURS else 'white')}m{log}\x1b[0m"
