"""The columns and the metrics of pairs of answers, for `dpo` and `reward`."""

import numpy as np

from scarabs.pretrained.causal.chat_rows import ChatRoles
from scarabs.training.tasks.objective import Metrics

PAIR_ROLES = ChatRoles(labels=["chosen", "rejected"], optional=["prompt", "input", "system", "history", "tools"])
PAIR_SIGNS = {"reward_accuracy": 1, "loss": -1, "reward_margin": 1}


def pair_metrics(margins: np.ndarray, losses: np.ndarray) -> Metrics:
    """A tie counts half, so a model without a preference scores as chance does."""
    terms = {"reward_accuracy": np.heaviside(margins, 0.5), "loss": losses, "reward_margin": margins}
    return {name: float(np.mean(own, dtype=np.float64)) for name, own in terms.items()}
