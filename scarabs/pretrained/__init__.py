"""Models and tokenizers of transformers, for any task: finding, loading and adapting them."""
