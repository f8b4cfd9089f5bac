kind: mlflow  # mirror the run folder to MLflow
