"""The driver of a run, sweeps, `inspect`, reports, and what the terminal shows."""
