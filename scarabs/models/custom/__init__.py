"""Models that users write: registering them, calling them as transformers would, and saving their weights."""
