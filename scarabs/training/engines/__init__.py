"""Gradients and updates: on one worker, with DDP, or with DeepSpeed."""
