kind: temperature  # shares follow size to the power alpha
