"""The run folder, MLflow and reports."""
