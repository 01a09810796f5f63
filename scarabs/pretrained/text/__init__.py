"""Models of transformers that classify, tag, match or embed text."""
