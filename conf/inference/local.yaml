kind: local  # on this machine
