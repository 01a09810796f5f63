"""Distillation (Hinton et al. 2015): at each token, the model learns another's probabilities for the next one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.pretrained.causal.attention import attend_like
from scarabs.pretrained.causal.head import Scoring, Wanted, keeps_packed_examples_apart, sees_ahead
from scarabs.pretrained.causal.other_models import frozen_model, other_models


class Teacher:
    def __init__(self, job: Job, student: Any) -> None:
        (named,) = other_models(job)["model.teacher"]
        self.model = frozen_model(named, student, job.train.precision)
        self.weight, self.temperature = job.train.teacher_weight, job.train.temperature
        if sees_ahead(self.model):
            raise InputError(f"model.teacher, {named.name}, sees the tokens that it should predict. Name another.")
        self.scoring = Scoring(self.model)
        self.takes_packed_examples = keeps_packed_examples_apart(self.model)
        attend_like(self.model, student)

    def teaching(self, wanted: Wanted, inputs: dict[str, Any]) -> Wanted:
        """Asks the student for each token's negated loss. Either model's logits exist for a few tokens at a time."""
        with torch.no_grad():
            taught = self.scoring.logits_by_slice(partial(self.model, **inputs, use_cache=False), wanted.places)

        def negated_loss(rows: slice, logits: Tensor) -> Tensor:
            with torch.no_grad():  # either vocabulary may be padded with rows that no token has
                target = (taught(rows)[:, : logits.shape[1]] / self.temperature).log_softmax(1)
            own = (logits / self.temperature).log_softmax(1)[:, : target.shape[1]]
            divergence = nn.functional.kl_div(own, target, reduction="none", log_target=True).sum(1)
            # The square keeps the gradient's size at any temperature.
            loss = self.weight * self.temperature**2 * divergence
            return -loss if self.weight == 1 else (1 - self.weight) * wanted.found_in(rows, logits) - loss

        return wanted._replace(of_logits=negated_loss)
