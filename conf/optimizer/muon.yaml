kind: muon  # orthogonalised momentum for the layers' matrices, and AdamW for the rest
