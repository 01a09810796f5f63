"""Columns that data sets spell in a few usual ways, such as `words` for `tokens`."""

from collections.abc import Collection

from scarabs.data.source import Source, folded

WORD_COLUMNS = frozenset({"tokens", "token", "words", "word", "form"})
TAG_COLUMNS = frozenset({"tags", "tag", "nertags", "nertag", "ner", "labels", "label", "bio", "iob"})


def adopt_usual_name(source: Source, name: str, usual: Collection[str], stand_in: str | None = None) -> None:
    """Give `name` to the `stand_in`, or to the only column that has another of its `usual` names, which are folded.

    A name that is not usual itself was chosen for one column, and no other stands in for it.
    """
    source.adopt([name])
    if name in source.columns or folded(name) not in usual:
        return
    found = [stand_in] if stand_in else [own for own in source.header if folded(own) in usual]
    if len(found) == 1:
        source.renamed = {**source.renamed, found[0]: name}
