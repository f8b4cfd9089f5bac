kind: classify  # tell a text's label
