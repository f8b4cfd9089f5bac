"""Prompts go to SageMaker Batch Transform jobs. The other modules here need the `aws` extra."""

import re
from dataclasses import dataclass
from typing import Any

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
class SageMakerInference(RemoteInference):
    extra_body: dict[str, Any] = extra_body_key()
    s3_uri: str | None = key(None, "S3 prefix for the model and the data.", affects=Affects.SPEED)
    role: str | None = key(None, "ARN of the job's execution role.", affects=Affects.SPEED)
    region: str | None = key(None, "The AWS region; else your profile's.", affects=Affects.SPEED)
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
    poll_seconds: float = key(15.0, "Between looks at the job.", above=0, affects=Affects.SPEED)
    keep_files: bool = key(False, "Leave inputs and outputs on S3.", affects=Affects.SPEED)
    dry_run: bool = key(False, "Print the requests and send nothing.", affects=Affects.SPEED)
    endpoint_url: str | None = key(
        None, "Send AWS calls here instead, such as to the stand-in.", affects=Affects.SETUP
    )

    def check(self, where: str) -> None:
        super().check(where)
        check_url(self.endpoint_url, f"{where}.endpoint_url")
        if self.json_schema and self.container not in ("vllm", "tgi"):
            raise UserError(f"{where}.json_schema needs {where}.container=vllm or tgi on SageMaker.")
        if self.extra_body and self.container == "handler":
            raise no_server(where, f"{where}.container=handler")
        check_extra_body(self.extra_body, where)
        if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.{0,700})?", self.s3_uri or ""):
            raise UserError(f"inference=sagemaker needs {where}.s3_uri, in the form s3://bucket/prefix.")
        if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]+", self.role or ""):
            raise UserError(
                f"inference=sagemaker needs {where}.role, in the form arn:aws:iam::123456789012:role/NAME."
            )
        if self.choices and self.container != "handler":
            raise no_choices(where, f"container={self.container}", f"{where}.container=handler")

    @property
    def is_dry_run(self) -> bool:
        return self.dry_run

    @property
    def gives_likelihoods(self) -> bool:
        return self.container == "handler"
