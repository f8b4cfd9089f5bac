kind: unimax  # equal shares, and no source past max_epochs
