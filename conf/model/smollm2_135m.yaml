name: HuggingFaceTB/SmolLM2-135M-Instruct  # a small chat model (Llama architecture)
