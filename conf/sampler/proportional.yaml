kind: proportional  # shares follow size
