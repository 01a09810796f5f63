"""For encoders that read a row at a time: naming a bad row or skipping it, and counting what they find."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from scarabs.core.errors import InputError, counted
from scarabs.core.job import Job
from scarabs.core.settings.base import Settings, parse
from scarabs.data.cells import Cells, cells_of
from scarabs.data.source import BadValue, Chunk
from scarabs.data.splits import Mapper, Share
from scarabs.training.tasks.checks import check_one_role_each
from scarabs.training.tasks.encoder import Encoder, Findings, Tallies, with_tally

SHARE_ROWS = 16_384
_SKIPPED, _FIRST_SKIPPED = "skipped", "skipped: "
Example = dict[str, Any]


class _Options(Settings):
    skip_bad_rows: bool = False


def take_options(encoder: Encoder, options: dict[str, Any]) -> None:
    if "skip_bad_rows" in options:
        encoder.skips_bad_rows = parse(_Options, {"skip_bad_rows": options.pop("skip_bad_rows")}).skip_bad_rows


def check_roles(job: Job) -> None:
    data = job.data
    if data.labels and {"label", "score"}.intersection(data.columns):
        raise InputError("data.labels and data.columns both name the label. Remove one of them.")
    by_role = {f"data.columns.{role}": [name] for role, name in data.columns.items()}
    check_one_role_each({"data.labels": data.labels} | by_role)


def encode(
    encoder: Encoder,
    chunk: Chunk,
    examples: Callable[[Cells], list[Example]],
    schema: pa.Schema,
    is_labelled: bool,
    placeholder: Example | None = None,
) -> pa.Table:
    """A row to predict can be skipped only for a `placeholder`, which must show in its prediction."""
    placeholder = None if is_labelled else placeholder
    may_skip = is_labelled or placeholder is not None
    tally, kept, rows_skipped = Counter[str](), [], 0
    for found in _each_row(encoder, chunk, examples, tally, may_skip):
        rows_skipped += not found
        if found is None and placeholder:
            kept.append(placeholder)
        elif found:
            kept.extend(found)
    return with_tally(pa.Table.from_pylist(kept, schema), {**tally, "rows_skipped": rows_skipped, "kept": len(kept)})


def _each_row(
    encoder: Encoder, chunk: Chunk, read: Callable[[Cells], Any], tally: Counter[Any], may_skip: bool = True
) -> Iterator[Any]:
    """What `read` gives for each row, or `None` for one that is skipped."""
    for cells in cells_of(chunk, encoder.names):
        try:
            found = read(cells)
        except BadValue as bad:
            if not encoder.skips_bad_rows:
                raise InputError(f"{chunk.explain(bad)} To leave such rows out, set data.skip_bad_rows=true.") from None
            if not may_skip:
                raise InputError(chunk.explain(bad)) from None
            if not tally[_SKIPPED]:
                tally[_FIRST_SKIPPED + chunk.explain(bad)] = 1
            tally[_SKIPPED] += 1
            found = None
        else:
            tally.update(cells.tally)
        yield found


def scan(
    encoder: Encoder, count: Callable[[Cells], object], shares: Sequence[Share], mapper: Mapper
) -> tuple[Counter[Any], Counter[Any]]:
    """What `count` adds to `cells.tally` in the training rows, and in the rows that are held out from them.

    The latter may give the names of labels, or a rare one could be lost. Nothing else may be fitted on them.
    """
    training, held_out = Counter[Any](), Counter[Any]()
    for tallies in mapper(partial(_scan_share, encoder, count), shares):
        training.update(_without_skipped(tallies["train"]))
        held_out.update(_without_skipped(tallies["valid"]))
    return training, held_out


def _scan_share(encoder: Encoder, count: Callable[[Cells], object], share: Share) -> Tallies:
    tallies = {"train": Counter[Any](), "valid": Counter[Any]()}
    for split, chunk in share.chunks(encoder.labelled_columns(share.piece.source)):
        for part in chunk.cut(encoder.share_rows):
            list(_each_row(encoder, part, count, tallies[split]))
    return tallies


def _without_skipped(tally: Counter[Any]) -> dict[Any, int]:
    return {key: count for key, count in tally.items() if not (isinstance(key, str) and key.startswith(_SKIPPED))}


def first_rows(encoder: Encoder, shares: Sequence[Share], count: int) -> Iterator[Cells]:
    """Of those that are trained on."""
    for share in shares:
        for split, chunk in share.chunks(encoder.columns(labelled=True)):
            if split != "train":
                continue
            first = next(chunk.cut(count))
            yield from cells_of(first, encoder.names)
            count -= len(first)
            if count <= 0:
                return


def report(encoder: Encoder, tallies: Tallies, remarks: Mapping[str, str], findings: Findings) -> None:
    """Warn of skipped rows. `remarks` has, for each other thing that was counted, the words that follow its count."""
    for split, tally in tallies.items():
        for key, remark in {"empty": "texts are empty", **remarks}.items():
            if tally[key]:
                findings.warnings.append(f"In the {split} rows, {tally[key]:,} {remark}.")
        if encoder.skips_bad_rows:
            findings.skipped_rows[split] = tally[_SKIPPED]
        if first := next((key for key in tally if key.startswith(_FIRST_SKIPPED)), None):
            how_many = counted(tally[_SKIPPED], f"{split} row")
            skipped = f"Skipped {how_many}. The first: {first.removeprefix(_FIRST_SKIPPED)}"
            if not tally["kept"]:
                raise InputError(f"No row is left. {skipped}")
            findings.warnings.append(skipped)
