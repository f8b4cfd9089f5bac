# MLflow, with the defaults of the tracking keys.
