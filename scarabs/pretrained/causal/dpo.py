"""Direct preference optimisation (Rafailov et al. 2023): of two answers, the chosen should gain on the rejected."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.data.loader import Examples
from scarabs.pretrained.causal.packing import token_column
from scarabs.pretrained.causal.sft import SftTask
from scarabs.pretrained.named import KEPT_FOLDER, Named
from scarabs.training.tasks.checks import LANGUAGE_METRICS, language_model
from scarabs.training.tasks.task import with_tally

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from scarabs.training.preparation.origin import Origin
    from scarabs.training.tasks.task import Batch, Findings

DEFAULT_BETA = 0.1


class DpoTask(SftTask):
    name = "dpo"
    metric_signs = LANGUAGE_METRICS[name]
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 16, "learning_rate": 5e-6, "epochs": 1, "beta": DEFAULT_BETA}
    token_columns = usual_roles = ("chosen", "rejected")
    needs_reference = True
    beta, reference = DEFAULT_BETA, ""  # the latter names the model that training started from
    _reference_model: Any = None

    @classmethod
    def check_input(cls, job: Job, sources: Any, origin: Origin | None) -> None:
        super().check_input(job, sources, origin)
        if not (named := cls.named(job)).has_weights:
            raise InputError(f"dpo tunes a trained model, and {named.name} has no weights. Train it with sft first.")

    @classmethod
    def keeps_start(cls, job: Job) -> bool:
        return True  # it is the reference

    @classmethod
    def preparation_settings(cls, job: Job, origin: Origin | None) -> Any:
        return [super().preparation_settings(job, origin), job.train.beta or DEFAULT_BETA]

    @classmethod
    def fit(cls, job: Job, shares: Any, mapper: Any) -> tuple[Self, Findings]:
        task, findings = super().fit(job, shares, mapper)
        task.beta, task.reference = job.train.beta or DEFAULT_BETA, language_model(job)[0]
        return task, findings

    def own_defaults(self, job: Job) -> dict[str, Any]:
        """At the usual rate a small model hardly moves."""
        is_small = getattr(self.start_config(job).get_text_config(), "hidden_size", 1024) < 1024
        return {"learning_rate": 5e-5} if is_small else {}

    def describe(self, folder: Place) -> dict[str, Any]:
        return super().describe(folder) | {"beta": self.beta, "reference": self.reference}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = super().restore(described, folder)
        task.beta, task.reference = described["beta"], described["reference"]
        return task

    def encode_examples(self, table: pa.Table) -> pa.Table:
        rows, answers = self._reading(table)
        pairs = list(filter(None, map(answers.pair, rows)))
        columns = {role: token_column([pair[at] for pair in pairs]) for at, role in enumerate(self.token_columns)}
        tally = {**answers.tally, "kept": len(pairs), "rows_skipped": len(table) - len(pairs)}
        return with_tally(pa.table(columns), tally)

    def meet(self, model: Any, job: Job | None) -> None:
        """Dropout would set the model apart from its reference before it has learnt anything."""
        import torch

        super().meet(model, job)
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            for key, rate in vars(module).items():
                if isinstance(rate, float) and key.endswith(("dropout", "layerdrop")):
                    setattr(module, key, 0.0)

    def loss_terms(self, examples: Examples) -> int:
        return len(examples)

    def _odds(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return _odds_from(self.log_probabilities(model, batch), batch)

    def collate(self, table: pa.Table, reads_last_tokens: bool = False) -> Batch:
        if "chosen" in table.column_names:
            table = table.append_column("pairs", pa.array(np.arange(len(table))))
        return super().collate(table, reads_last_tokens)

    def observe_reference(self, model: PreTrainedModel, batch: Batch) -> np.ndarray:
        return self._odds(model, batch).cpu().numpy()

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        import torch

        found, auxiliary = self.training_pass(model, batch, summed=False)
        margins = self.beta * (_odds_from(found, batch) - batch["reference"])
        return auxiliary - torch.nn.functional.logsigmoid(margins).sum()

    def observe_examples(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        reference = batch["reference"] if "reference" in batch else self._odds(self._first_model(model), batch)
        return {"margins": (self.beta * (self._odds(model, batch) - reference)).cpu().numpy()}

    def _first_model(self, model: PreTrainedModel) -> Any:
        """Only `evaluate` needs it, on rows that training has not scored."""
        from scarabs.pretrained import building
        from scarabs.pretrained.causal.head import Scoring

        if self._reference_model is None:
            first = building.loaded(self._find_reference(), dict(self.overrides))
            if self.tokens.new:
                building.add_rows(first, self.tokens.new)
            Scoring(first.to(model.device).eval())
            self._reference_model = first
        return self._reference_model

    def _find_reference(self) -> Named:
        assert self.stored_in
        own = Named(str(self.stored_in), self.is_trusted, revisions=self.commits)
        if (reference := own.adapted() or own.find_base(self.base, [self.stored_in.beside(self.reference)])) is None:
            raise InputError(
                f"Rewards are measured against {self.reference}, which has changed or is gone. Restore it, or put "
                f"the folder {KEPT_FOLDER} of this model's run beside {self.stored_in}."
            )
        return reference

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        """A tie counts half, so the model that training starts from scores as chance does."""
        margins = observed["margins"].astype(np.float64)
        means = {
            "reward_accuracy": np.heaviside(margins, 0.5),
            "loss": np.logaddexp(0, -margins),
            "reward_margin": margins,
        }
        return {name: float(terms.mean()) for name, terms in means.items()}

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None]:
        """No preference between the two answers."""
        return self.metrics({"margins": np.zeros(1)})


def _odds_from(log_probabilities: torch.Tensor, batch: Batch) -> torch.Tensor:
    """For each pair, the log-probability of the chosen answer less that of the rejected."""
    from scarabs.models.layers.sums import add_at

    found, pairs = log_probabilities.double(), len(batch["pairs"])
    sums = add_at(found.new_zeros(2 * pairs), batch["owners"], found)
    return (sums[:pairs] - sums[pairs:]).float()
