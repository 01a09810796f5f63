"""Finding where to cut large text files, all at once, and unpacking those that cannot be read from the middle."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from scarabs.core.storage import Place
from scarabs.data.formats import text
from scarabs.data.formats.text import TextFile
from scarabs.data.inputs import MANY_FILES
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, map_in_threads

_BLOCKS_WORTH_A_PASS = 32  # the driver reads fewer in the time that workers take to start
_BLOCKS_AMONG_MANY = 16  # many files keep the cores busy as they are, unless one is far larger than a block


@contextmanager
def cut_ahead(sources: Sequence[Source], scratch: Place, mapper: Mapper) -> Iterator[None]:
    """Within this, each large text file has pieces that are read side by side, also if it is compressed."""
    least = text.BLOCK_BYTES * (_BLOCKS_AMONG_MANY if len(sources) >= MANY_FILES else 1)
    sizes = {source: source.text_bytes() for source in sources if isinstance(source, TextFile) and source.is_divisible}
    files = [file for file, size in sizes.items() if size > least]
    tasks = [(file, None if file.text.seekable else scratch / f"text-{at}") for at, file in enumerate(files)]
    is_worth_a_pass = len(files) > 1 and sum(map(sizes.__getitem__, files)) > text.BLOCK_BYTES * _BLOCKS_WORTH_A_PASS
    each = mapper if is_worth_a_pass else map_in_threads
    try:
        for (file, copy), starts in zip(tasks, list(each(_find_starts, tasks)), strict=True):
            file.text.starts, file.text.copy, file.is_cut = starts, copy, True
        yield
    finally:
        for file in files:
            file.text.starts, file.text.copy, file.is_cut = {0: 0}, None, False


def unpacked_bytes(sources: Sequence[Source]) -> int:
    """A generous guess at the room that `cut_ahead` needs."""
    return sum(source.text_bytes() for source in sources if isinstance(source, TextFile) and not source.text.seekable)


def _find_starts(task: tuple[TextFile, Place | None]) -> dict[int, int]:
    file, copy = task
    return file.find_starts() if copy is None else file.unpack(copy)
