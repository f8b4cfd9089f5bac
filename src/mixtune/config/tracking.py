"""Keys of tracking."""

import re
from dataclasses import dataclass

from mixtune.config.keys import Section, key
from mixtune.errors import UserError
from mixtune.imports import require_extra


@dataclass
class Tracking(Section):
    kind: str = key("mlflow", "Set by the `tracking` group.", choices=("mlflow", "none"))
    uri: str | None = key(None, "MLflow's URI; else MLFLOW_TRACKING_URI, else SQLite in outputs/.")
    experiment: str = key("mixtune", "The MLflow experiment.")
    tags: dict[str, str] = key({}, "Your own tags for the MLflow run.")
    system_metrics: bool = key(True, "Log this machine's CPU, memory, disk, network and GPU use.")
    log_model: bool = key(False, "Log the trained model, for `mlflow.transformers` to load.")
    register_model: str | None = key(None, "Log the model and register it under this name.")
    tensorboard: bool = key(False, "Also write the metrics for TensorBoard, to the run's tensorboard/.")
    wandb: str | None = key(None, "Also send the metrics to this project of Weights & Biases.")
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
        for extra in ("tensorboard", "wandb"):
            if getattr(self, extra):
                require_extra(extra, f"{where}.{extra}")
        if self.register_model and re.search(r"[/:]", self.register_model):
            raise UserError(f"{where}.register_model: MLflow allows no '/' or ':' in a model's name.")
