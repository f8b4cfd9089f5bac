kind: weights  # shares follow each source's weight
