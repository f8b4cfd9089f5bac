kind: adamw  # AdamW, or your own class in optimizer._target_
