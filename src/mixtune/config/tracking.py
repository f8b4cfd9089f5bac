"""Keys of tracking."""

import re
from dataclasses import dataclass

from mixtune.config.keys import Section, key
from mixtune.errors import UserError


@dataclass
class Tracking(Section):
    kind: str = key("mlflow", "Set by the `tracking` group.", choices=("mlflow", "none"))
    uri: str | None = key(None, "MLflow's URI; else MLFLOW_TRACKING_URI, else SQLite in outputs/.")
    experiment: str = key("mixtune", "The MLflow experiment.")
    tags: dict[str, str] = key({}, "Your own tags for the MLflow run.")
    system_metrics: bool = key(True, "Log this machine's CPU, memory, disk, network and GPU use.")
    log_model: bool = key(False, "Log the trained model, for `mlflow.transformers` to load.")
    register_model: str | None = key(None, "Log the model and register it under this name.")
    patience: float = key(
        20.0, "Seconds for which a job that has ended keeps trying to reach MLflow.", minimum=0
    )

    def check(self, where: str) -> None:
        if self.uri and not re.match(r"databricks|(?!file:)[\w+.-]+:", self.uri):
            raise UserError(
                f"{where}.uri: MLflow does not keep runs in a plain folder. Give a server, such as "
                "http://localhost:5000, or a database, such as sqlite:///runs/mlflow.db."
            )
        if not 0 < len(self.experiment) <= 256:
            raise UserError(f"{where}.experiment must be a name of 1 to 256 characters.")
        if self.register_model and re.search(r"[/:]", self.register_model):
            raise UserError(f"{where}.register_model: MLflow allows no '/' or ':' in a model's name.")
