"""What each task asks of a job, checked without reading data or importing torch."""

from scarabs.errors import InputError, listed, quoted, suggestion
from scarabs.job import Job, is_folder_name
from scarabs.zoo import complete_config

DEFAULT_CTR_MODEL = "deepfm"
# The sign turns each metric into a score that should rise. The first is the headline.
CTR_METRICS = {"roc_auc": 1, "log_loss": -1}


def check_ctr(job: Job) -> None:
    data = job.data
    if not data.labels:
        raise InputError("The job needs 'data.labels', the column to predict. Pass 'data.labels=[click]', say.")
    if len(data.labels) > 1:
        raise InputError(f"data.labels names {listed(data.labels)}, but these models learn one label. Keep one.")
    roles = {"data.labels": data.labels, "data.ignore": data.ignore, "data.features": list(data.features)}
    for name in (*data.labels, *data.ignore):
        if len(keys := [key for key, names in roles.items() if name in names]) > 1:
            raise InputError(f"Column {quoted(name)} is in both {keys[0]} and {keys[1]}. Remove it from one.")
    if job.train.metric not in (None, *CTR_METRICS):
        hint = suggestion(str(job.train.metric), CTR_METRICS, "metrics")
        raise InputError(f"train.metric cannot be {quoted(job.train.metric)}. {hint}")
    if not is_folder_name(job.model.name):
        complete_config(job.model.name or DEFAULT_CTR_MODEL, job.model.config)
