kind: single  # one process
