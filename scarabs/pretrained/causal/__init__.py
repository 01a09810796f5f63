"""Causal language models: `pretrain`, `sft` and `dpo`."""
