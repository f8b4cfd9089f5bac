name: databricks/dolly-v2-7b  # Pythia 6.9B tuned on Dolly; needs a sharded backend
