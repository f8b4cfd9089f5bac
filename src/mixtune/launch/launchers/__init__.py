"""A launcher decides where the ranks start. Each is a folder here, with a subclass of `Launcher`."""
