"""The target that runs SageMaker Batch Transform jobs. Its modules need the `aws` extra."""

from mixtune.config.training import Model
from mixtune.imports import require_extra
from mixtune.inference.targets.sagemaker import SageMakerInference
from mixtune.inference.work import Work
from mixtune.models import locate


def check(inference: SageMakerInference, model: Model, trains: bool) -> None:
    require_extra("aws", "inference=sagemaker")
    from mixtune.inference.targets.sagemaker import jobs
    from mixtune.launch import aws

    jobs.check_requests(inference, model)
    if trains:  # Not only after hours of training.
        if not inference.model:
            jobs.check_image(inference, model, locate.locate(model.name, model.revision, "model.name"))
        if not inference.dry_run:
            aws.check_account(inference, "inference")


def run(work: Work[SageMakerInference]) -> None:
    from mixtune.inference.targets.sagemaker import jobs

    jobs.run(work)
