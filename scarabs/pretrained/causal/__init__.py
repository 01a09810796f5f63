"""Causal language models: from chats in any format to the tokens that are learnt."""
