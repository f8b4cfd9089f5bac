kind: adamw_8bit  # orthogonalised momentum for the layers' matrices, and AdamW for the rest
