"""The job and its keys, errors, storage and metrics. Nothing here imports torch or Ray."""
