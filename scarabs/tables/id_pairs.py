"""Which columns `tabm` crosses. In a table of ids, much may lie in pairs of values that recur only a few times.

Networks are slow to tell those apart, and a weight for each pair is quick. But where pairs tell nothing, such weights
memorise noise, so the rows must first show that they do.
"""

from itertools import combinations
from typing import Any

import numpy as np

from scarabs.data.cache import Split
from scarabs.models.crossing import smallest_pairs
from scarabs.models.tabm import MANY_IDS, TabM
from scarabs.tables.encoder import matrix_batch

MOST_ROWS = 65_536
_MOST_OUTPUTS = 4  # each output has a weight in every bucket
_DEVIATIONS = 4  # from what chance gives, in any of the pairs


def cross_if_pairs_matter(model: TabM, train: Split) -> None:
    pairs = _candidates(model)
    if not (of_ids := [pair for pair in pairs if any(_has_many_ids(model, field) for field in pair)]):
        return
    rows = matrix_batch(train.bounded_sample(MOST_ROWS))
    ids = rows["ids"].numpy()[:, model.embedding.slots[:-1]]
    if pairs_matter(ids, rows["labels"].numpy()[:, 0], model.targets[0], of_ids):
        model.config.crosses = [[model.config.fields[field]["name"] for field in pair] for pair in pairs]
        model.add_crosses()


def _has_many_ids(model: TabM, index: int) -> bool:
    """Pairs of quantities matter too, but smoothly. Integers that are known to be ids have a penalty of their own."""
    field = model.config.fields[index]
    table = model.config.tables[field["tables"][0]]
    return table["rows"] >= MANY_IDS and ("dense_size" not in field or "penalty" in table)


def _candidates(model: TabM) -> list[tuple[int, int]]:
    """Pairs of fields of which one has many values."""
    if model.outputs > _MOST_OUTPUTS:
        return []
    tables, fields = model.config.tables, model.config.fields
    sizes = {
        index: table["rows"]
        for index, field in enumerate(fields)
        if "length" not in field and (table := tables[field["tables"][0]]).get("role") == "values"
    }
    pairs = [
        (first, second) for first, second in combinations(sizes, 2) if max(sizes[first], sizes[second]) >= MANY_IDS
    ]
    return smallest_pairs(pairs, sizes)


def pairs_matter(ids: np.ndarray, labels: np.ndarray, head: dict[str, Any], pairs: list[tuple[int, int]]) -> bool:
    """Whether rows that share both ids of some pair agree more than the two ids explain by themselves.

    `ids` has a column for each field.
    """
    if head["kind"] == "class":
        targets = labels[:, None] == np.arange(head["size"])
    else:  # by rank, so that no outlier decides
        targets = np.searchsorted(np.sort(labels), labels)[:, None]

    for target in (targets - targets.mean(0)).T:
        alone = {field: max(_agreement(ids[:, [field]], target)[0], 0) for field in set().union(*pairs)}
        for first, second in pairs:
            together, error = _agreement(ids[:, [first, second]], target)
            if together - alone[first] - alone[second] > _DEVIATIONS * error:
                return True
    return False


def _agreement(ids: np.ndarray, target: np.ndarray) -> tuple[float, float]:
    """The mean product of the targets of two rows with the same ids, and its standard error under chance."""
    groups = np.unique(np.ravel_multi_index(tuple(ids.T), ids.max(0) + 1), return_inverse=True)[1]
    counts, sums, squares, fourths = (np.bincount(groups, target**power) for power in (0, 1, 2, 4))
    if not (couples := counts @ (counts - 1)):
        return 0.0, np.inf
    variance = 2 * max((squares**2 - fourths).sum(), 0)
    return float((sums**2 - squares).sum() / couples), float(variance**0.5 / couples)
