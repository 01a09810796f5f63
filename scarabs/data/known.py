"""What a job or a model already knows of a table, which settles what a file leaves open."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class KnownColumns:
    names: Sequence[str] = ()
    # The columns, in order, that a file without a header may have: as in training, and without the labels.
    orders: Sequence[Sequence[str]] = ()
    had_header: bool = True  # whether the training files did
    decimal: str | None = None
    numeric: Collection[str] = ()
    not_numeric: Collection[str] = ()
    # For each column of categories: how many of some texts are among its values.
    vocabularies: Mapping[str, Callable[[list[str]], int]] = field(default_factory=dict)


NO_KNOWN_COLUMNS = KnownColumns()
