"""Which backend a job runs on."""

import os

from scarabs.cluster.backends import Backend, InProcess
from scarabs.cluster.on_ray import OnRay
from scarabs.core.job import Cluster


def backend_for(cluster: Cluster) -> Backend:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        from scarabs.cluster.torchrun import Torchrun  # imports torch

        return Torchrun(cluster)
    return InProcess(cluster) if cluster.workers == 0 else OnRay(cluster)
