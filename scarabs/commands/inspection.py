"""`scarabs inspect`: what training would see, without training and without touching the run's folder."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from rich.console import Console, RenderableType
from rich.text import Text

from scarabs.commands.planning import open_inputs
from scarabs.core.console import printable, rich_table
from scarabs.core.errors import listed
from scarabs.core.job import Job
from scarabs.core.settings import features as settings
from scarabs.core.storage import Place
from scarabs.data import values
from scarabs.data.source import BadValue, column_of
from scarabs.data.splits import Share, divide, map_in_threads
from scarabs.tables.encoder import FeatureEncoder
from scarabs.tables.features.columns import Column
from scarabs.tables.features.reading import feature_column, read_items, read_quantities
from scarabs.tables.features.vocabulary import UNKNOWN
from scarabs.training.preparation.prepare import Prepared, cache_key, find_prepared, prepare
from scarabs.training.tasks.abilities import DecodesExamples
from scarabs.training.tasks.encoder import Encoder

_MOST_CLASSES_SHOWN, _MOST_LETTERS_SHOWN = 12, 2000
_NOT_CLASSES = ("entities", "triples", "answers", "target")


@dataclass
class _Seen:
    """Of one column in one split."""

    counts: Counter[str] = field(default_factory=Counter)  # rows, missing, values and unseen
    examples: list[str] = field(default_factory=list)  # of unseen values
    labels: Counter[str] = field(default_factory=Counter)

    def add(self, other: "_Seen") -> None:
        self.counts.update(other.counts)
        self.examples = list(dict.fromkeys(self.examples + other.examples))[:3]
        if len(self.labels) < 100_000:  # a quantity, which gets no list of classes
            self.labels.update(other.labels)

    def share(self, what: str, of: str) -> str:
        return f"{self.counts[what] / self.counts[of]:.1%}" if self.counts[what] else "0"


def inspect(job: Job) -> None:
    inputs = open_inputs(job)
    job, sources, origin = inputs.job, inputs.sources, inputs.origin
    with tempfile.TemporaryDirectory() as scratch:
        cache, key = Place.of(job.data.cache_dir or scratch), cache_key(job, sources, origin)
        prepared = find_prepared(job, cache, key) or prepare(job, sources, origin, cache, key, map_in_threads)
        encoder, seen = prepared.task().encoder, defaultdict[tuple[str, str], _Seen](_Seen)
        shares = divide(job, sources, map_in_threads, encoder.sampler(job))
        for found in map_in_threads(partial(_examine, encoder), shares):
            for place, part in found:
                seen[place].add(part)
        screen = Console(markup=False, highlight=False, emoji=False)
        screen.width = screen.width if screen.is_terminal else 200
        for paragraph in _paragraphs(encoder, prepared, seen):
            screen.print(paragraph, end="\n\n" if isinstance(paragraph, Text) else "\n")


def _label_columns(encoder: Encoder) -> list[str]:
    not_classes = [encoder.names.get(role) for role in _NOT_CLASSES]
    return [name for name in encoder.label_columns() if name not in not_classes]


def _examine(encoder: Encoder, share: Share) -> list[tuple[tuple[str, str], _Seen]]:
    columns = encoder.features.columns if isinstance(encoder, FeatureEncoder) else []
    features = {column.name: column for column in columns}
    names, labels, found = encoder.labelled_columns(share.piece.source), _label_columns(encoder), []
    for split, chunk in share.chunks(names):
        if events := encoder.events:
            with chunk.blame():
                seen_by_it = events.trained() if split == "train" else events
                chunk = replace(chunk, table=seen_by_it.complete(chunk.table, names))
        for name in names:
            seen, array = _Seen(Counter(rows=len(chunk))), column_of(chunk.table, name)
            if name in features and isinstance(encoder, FeatureEncoder):
                column = features[name]
                _examine_feature(seen, encoder, column, feature_column(chunk.table, name, column.feature))
            else:
                is_text = array.type in (pa.string(), pa.large_string())
                blank = int(values.matches(array, r"^\s*$").sum()) if is_text else 0
                seen.counts["missing"] = array.null_count + blank
            if name in labels:
                with suppress(BadValue):
                    is_list = name == encoder.names.get("tags")
                    keys = values.keys(values.lists(array, " " if is_list else None).items)
                    counts = np.bincount(keys.codes, minlength=len(keys.texts)).tolist()
                    for text, count in zip(keys.texts.to_pylist(), counts, strict=True):
                        seen.labels[text] += count
            found.append(((name, split), seen))
    return found


def _examine_feature(seen: _Seen, encoder: FeatureEncoder, column: Column[Any], array: pa.Array) -> None:
    feature = column.feature
    lists = read_items(array, feature) if isinstance(feature, settings.Items | settings.Vector) else None
    array = read_quantities(array, feature) if isinstance(feature, settings.Quantity) else array
    keys = values.keys(lists.items if lists else array, getattr(feature, "normalize", True))
    is_missing = values.gaps(keys.texts) if isinstance(feature, settings.Ids) else values.gap_words(keys.texts)
    seen.counts["missing"] = int((lists.lengths == 0 if lists else is_missing[keys.codes]).sum())
    if column.owner in encoder.features.vocabularies:
        is_unseen = (encoder.features.vocabularies[column.owner].lookup(keys.texts) == UNKNOWN) & ~is_missing
        seen.counts.update(values=int((~is_missing)[keys.codes].sum()), unseen=int(is_unseen[keys.codes].sum()))
        seen.examples = keys.texts.filter(is_unseen)[:3].to_pylist()


def _paragraphs(encoder: Encoder, prepared: Prepared, seen: dict[tuple[str, str], _Seen]) -> Iterator[RenderableType]:
    findings, splits = prepared.findings, list(prepared.splits)
    names = list(dict.fromkeys(name for name, _ in seen))
    rows = ", ".join(f"{seen[names[0], split].counts['rows']:,} {split}" for split in splits)
    examples = ", ".join(f"{len(split):,} {name}" for name, split in prepared.splits.items())
    yield Text(f"Rows: {rows}." if rows == examples else f"Rows: {rows}. They make these examples: {examples}.")
    yield from (rich_table(findings.table[0], findings.table[1:]), "")
    header = ["Column", *(f"Missing in {split}" for split in splits)]
    table = [[name, *(seen[name, split].share("missing", "rows") for split in splits)] for name in names]
    if any(part.counts["values"] for part in seen.values()):
        header += [*(f"Unknown in {split}" for split in splits), "Such as"]
        for row, name in zip(table, names, strict=True):
            parts = [seen[name, split] for split in splits]
            row += [part.share("unseen", "values") if part.counts["values"] else "" for part in parts]
            row.append(listed(next((part.examples for part in parts[1:] + parts if part.examples), [])))
    yield from (rich_table(header, table), "")
    for name in _label_columns(encoder):
        yield from (_balance(name, splits, [seen[name, split].labels for split in splits]), "")
    if isinstance(encoder, DecodesExamples):
        yield _example(encoder.decode_example(prepared.splits["train"].take(np.zeros(1, int))))
    for line in (*findings.notes, *(f"Warning: {message}" for message in findings.warnings)):
        yield printable(line)


def _balance(name: str, splits: Sequence[str], counts: Sequence[Counter[str]]) -> RenderableType:
    classes = sorted({text for own in counts for text in own}, key=lambda text: (-counts[0][text], text))
    numbers, is_word = values.parse_numbers(pa.array(classes, pa.large_string()))
    if not is_word.any() and (len(classes) > 1000 or (len(classes) > _MOST_CLASSES_SHOWN and (numbers % 1 > 0).any())):
        return printable(f"The label {name!r} is a number, such as {np.nanmin(numbers):g} and {np.nanmax(numbers):g}.")
    half = _MOST_CLASSES_SHOWN // 2
    shown = classes if len(classes) <= 2 * half else [*classes[:half], None, *classes[-half:]]
    rows = [
        [f"... {len(classes) - 2 * half:,} more"]
        if text is None
        else [text or "(missing)", *(f"{own[text]:,} ({own[text] / max(own.total(), 1):.1%})" for own in counts)]
        for text in shown
    ]
    return rich_table([f"Label {name}", *splits], rows)


def _example(runs: Sequence[tuple[str, bool]]) -> Text:
    """With marks as well as colour, since a log has none."""
    text = Text("The first training example")
    if any(is_learnt for _, is_learnt in runs):
        text.append(", with the loss on what stands between ⟦ and ⟧")
    text.append(":\n")
    for run, is_learnt in runs:
        half = _MOST_LETTERS_SHOWN // 2
        run = printable(run if len(run) <= 2 * half else f"{run[:half]} [...] {run[-half:]}")
        text.append(f"⟦{run}⟧" if is_learnt else run, "green" if is_learnt else None)
    return text
