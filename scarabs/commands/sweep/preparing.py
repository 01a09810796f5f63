"""Preparing a trial's data in the cache that all trials share."""

from scarabs.commands.planning import Inputs
from scarabs.core.lock import in_turn
from scarabs.core.storage import Place
from scarabs.data.splits import Mapper
from scarabs.training.preparation.prepare import Prepared, cache_key, find_prepared, prepare


def prepared_once(inputs: Inputs, mapper: Mapper) -> Prepared:
    """Of the trials that need the same rows at the same time, one prepares them and the others wait."""
    job, cache = inputs.job, Place.of(str(inputs.job.data.cache_dir))
    key = cache_key(job, inputs.sources, inputs.origin)
    if found := find_prepared(job, cache, key):
        return found
    (turn := cache / "turns" / key).make_folder()
    with in_turn(turn):
        return find_prepared(job, cache, key) or prepare(job, inputs.sources, inputs.origin, cache, key, mapper)
