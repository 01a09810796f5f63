"""What each Ray Train worker runs."""

import pickle
import traceback
from contextlib import closing, suppress
from typing import Any

import ray

from scarabs.cluster.mailbox import MailboxChannel
from scarabs.cluster.outages import outage_behind
from scarabs.cluster.own_code import install
from scarabs.core.errors import InputError, RecoverableError, TrainingError
from scarabs.core.machine import importing
from scarabs.core.signals import Interrupted


def train_on_worker(config: dict[str, Any]) -> None:
    """An exception that leaves this function makes the driver restart the workers, so only a lost peer's does."""
    with importing():
        import torch
        import torch.distributed as dist

        from scarabs.training.worker import run_worker
        from scarabs.training.world import World, is_lost_peer

    mailbox, workers = config["mailbox"], config["workers"]
    mailbox.introduce.remote(ray.util.get_current_placement_group())
    try:
        install(config["code"])
        device = torch.device("cpu")
        if workers.use_gpu:
            from ray.train.torch import get_device

            torch.cuda.set_device(device := get_device())
        with closing(MailboxChannel(mailbox, dist.get_rank() == 0)) as channel:
            run_worker(pickle.loads(config["plan"]), World(device, distributed=True), workers.threads, channel)
    except Interrupted as stopped:
        # Every worker stops at the same step, and the first still has files to write.
        if dist.get_rank() == 0:
            ray.get(mailbox.end_with.remote(pickle.dumps(stopped)))
    except Exception as error:
        if not ray.get(mailbox.end_with.remote(None if is_lost_peer(error) else _pickled(error))):
            raise
        with suppress(Exception):  # frees the workers that wait for this one
            dist.distributed_c10d._abort_process_group() if workers.use_gpu else dist.destroy_process_group()


def _pickled(error: Exception) -> bytes:
    if (outage := outage_behind(error)) and outage not in str(error):  # pickling drops an error's causes
        error = RecoverableError(f"The object store failed with {outage}. Run the same command to continue.")
    if not isinstance(error, InputError | TrainingError):
        error = RuntimeError(f"A worker failed:\n{''.join(traceback.format_exception(error))}")
    return pickle.dumps(error)
