"""What a task is, the preparation of its data, the one loop, and a run's folder."""
