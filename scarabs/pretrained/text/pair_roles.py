"""Which columns hold the two texts of a pair, their label or score, and any negatives."""

from collections.abc import Mapping, Sequence

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.data.source import Source
from scarabs.data.splits import Share
from scarabs.pretrained import classifier
from scarabs.pretrained.text import pairs
from scarabs.training.tasks.encoder import Roles


class PairRoles(classifier.ClassifierRoles):
    def columns(self, job: Job, source: Source) -> dict[str, str]:
        """Only pairs that all match, for the loss in_batch, need neither a label nor a score."""
        given = job.data.columns
        texts = pairs.text_columns(given, source.columns)
        names = super().columns(job, source) | texts
        if job.data.labels or "label" in given or ("score" not in given and not source.lacks(["label"])):
            return names
        if "score" in given or not source.lacks(["score"]):
            return texts | {"score": given.get("score", "score")}
        all_match = texts["sentence2"] in pairs.MATCH_NAMES or pairs.negative_columns(given, source.columns)
        may_be_in_batch = job.train.loss is None and job.model.two_towers is not False
        return texts if job.train.loss == "in_batch" or (all_match and may_be_in_batch) else names

    def label_columns(self, job: Job, source: Source) -> list[str]:
        return Roles(labels=("label", "score")).label_columns(job, source)


PAIRS = PairRoles(inputs=("sentence1", "sentence2"), labels=("label",), optional=("negative", "score"))


def negative_columns(names: Mapping[str, str], job: Job, shares: Sequence[Share]) -> list[str]:
    """Those of any of the training files."""
    columns = {name for share in shares for name in share.piece.source.columns}
    found = pairs.negative_columns(job.data.columns, columns.difference(names.values()))
    if missing := [name for name in found if name not in columns]:
        raise InputError(f"data.columns.negative is {quoted(missing[0])}, which is not a column. Correct it.")
    return found


def refuse_negatives(names: Mapping[str, str], job: Job, shares: Sequence[Share], learner: str) -> None:
    if found := negative_columns(names, job, shares):
        raise InputError(
            f"The column {quoted(found[0])} holds negatives, which {learner} cannot use. Set train.loss=in_batch, "
            "or write each negative as a pair of its own and remove the column."
        )
