"""The tasks that classify, tag, match, answer or translate text."""
