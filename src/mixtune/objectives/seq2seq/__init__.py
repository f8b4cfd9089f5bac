"""An encoder reads the prompt, and a decoder predicts the reply."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.objective import Format, ModelClass, ObjectiveConfig
from mixtune.errors import UserError


@dataclass
class Seq2SeqConfig(ObjectiveConfig):
    examples = Format.EXCHANGES
    model = ModelClass.ENCODER_DECODER
    base_rate = 2e-4

    def check_config(self, config: Any) -> None:
        super().check_config(config)
        if config.tracking.log_model or config.tracking.register_model:
            raise UserError(
                "MLflow logs a model as a pipeline, and transformers has none for objective=seq2seq. Unset "
                "tracking.log_model and tracking.register_model; the run folder has the model."
            )
