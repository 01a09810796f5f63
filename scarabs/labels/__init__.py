"""What a table's model learns: each kind of label, with its encoding, metrics and predictions."""
