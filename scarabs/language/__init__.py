"""Causal language models from transformers: finding and loading them, chats, packing, the loss and generation."""
