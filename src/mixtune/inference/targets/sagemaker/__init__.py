"""The target that runs SageMaker Batch Transform jobs. Its modules need the `aws` extra."""

from mixtune.config.inference import Inference
from mixtune.config.training import Model
from mixtune.imports import require_extra
from mixtune.inference.work import Work


def check(inference: Inference, model: Model, trains: bool) -> None:
    require_extra("aws", "inference=sagemaker")
    from mixtune.inference.targets.sagemaker import checks

    checks.check_requests(inference, model)
    if trains and not inference.dry_run:
        checks.check_account(inference)  # Not only after hours of training.


def run(work: Work) -> None:
    from mixtune.inference.targets.sagemaker import jobs

    jobs.run(work)
