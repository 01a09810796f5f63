"""What a task is made of: an encoder, a model source and an objective."""
