"""The base of all typed settings, and the wording of their errors."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from scarabs.core.errors import InputError, nearest, quoted, suggestion
from scarabs.core.location import Location, with_locations


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | os.PathLike) else value


def path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Count = Annotated[int, Field(gt=0), BeforeValidator(_no_flag)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_no_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_flag)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_no_flag)]
Rate = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_no_flag)]
Names = Annotated[list[str], BeforeValidator(as_list)]
Path = Annotated[str, Field(min_length=1), BeforeValidator(path_as_text)]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, validate_assignment=True, defer_build=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _keep_secrets(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """pydantic would make plain text of a location."""
        checked = validate(value)
        return value if isinstance(value, Location) and isinstance(checked, str) else checked


S = TypeVar("S", bound=Settings)


def parse(kind: type[S], values: Any, at: str = "") -> S:
    """Validate `values`, which stand under the dotted key `at`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise explain(error, kind, at) from None


def explain(error: ValidationError, kind: type[Settings], at: str = "") -> InputError:
    # A misspelt key also makes the right one "missing", so it is reported first.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    problem = problems[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    prefix = f"{at}." if at else ""
    section, path = _follow(kind, problem["loc"])
    key = prefix + ".".join(path)
    if problem["type"] == "extra_forbidden":
        return InputError(f"Unknown key {quoted(key)}. {_nearest_key(path, section, kind, prefix)}")
    if problem["type"] == "missing":
        wanted = "data.train" if key == "data" else key
        return InputError(f"The job needs {wanted!r}. Add it to the job file, or pass {wanted}=...")
    given = quoted(with_locations(problem["input"]))
    if problem["type"] in ("model_type", "dict_type"):
        return InputError(f"{key or 'The job'} is {given}, but must be a mapping of keys to values.")
    same_key = [other for other in problems if _follow(kind, other["loc"])[1] == path]
    reasons = dict.fromkeys(other["msg"].removeprefix("Value error, ").removeprefix("Input ") for other in same_key)
    return InputError(f"{key.rstrip('.')} cannot be {given}: {', or '.join(reasons)}.")


def _follow(section: type[BaseModel], location: tuple[int | str, ...]) -> tuple[type[BaseModel], list[str]]:
    """The innermost section and the key of an error, without pydantic's names for the members of a union."""
    path = []
    for part in location:
        path.append(str(part))
        inner = section_of(section, str(part))
        if inner is None:
            break
        section = inner
    return section, path


def section_of(parent: type[BaseModel], name: str) -> type[BaseModel] | None:
    if name not in parent.model_fields:
        return None
    annotation: Any = parent.model_fields[name].annotation
    is_section = isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel)
    return annotation if is_section else None


def keys_of(section: type[BaseModel]) -> Iterator[str]:
    """Every dotted key under a section."""
    for name in section.model_fields:
        yield name
        if inner := section_of(section, name):
            yield from (f"{name}.{key}" for key in keys_of(inner))


def _nearest_key(path: list[str], section: type[BaseModel], root: type[BaseModel], prefix: str) -> str:
    name = path[-1]
    everywhere = {key.rpartition(".")[2]: key for key in keys_of(root)}
    beside = {key: ".".join([*path[:-1], key]) for key in section.model_fields}
    # A well-spelt key in the wrong section comes before a lookalike in this one.
    close = name if name in everywhere else nearest(name, beside) or nearest(name, everywhere)
    if close is None:
        return suggestion(name, beside, "keys here") if beside else "There are no keys here. Remove it."
    return f"Did you mean {prefix + {**everywhere, **beside}[close]!r}?"


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
