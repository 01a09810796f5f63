"""OpenAI's routes for a language model."""
