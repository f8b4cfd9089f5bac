# No sources: for an experiment or a command that lists its own.
