"""What scarabs must know of a key beside its type and default. It stands in the key's field, and nowhere else."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

from pydantic import BaseModel

from scarabs.core.settings.base import section_of


@dataclass(frozen=True)
class Key:
    """As in `iterations: Annotated[Count, Key(used_by="grpo")] = 1`."""

    # The tasks that take it: a task's name, or one of the `key_groups` that a task's parts have. Unset: every task.
    used_by: str | None = None
    may_change: bool = False  # whether a run continues with another value
    # All three may hold a URI's secrets. A relative path is made absolute.
    location: Literal["path", "path or name", "uri"] | None = None


MAY_CHANGE = Key(may_change=True)


@cache
def keys_in(section: type[BaseModel]) -> dict[str, Key]:
    """Each dotted key under a section that has a `Key`."""
    found = {}
    for name, field in section.model_fields.items():
        for note in field.metadata:
            if isinstance(note, Key):
                found[name] = note
        if inner := section_of(section, name):
            found |= {f"{name}.{key}": note for key, note in keys_in(inner).items()}
    return found
