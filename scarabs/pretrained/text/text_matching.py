"""Whether, or how well, two texts match. A cross-encoder reads them together."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.core.task_registry import imported
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.heads import TEXTS
from scarabs.pretrained.text import pairs
from scarabs.pretrained.text.sentence_files import module_checksums, refuse_cross_encoder_modules
from scarabs.pretrained.text.text_classification import TextClassificationTask
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.task import Findings

_TWO_TOWERS = "scarabs.pretrained.text.two_towers:TwoTowersTask"


class TextMatchingTask(TextClassificationTask):
    name = "text_matching"
    inputs: ClassVar[Sequence[str]] = ("sentence1", "sentence2")
    two_towers = False

    @classmethod
    def named_columns(cls, job: Job, source: Source) -> dict[str, str]:
        """Only pairs that all match, for the loss in_batch, need neither a label nor a score."""
        given = job.data.columns
        texts = pairs.text_columns(given, source.columns)
        names = super().named_columns(job, source) | texts
        if job.data.labels or "label" in given or ("score" not in given and not source.lacks(["label"])):
            return names
        if "score" in given or not source.lacks(["score"]):
            return texts | {"score": given.get("score", "score")}
        all_match = texts["sentence2"] in pairs.MATCH_NAMES or pairs.negative_columns(given, source.columns)
        may_be_in_batch = job.train.loss is None and job.model.two_towers is not False
        return texts if job.train.loss == "in_batch" or (all_match and may_be_in_batch) else names

    @classmethod
    def preparation_settings(cls, job: Job, origin: Origin | None) -> Any:
        return [super().preparation_settings(job, origin), None if origin else module_checksums(cls.named(job))]

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        if cls.two_towers:
            return super().fit(job, shares, mapper)
        asks_for_towers = job.model.two_towers or job.train.loss or job.model.pooling
        has_label = len(cls.named_columns(job, shares[0].piece.source)) > len(cls.inputs)
        if has_label and not asks_for_towers:
            return super().fit(job, shares, mapper)
        if not asks_for_towers and job.model.name and cls._has_head(job):
            raise InputError(
                f"{job.model.name} is a trained cross-encoder, and these rows have no label for it. Write each pair "
                "as a row with a label of 0 or 1, or set model.two_towers=true to train without its head."
            )
        return imported(_TWO_TOWERS).fit(job, shares, mapper)

    @classmethod
    def _has_head(cls, job: Job) -> bool:
        return cls.named(job).record().get("head") == TEXTS.auto_name or TEXTS.was_saved_with(cls.config_of(job))

    def learn(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        if self.two_towers:
            return super().learn(job, shares, mapper, findings)
        self.refuse_negatives(job, shares, "a cross-encoder")
        refuse_cross_encoder_modules(self.start(job))
        found = super().learn(job, shares, mapper, findings)
        self.tokens.tokenizer.chat_template = None  # `CrossEncoder` would put each pair through it
        return found

    def negative_columns(self, job: Job, shares: Sequence[Share]) -> list[str]:
        """Those of any of the training files."""
        columns = {name for share in shares for name in share.piece.source.columns}
        found = pairs.negative_columns(job.data.columns, columns.difference(self.names.values()))
        if missing := [name for name in found if name not in columns]:
            raise InputError(f"data.columns.negative is {quoted(missing[0])}, which is not a column. Correct it.")
        return found

    def refuse_negatives(self, job: Job, shares: Sequence[Share], learner: str) -> None:
        if found := self.negative_columns(job, shares):
            raise InputError(
                f"The column {quoted(found[0])} holds negatives, which {learner} cannot use. Set train.loss=in_batch, "
                "or write each negative as a pair of its own and remove the column."
            )

    def outputs(self) -> dict[str, Any]:
        """With the function after which `CrossEncoder` gives what `predict` gives."""
        outputs = super().outputs()
        has_sigmoid = outputs["problem_type"] == "multi_label_classification"
        activation = "torch.nn.modules.activation.Sigmoid" if has_sigmoid else "torch.nn.modules.linear.Identity"
        return outputs | {"sentence_transformers": {"activation_fn": activation}}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        if "pooling" in described and not cls.two_towers:
            return imported(_TWO_TOWERS).restore(described, folder)
        return super().restore(described, folder)
