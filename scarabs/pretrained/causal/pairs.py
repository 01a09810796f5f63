"""What the tasks on preferences share: the columns and the metrics of pairs, and the defaults of `dpo` and `kto`."""

import numpy as np

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.pretrained.causal.chat_rows import ChatRoles
from scarabs.training.tasks.objective import Metrics

PAIR_ROLES = ChatRoles(labels=["chosen", "rejected"], optional=["prompt", "input", "system", "history", "tools"])
DEFAULTS = {"batch_size": 16, "learning_rate": 5e-6, "epochs": 1, "beta": 0.1}
PAIR_SIGNS = {"reward_accuracy": 1, "loss": -1, "reward_margin": 1}


def check_beta(job: Job) -> None:
    if job.train.beta == 0:
        raise InputError(f"train.beta cannot be 0: {job.task} would learn no preference. Raise it.")


def pair_metrics(margins: np.ndarray, losses: np.ndarray) -> Metrics:
    """A tie counts half, so a model without a preference scores as chance does."""
    terms = {"reward_accuracy": np.heaviside(margins, 0.5), "loss": losses, "reward_margin": margins}
    return {name: float(np.mean(own, dtype=np.float64)) for name, own in terms.items()}
