"""What can be refused before a job is paid for."""

from pathlib import Path

import boto3

from mixtune.config.training import Model
from mixtune.errors import UserError
from mixtune.inference.targets.sagemaker import SageMakerInference, api
from mixtune.inference.targets.sagemaker.attempt import AWS_ERRORS
from mixtune.models.locate import ModelInfo


def check_requests(inference: SageMakerInference, model: Model) -> None:
    uri = (inference.s3_uri or "").rstrip("/")
    problems = [
        *api.violations("CreateModel", api.create_model(inference, model, "name", f"{uri}/model.tar.gz")),
        *api.violations("CreateTransformJob", api.create_transform_job(inference, "name", uri, 1)),
    ]
    if model.tokenizer._target_ and inference.container != "handler":
        problems.append(
            "a stock server cannot run model.tokenizer._target_. Set inference.container=handler."
        )
    if inference.container == "handler" and "HF_MODEL_ID" in inference.environment:
        problems.append("inference.environment: HF_MODEL_ID would bypass the handler. Use inference.model.")
    if problems:
        raise UserError("\n".join(problems))


def check_image(inference: SageMakerInference, model: Model, info: ModelInfo) -> None:
    """The handler's self-test would find this too, but only once an instance is paid for."""
    _, *lines = Path(__file__).with_name("image_models.txt").read_text().splitlines()
    is_usual = inference.container == "handler" and not inference.image and not model.trust_remote_code
    if is_usual and info.model_type not in " ".join(lines).split():
        raise UserError(
            f"inference=sagemaker: the handler's image has transformers {api.IMAGE_TRANSFORMERS}, which "
            f"cannot read a {info.model_type} model as later versions save it. Set inference.container=vllm, "
            "or inference.image to an image with a later transformers."
        )


def check_account(inference: SageMakerInference) -> None:
    region = api.region(inference)
    bucket, _ = api.location(inference)
    try:
        if boto3.Session().get_credentials() is None:
            raise UserError("there are no AWS credentials. Set AWS_PROFILE, or the AWS_* key variables.")
        answer = api.client("s3", region, inference.endpoint_url).head_bucket(Bucket=bucket)
    except AWS_ERRORS as error:
        raise UserError(f"inference.s3_uri: cannot use the bucket {bucket} ({error}).") from None
    if answer.get("BucketRegion", region) != region:
        raise UserError(
            f"inference.s3_uri: the bucket {bucket} is in {answer['BucketRegion']}, and SageMaker in "
            f"{region} reads only its own region. Change the bucket or inference.region."
        )
