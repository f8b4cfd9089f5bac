kind: staged  # weights that change during the run
