"""Mirror a run folder to MLflow."""
