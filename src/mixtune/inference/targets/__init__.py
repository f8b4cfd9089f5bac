"""A target is where prompts are answered: a module with `check` and `run`."""
