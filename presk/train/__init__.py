"""Training: the compiled step, and the run around it."""
