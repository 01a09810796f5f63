"""The first half of `scarabs train`, for a job in JSON: start Ray, fit, fill the cache, stop Ray.

Prints how many tokens there are, or how many ids in the columns of hashes.
"""

import json
import sys
import tempfile
from contextlib import closing
from importlib.util import find_spec

from scarabs.cluster.backends import Shared
from scarabs.cluster.selection import backend_for
from scarabs.commands.planning import open_inputs
from scarabs.core.job_file import load_job
from scarabs.core.storage import Place
from scarabs.training.preparation.prepare import cache_key, prepare

job = load_job(json.loads(sys.argv[1]) | ({} if find_spec("ray") else {"cluster": {"workers": 0}}))
with tempfile.TemporaryDirectory() as folder, closing(backend_for(job.cluster)) as backend:
    sources = open_inputs(job).sources
    prepared = prepare(job, sources, None, Place.of(folder), cache_key(job, sources, None), backend.mapper(Shared()))
    if job.is_language:
        print(sum(part.rows for part in prepared.splits["train"].parts))
    else:
        print(
            sum(
                found.rows
                for name, found in prepared.task().encoder.features.vocabularies.items()
                if name.startswith("C")
            )
        )
