"""The first half of `scarabs train`: start Ray, infer kinds, build vocabularies, fill the cache, stop Ray."""

import sys
import tempfile
from contextlib import closing

from scarabs.cluster.backends import Shared, backend_for
from scarabs.data.splits import open_splits
from scarabs.job_file import load_job
from scarabs.storage import Place
from scarabs.tasks.preparation import cache_key, prepare

job = load_job({"task": "ctr", "data": {"train": sys.argv[1], "labels": ["label"], "valid_fraction": 0}})
with tempfile.TemporaryDirectory() as folder, closing(backend_for(job.cluster)) as backend:
    sources = open_splits(job)
    task = prepare(job, sources, None, Place.of(folder), cache_key(job, sources, None), backend.mapper(Shared())).task()
print(sum(vocabulary.rows for name, vocabulary in task.encoder.vocabularies.items() if name.startswith("C")))
