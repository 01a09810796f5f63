"""The errors that reach a user as one message, and the helpers that word them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_EXTRAS = {
    "deepspeed": "deepspeed",
    "sacrebleu": "text",
    "PIL": "images",
    "optuna": "tune",
    "fastapi": "serve",
    "mlflow": "mlflow",
    "boto3": "s3",
}


class InputError(ValueError):
    """A job or its input is wrong. The message names the cause and the fix; the command exits with status 2."""


class TrainingError(RuntimeError):
    """A sound job could not finish. The command exits with status 1."""


class RecoverableError(TrainingError):
    """The cause lies outside the job, so the same command may yet succeed."""


def first_line(error: BaseException) -> str:
    """A library's message, as a clause of ours."""
    return str(error).partition("\n")[0].rstrip(". ")


@contextmanager
def disk_errors(folder: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecoverableError(
            f"Cannot write to or read from {folder}: {first_line(error)}. What was saved before is whole. Free some "
            "space or restore access, then run the same command again."
        ) from None


def optional(module: str) -> Any:
    """A library that comes with an extra."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        extra = _EXTRAS.get(module, "onnx" if module.startswith("onnx") else "llm")
        raise InputError(
            f"This needs {module}, which is not installed. Install scarabs with its extra [{extra}]."
        ) from None


def not_shared(what: object, who: str) -> InputError:
    return InputError(
        f"{who} cannot see {what}. On several nodes, use s3://, gs:// or a folder that all of them mount at one path."
    )


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Iterable[object], most: int = 12) -> str:
    shown = [quoted(name) for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def quoted(value: object) -> str:
    """A user's value, short and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}...{text[-1]}"


def nearest(name: str, known: Iterable[str]) -> str | None:
    by_lower_case = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[close[0]] if close else None


def suggestion(name: str, known: Iterable[str], plural: str = "choices") -> str:
    options = list(known)
    close = nearest(name, options)
    return f"Did you mean {close!r}?" if close else f"The {plural} are {listed(options, 40)}."


def check_version(stored: object, newest: int, what: object) -> None:
    if not isinstance(stored, int) or not 1 <= stored <= newest:
        raise InputError(
            f"{what} has format version {stored}, and this scarabs reads up to {newest}. Upgrade scarabs to open it."
        )
