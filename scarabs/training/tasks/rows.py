"""What the tasks that read a row at a time share: naming a bad row or skipping it, and counting what they find."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa

from scarabs.core.errors import InputError, counted
from scarabs.core.job import Job
from scarabs.core.settings.base import Settings, parse
from scarabs.data.cells import Cells, cells_of
from scarabs.data.inputs import Reads
from scarabs.data.source import BadValue, Chunk, Source, every_source
from scarabs.data.splits import Mapper, Share
from scarabs.training.tasks.task import Findings, Task, Use, with_tally

if TYPE_CHECKING:
    from scarabs.training.preparation.origin import Origin

_SKIPPED, _FIRST_SKIPPED = "skipped", "skipped: "
Example = dict[str, Any]


class _Options(Settings):
    skip_bad_rows: bool = False


class RowTask(Task):
    reads: ClassVar[Reads] = "records"
    share_rows: ClassVar[int | None] = 16_384
    scoring_batch_size = 256
    inputs: ClassVar[Sequence[str]]  # the roles of the columns that every row needs
    labels: ClassVar[Sequence[str]]
    schema: pa.Schema  # of an example
    names: dict[str, str]
    skips = False

    @classmethod
    def named_columns(cls, job: Job, source: Source) -> dict[str, str]:
        """`source` is the first of the training files."""
        return {role: job.data.columns.get(role, role) for role in (*cls.inputs, *cls.labels)}

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        cls.require_roles(every_source(sources), list(cls.named_columns(job, sources["train"][0]).values()))

    def columns(self, labelled: bool) -> list[str]:
        return [name for role, name in self.names.items() if labelled or role in self.inputs]

    def _each(self, chunk: Chunk, read: Callable[[Cells], Any], tally: Counter[Any], skips: bool) -> Iterator[Any]:
        """What `read` gives for each row, or `None` for one that is skipped."""
        for cells in cells_of(chunk, self.names):
            try:
                found = read(cells)
            except BadValue as bad:
                if not skips:
                    raise InputError(self._refusal(chunk, bad)) from None
                tally.update([_SKIPPED] if tally[_SKIPPED] else [_SKIPPED, _FIRST_SKIPPED + chunk.explain(bad)])
                found = None
            else:
                tally.update(cells.tally)
            yield found

    def _refusal(self, chunk: Chunk, bad: BadValue) -> str:
        return chunk.explain(bad) + " To leave such rows out, set data.skip_bad_rows=true." * (not self.skips)

    def scan(
        self, count: Callable[[Cells], object], shares: Sequence[Share], mapper: Mapper
    ) -> tuple[Counter[Any], Counter[Any]]:
        """What `count` tallies of the training rows, and of the rows that are held out from them.

        The latter may give the names of labels, or a rare one could be lost. Nothing else may be fitted on them.
        """
        training, held_out = Counter[Any](), Counter[Any]()
        for tallies in mapper(partial(self._scan_share, count), shares):
            training.update(_without_skipped(tallies["train"]))
            held_out.update(_without_skipped(tallies["valid"]))
        return training, held_out

    def _scan_share(self, count: Callable[[Cells], object], share: Share) -> dict[str, Counter[Any]]:
        tallies = {"train": Counter[Any](), "valid": Counter[Any]()}
        for split, chunk in share.chunks(self.labelled_columns(share.piece.source)):
            for part in chunk.cut(self.share_rows):
                list(self._each(part, count, tallies[split], self.skips))
        return tallies

    def first_rows(self, shares: Sequence[Share], count: int) -> Iterator[Cells]:
        """Of those that are trained on."""
        for share in shares:
            for split, chunk in share.chunks(self.columns(labelled=True)):
                if split != "train":
                    continue
                yield from cells_of(first := next(chunk.cut(count)), self.names)
                if (count := count - len(first)) <= 0:
                    return

    @abstractmethod
    def examples(self, cells: Cells, use: Use) -> list[Example]:
        """One, except in training, where a row may give any number."""

    def stand_in(self) -> Example | None:
        """What `predict` scores in place of a skipped row, where it can tell that afterwards."""
        return None

    def encode_chunk(self, chunk: Chunk, use: Use) -> pa.Table:
        tally, spare = Counter[str](), self.stand_in() if use == "predict" else None
        skips = self.skips and bool(spare or use != "predict")
        rows = list(self._each(chunk, partial(self.examples, use=use), tally, skips))
        tally["rows_skipped"] = sum(not found for found in rows)
        examples = [example for found in rows for example in ([spare] if found is None and spare else found or ())]
        return with_tally(pa.Table.from_pylist(examples, self.schema), {**tally, "kept": len(examples)})

    def remarks(self) -> Mapping[str, str]:
        """For each thing that `examples` tallies and the user should know, what follows its count."""
        return {"empty": "texts are empty"}

    def conclude(self, tallies: Mapping[str, Counter[str]], findings: Findings) -> None:
        for split, tally in tallies.items():
            remarks = [f"{tally[key]:,} {remark}" for key, remark in self.remarks().items() if tally[key]]
            findings.warnings.extend(f"In the {split} rows, {remark}." for remark in remarks)
            if self.skips:
                findings.skipped_rows[split] = tally[_SKIPPED]
            if first := next((key for key in tally if key.startswith(_FIRST_SKIPPED)), None):
                skipped = (
                    f"Skipped {counted(tally[_SKIPPED], f'{split} row')}. The first: {first[len(_FIRST_SKIPPED) :]}"
                )
                if not tally["kept"]:
                    raise InputError(f"No row is left. {skipped}")
                findings.warnings.append(skipped)

    def with_options(self, options: dict[str, Any]) -> Self:
        task = copy.copy(super().with_options(options))
        if "skip_bad_rows" in options:
            task.skips = parse(_Options, {"skip_bad_rows": options.pop("skip_bad_rows")}).skip_bad_rows
        return task


def _without_skipped(tally: Counter[Any]) -> dict[Any, int]:
    return {key: count for key, count in tally.items() if not (isinstance(key, str) and key.startswith(_SKIPPED))}
