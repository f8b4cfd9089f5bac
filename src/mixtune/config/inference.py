"""Keys of batch inference."""

from dataclasses import dataclass

from mixtune.config.keys import Section, key
from mixtune.config.sources import InferenceData


@dataclass
class Inference(Section):
    kind: str = key(
        "local", "Set by the `inference` group.", choices=("local", "server", "sagemaker", "none")
    )
    name: str = key("predictions", "Names the output file and the metrics, so a run can score several sets.")
    model: str | None = key(None, "The model to score; else this run's model/, else `model.name`.")
    data: InferenceData = key(InferenceData(), "The records to score.")
    baseline: bool = key(False, "Under `task=run`, also score the model before training.", free=True)
    max_new_tokens: int = key(64, "The longest output.", minimum=1)
    choices: list[str] | None = key(None, "Pick the likeliest of these answers instead of generating.")
    precision: str = key("auto", "Precision of the weights.", choices=("auto", "fp32", "bf16", "fp16"))
    on_too_long: str = key(
        "error", "What happens to a prompt that does not fit.", choices=("error", "truncate")
    )
    max_errors: int = key(0, "Records that may end in an error before the job fails.", minimum=0, free=True)
    url: str | None = key(None, "Base URL of an OpenAI-compatible server.", used_by=("server",))
    s3_uri: str | None = key(None, "S3 prefix for the model, inputs and outputs.", used_by=("sagemaker",))
