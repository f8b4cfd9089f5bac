kind: adamw_8bit  # AdamW with the moments of wide matrices in 8 bits
