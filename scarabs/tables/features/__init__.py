"""From a table's columns to the ids and numbers that a model takes."""
