"""Features, and the tasks on tables."""
