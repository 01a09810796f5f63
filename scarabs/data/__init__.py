"""Readers, values, labels, splits, the cache and the loader."""
