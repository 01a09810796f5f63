"""`load`, `predict`, `evaluate`, serving and exports."""
