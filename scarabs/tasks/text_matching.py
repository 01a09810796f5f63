"""Whether, or how well, two texts match. A cross-encoder reads them together."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.job import Job
from scarabs.storage import Place
from scarabs.task_registry import imported
from scarabs.tasks.base import Findings
from scarabs.tasks.text_classification import TextClassificationTask

_TWO_TOWERS = "scarabs.tasks.text_towers:TwoTowersTask"


class TextMatchingTask(TextClassificationTask):
    name = "text_matching"
    inputs: ClassVar[Sequence[str]] = ("sentence1", "sentence2")
    two_towers = False

    @classmethod
    def named_columns(cls, job: Job, source: Source) -> dict[str, str]:
        """Only pairs that all match, for the loss in_batch, need neither a label nor a score."""
        names, given = super().named_columns(job, source), job.data.columns
        if job.data.labels or "label" in given or ("score" not in given and not source.lacks(["label"])):
            return names
        texts = {role: names[role] for role in cls.inputs}
        if "score" in given or not source.lacks(["score"]):
            return texts | {"score": given.get("score", "score")}
        return texts if job.train.loss == "in_batch" else names

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        if (job.model.two_towers or job.train.loss or job.model.pooling) and not cls.two_towers:
            return imported(_TWO_TOWERS).fit(job, shares, mapper)
        return super().fit(job, shares, mapper)

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        if "pooling" in described and not cls.two_towers:
            return imported(_TWO_TOWERS).restore(described, folder)
        return super().restore(described, folder)
