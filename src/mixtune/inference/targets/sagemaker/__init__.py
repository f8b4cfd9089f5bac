"""Prompts go to SageMaker Batch Transform jobs. The other modules here need the `aws` extra."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.aws import Account
from mixtune.config.keys import Affects, key
from mixtune.errors import UserError
from mixtune.inference.targets import (
    RemoteInference,
    check_extra_body,
    check_url,
    extra_body_key,
    no_choices,
    no_server,
)


@dataclass
class SageMakerInference(Account, RemoteInference):
    extra_body: dict[str, Any] = extra_body_key()
    instance_type: str = key("ml.g5.xlarge", "The machines of the job.", affects=Affects.SETUP)
    instance_count: int = key(1, "How many of them.", minimum=1, maximum=100, affects=Affects.SPEED)
    container: str = key(
        "handler",
        "mixtune's handler in the Hugging Face PyTorch image, or a stock server.",
        choices=("handler", "vllm", "lmi", "tgi"),
    )
    image: str | None = key(None, "The image's URI; else AWS's own.", affects=Affects.SETUP)
    ami_version: str | None = key(
        None, "`TransformAmiVersion`; else the newest driver on a GPU.", affects=Affects.SPEED
    )
    environment: dict[str, str] = key({}, "Further variables of the container.", affects=Affects.SETUP)
    records_per_request: int = key(64, "With `container=handler`.", minimum=1, affects=Affects.SPEED)
    keep_files: bool = key(False, "Leave inputs and outputs on S3.", affects=Affects.SPEED)
    dry_run: bool = key(False, "Print the requests and send nothing.", affects=Affects.SPEED)

    def check(self, where: str) -> None:
        super().check(where)
        check_url(self.endpoint_url, f"{where}.endpoint_url")
        if self.json_schema and self.container not in ("vllm", "tgi"):
            raise UserError(f"{where}.json_schema needs {where}.container=vllm or tgi on SageMaker.")
        if self.extra_body and self.container == "handler":
            raise no_server(where, f"{where}.container=handler")
        check_extra_body(self.extra_body, where)
        self.check_account_keys(where)
        if self.choices and self.container != "handler":
            raise no_choices(where, f"container={self.container}", f"{where}.container=handler")

    @property
    def is_dry_run(self) -> bool:
        return self.dry_run

    @property
    def gives_likelihoods(self) -> bool:
        return self.container == "handler"
