"""The most popular items: retrieval's baseline, and its answer to a user of whom nothing is known."""

import numpy as np

from scarabs.core.arrays import owners_of, places_of
from scarabs.tables.features.catalogue import Catalogue
from scarabs.tables.item_filters import Lists
from scarabs.tables.search import Found


def most_popular(catalogue: Catalogue, k: int, barred: Lists, allowed: np.ndarray | None = None) -> Found:
    """As `Search.exact`. An item's score is its share of all choices."""
    ranked, shares = catalogue.by_popularity, catalogue.shares
    if allowed is not None:
        ranked = allowed[np.argsort(-shares[allowed], kind="stable")]
    # Each row looks at no more items than it needs, were all of its barred ones among them.
    lengths = np.minimum(k + barred.lengths, len(ranked))
    rows, numbers = owners_of(lengths), ranked[places_of(lengths)]
    kept = ~np.isin((rows << 32) | numbers, (barred.rows << 32) | barred.numbers)
    rows, numbers = rows[kept], numbers[kept]
    places = places_of(np.bincount(rows, minlength=len(lengths)))
    rows, numbers, places = rows[places < k], numbers[places < k], places[places < k]
    found = Found.nothing(len(lengths), k)
    found.scores[rows, places], found.numbers[rows, places] = shares[numbers], numbers
    return found
