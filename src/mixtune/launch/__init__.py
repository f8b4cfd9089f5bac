"""Run a function in several processes. Knows nothing of models."""
