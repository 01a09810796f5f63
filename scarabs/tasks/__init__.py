"""For each task: its encoding, model, loss, metrics and predictions."""
