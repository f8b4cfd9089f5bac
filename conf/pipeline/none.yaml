stages: {}  # one task
