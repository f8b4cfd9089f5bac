kind: auto  # chosen from the tokenizer, the data and the CPUs
