kind: fsdp  # weights, gradients and optimizer sharded by FSDP2
