kind: threads  # threads in one process, for Rust tokenizers
