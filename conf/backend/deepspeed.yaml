kind: deepspeed  # DeepSpeed ZeRO
