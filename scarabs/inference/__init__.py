"""`load`, `predict`, `evaluate`, `compare`, serving and exports."""
