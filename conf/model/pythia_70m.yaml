name: EleutherAI/pythia-70m  # a small base model (GPT-NeoX architecture)
