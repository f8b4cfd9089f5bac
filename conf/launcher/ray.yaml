kind: ray  # ranks on Ray Train
