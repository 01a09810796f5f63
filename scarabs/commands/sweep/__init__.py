"""A search over a job's settings, on Ray Tune."""
