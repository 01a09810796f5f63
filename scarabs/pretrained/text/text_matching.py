"""Whether, or how well, two texts match. A cross-encoder reads them together, and two towers read each alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.data.splits import Share
from scarabs.pretrained.heads import TEXTS
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.text.encoder import MULTILINGUAL_ENCODER, SMALL_ENCODER
from scarabs.pretrained.text.pairs import PAIRS, refuse_negatives
from scarabs.pretrained.text.sentence_files import module_checksums, refuse_cross_encoder_modules
from scarabs.pretrained.text.text_classification import ClassifierEncoder, TextClassification
from scarabs.pretrained.text.two_towers import two_towers
from scarabs.training.tasks.encoder import Findings
from scarabs.training.tasks.task import Task, Variant


def text_matching() -> Task:
    model_source = CrossEncoder(TEXTS, SMALL_ENCODER, MULTILINGUAL_ENCODER)
    variant = Variant(two_towers, _asks_for_towers, _needs_towers, is_stored_in=_has_towers)
    objective = TextClassification(other_metrics=("mrr",))
    return Task("text_matching", ClassifierEncoder(PAIRS), model_source, objective, variant=variant)


def _asks_for_towers(job: Job) -> bool:
    return bool(job.model.two_towers or job.train.loss or job.model.pooling)


def _needs_towers(cross_encoder: Task, job: Job, shares: Sequence[Share]) -> bool:
    """A cross-encoder cannot learn from pairs without a label."""
    names = PAIRS.columns(job, shares[0].piece.source)
    model_source = cross_encoder.model_source
    assert isinstance(model_source, CrossEncoder)
    if len(names) > len(PAIRS.inputs):
        refuse_negatives(names, job, shares, "a cross-encoder")
        return False
    if job.model.name and model_source.has_head(job):
        raise InputError(
            f"{job.model.name} is a trained cross-encoder, and these rows have no label for it. Write each pair "
            "as a row with a label of 0 or 1, or set model.two_towers=true to train without its head."
        )
    return True


def _has_towers(described: Mapping[str, Any]) -> bool:
    return "pooling" in described


class CrossEncoder(Transformers):
    key_groups = Transformers.key_groups | {"losses"}

    def check_job(self, job: Job) -> None:
        super().check_job(job)
        model, train = job.model, job.train
        if train.loss not in (None, "pairwise", "in_batch"):
            raise InputError(f"train.loss is {train.loss}, which text_matching lacks. Choose pairwise or in_batch.")
        if model.two_towers is False and (train.loss or model.pooling):
            raise InputError("train.loss and model.pooling belong to two towers, and model.two_towers is false.")
        if train.loss == "in_batch" and train.micro_batch_size:
            raise InputError(
                "The loss in_batch compares all pairs of a batch, so train.micro_batch_size cannot cut it. Remove "
                "that, and to save memory set train.gradient_checkpointing."
            )

    def cache_settings(self, job: Job) -> Any:
        return [super().cache_settings(job), job.train.loss, module_checksums(self.named(job))]

    def has_head(self, job: Job) -> bool:
        return self.named(job).record().get("head") == TEXTS.auto_name or TEXTS.was_saved_with(self.config_of(job))

    def fit(self, job: Job, shares: Sequence[Share], findings: Findings) -> Job:
        job = super().fit(job, shares, findings)
        refuse_cross_encoder_modules(self.start(job))
        return job

    def outputs(self) -> dict[str, Any]:
        """With the function after which `CrossEncoder` gives what `predict` gives."""
        outputs = super().outputs()
        has_sigmoid = outputs["problem_type"] == "multi_label_classification"
        activation = "torch.nn.modules.activation.Sigmoid" if has_sigmoid else "torch.nn.modules.linear.Identity"
        return outputs | {"sentence_transformers": {"activation_fn": activation}}
