"""Columns that data sets spell in a few usual ways, such as `words` for `tokens`."""

from collections.abc import Collection

from scarabs.data.source import Source, folded


def adopt_usual_name(source: Source, name: str, usual: Collection[str]) -> None:
    """Give `name` to the only column that has another of its `usual` names, which are folded.

    A name that is not usual itself was chosen for one column, and no other stands in for it.
    """
    source.adopt([name])
    if name in source.columns or folded(name) not in usual:
        return
    found = [own for own in source.header if folded(own) in usual and source.renamed.get(own, own) == own]
    if len(found) == 1:
        source.renamed = {**source.renamed, found[0]: name}
