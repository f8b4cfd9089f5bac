kind: none  # skip inference
