"""The part of 0.1.2's surface that is for language models."""
