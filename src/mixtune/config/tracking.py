"""Keys of tracking."""

from dataclasses import dataclass

from mixtune.config.keys import Section, key


@dataclass
class Tracking(Section):
    uri: str | None = key(None, "MLflow's URI; else MLFLOW_TRACKING_URI, else SQLite in outputs/.")
    experiment: str = key("mixtune", "The MLflow experiment.")
