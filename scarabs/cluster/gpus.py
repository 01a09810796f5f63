"""Whether torch can use the GPUs that Ray counts. Ray asks the driver, and knows nothing of torch's build."""

import os
from contextlib import suppress

import ray

from scarabs.cluster.nodes import ANSWER_SECONDS, alive, on_node
from scarabs.core.console import warn_once
from scarabs.core.errors import InputError, listed
from scarabs.core.job import Cluster

_has_cuda: dict[str, bool] = {}  # by node id


@ray.remote(num_cpus=0, max_calls=1)
def _torch_has_cuda() -> bool:
    """It reserves no GPU, since other jobs may hold them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # as Ray can be told to set it for such a task
        del os.environ["CUDA_VISIBLE_DEVICES"]
    import torch

    return torch.cuda.is_available()


def with_usable_device(cluster: Cluster) -> Cluster:
    if cluster.device == "cpu":
        return cluster
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in alive() if node["Resources"].get("GPU")}
    unasked = [node for node in addresses if node not in _has_cuda]
    answers = [_torch_has_cuda.options(scheduling_strategy=on_node(node)).remote() for node in unasked]
    for node, answer in zip(unasked, answers, strict=True):
        with suppress(ray.exceptions.RayError):  # a node that has just gone will run no worker
            _has_cuda[node] = ray.get(answer, timeout=ANSWER_SECONDS)
    unusable = [address for node, address in addresses.items() if _has_cuda.get(node) is False]
    if not unusable:
        return cluster
    problem = f"Ray counts a GPU on {listed(unusable, 3)}, but torch cannot use it"
    if cluster.device == "gpu" or any(map(_has_cuda.get, addresses)):  # Ray would put workers there all the same
        raise InputError(f"{problem}. Install a CUDA build of torch that suits the driver, or use cluster.device=cpu.")
    warn_once(f"{problem}, so the job runs on the CPU. It needs a CUDA build of torch that suits the driver.")
    return cluster.model_copy(update={"device": "cpu"})
