"""The keys that SageMaker's training jobs and its batch inference share."""

import re
from dataclasses import dataclass

from mixtune.config.keys import Affects, key
from mixtune.errors import UserError


@dataclass
class Account:
    s3_uri: str | None = key(None, "S3 prefix for the model and the data.", affects=Affects.SPEED)
    role: str | None = key(None, "ARN of the job's execution role.", affects=Affects.SPEED)
    region: str | None = key(None, "The AWS region; else your profile's.", affects=Affects.SPEED)
    endpoint_url: str | None = key(
        None, "Send AWS calls here instead, such as to the stand-in.", affects=Affects.SETUP
    )
    poll_seconds: float = key(15.0, "Between looks at the job.", above=0, affects=Affects.SPEED)

    def check_account_keys(self, where: str) -> None:
        if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.{0,700})?", self.s3_uri or ""):
            raise UserError(f"{where}=sagemaker needs {where}.s3_uri, in the form s3://bucket/prefix.")
        if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]+", self.role or ""):
            raise UserError(
                f"{where}=sagemaker needs {where}.role, in the form arn:aws:iam::123456789012:role/NAME."
            )
