kind: ray  # Ray Data, for a cluster
