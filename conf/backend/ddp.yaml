kind: ddp  # a whole model on every rank
