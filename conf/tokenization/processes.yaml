kind: processes  # worker processes, for Python tokenizers
