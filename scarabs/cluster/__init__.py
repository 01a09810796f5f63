"""Everything that knows Ray or `torchrun`."""
