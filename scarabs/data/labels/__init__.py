"""Each kind of label that a table, a text or an image can have, with its encoding, metrics and predictions."""

# The metrics that can choose a table's model: 1 where more is better, else -1. A kind's first is its headline, and its
# second is defined wherever there are rows.
METRIC_SIGNS = {
    "binary": {"roc_auc": 1, "log_loss": -1, "group_auc": 1, "pr_auc": 1, "normalized_entropy": -1},
    "number": {"rmse": -1, "mae": -1, "r2": 1},
    "class": {"accuracy": 1, "macro_f1": 1, "log_loss": -1},
}
LONGEST_ENTITY = 64  # in tokens
