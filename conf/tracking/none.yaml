kind: none  # keep only the run folder; the same command with tracking=mlflow logs it later
