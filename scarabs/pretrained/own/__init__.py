"""Users' own tasks. They lie here because their models take peft's adapters."""
