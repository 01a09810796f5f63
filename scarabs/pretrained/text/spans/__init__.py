"""Texts as tokens, windows and spans, and the metrics of what models find in them."""
