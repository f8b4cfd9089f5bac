"""The requests that we send to SageMaker, and AWS's limits on them."""

from typing import Any

from mixtune.config.training import Model
from mixtune.errors import UserError
from mixtune.inference.targets.sagemaker import SageMakerInference
from mixtune.launch import aws

IMAGE_TRANSFORMERS = "5.5.3"  # With another, check image_models.txt again.
_HANDLER = f"huggingface-pytorch-inference:2.6.0-transformers{IMAGE_TRANSFORMERS}"
# By container, and by whether the instance has a GPU. The newest that sagemaker-core 2.27 lists.
_IMAGES = {
    ("handler", True): f"{_HANDLER}-gpu-py312-cu124-ubuntu22.04",
    ("handler", False): f"{_HANDLER}-cpu-py312-ubuntu22.04",
    ("vllm", True): "vllm:0.30.0-gpu-py312-cu130-ubuntu24.04-sagemaker",
    ("lmi", True): "djl-inference:0.38.0-lmi29.0.0-cu130",
}
_NEWEST_DRIVER = "al2-ami-sagemaker-batch-gpu-580"
_KEPLER_DRIVER = "al2-ami-sagemaker-batch-gpu-470"  # The last that runs the K80s of p2.
# By family and size, where it is more than one. The g families share theirs.
_GPUS = {
    "p2": {"8xlarge": 8, "16xlarge": 16},
    "p3": {"8xlarge": 4, "16xlarge": 8},
    "g": {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8},
}
_MODEL_DIR = "/opt/ml/model"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# MaxPayloadInMB times MaxConcurrentTransforms.
_MEGABYTES_IN_FLIGHT = 100
_STOCK_CONCURRENCY = 64


def _gpus(instance_type: str) -> int:
    family, _, size = instance_type.removeprefix("ml.").partition(".")
    if not family.startswith(("g", "p")):
        return 0
    return _GPUS.get(family, _GPUS["g"]).get(size, 1)


def concurrency(inference: SageMakerInference) -> int:
    """SageMaker's own default is 1, which leaves a batching server idle."""
    gpus = max(1, _gpus(inference.instance_type))
    return inference.concurrency or (gpus if inference.container == "handler" else _STOCK_CONCURRENCY)


def largest_payload(inference: SageMakerInference) -> int:
    """In megabytes."""
    return _MEGABYTES_IN_FLIGHT // concurrency(inference)


def _image(inference: SageMakerInference) -> str:
    where = aws.region(inference, "inference")
    if inference.image:
        return inference.image
    tag = _IMAGES.get((inference.container, _gpus(inference.instance_type) > 0))
    if not (image := aws.image(tag, where)):
        raise UserError(
            f"mixtune knows no image for container={inference.container} on {inference.instance_type} in "
            f"{where}. Set inference.image to one from AWS's list of Deep Learning Containers."
        )
    return image


def _environment(inference: SageMakerInference, trust_remote_code: bool) -> dict[str, str]:
    precision = None if inference.precision == "auto" else inference.precision
    settings: dict[str, Any]
    if inference.container == "handler":
        settings = {
            "SAGEMAKER_PROGRAM": "inference.py",
            "SAGEMAKER_SUBMIT_DIRECTORY": f"{_MODEL_DIR}/code",
            "SAGEMAKER_MODEL_SERVER_TIMEOUT": inference.timeout,  # Else it gives up after 60 s.
            "MIXTUNE_PRECISION": inference.precision,
            "MIXTUNE_TRUST_REMOTE_CODE": trust_remote_code and 1,
            # With no GPU the server would load one model per core.
            "SAGEMAKER_MODEL_SERVER_WORKERS": not _gpus(inference.instance_type) and concurrency(inference),
        }
    elif inference.container == "vllm":
        settings = {
            "SM_VLLM_MODEL": _MODEL_DIR,
            "SM_VLLM_GENERATION_CONFIG": "vllm",  # Not the model's own sampling defaults.
            "SM_VLLM_DTYPE": precision and _DTYPES[precision],
            "SM_VLLM_MAX_MODEL_LEN": inference.max_length or -1,  # Else it insists on the whole context.
            "SM_VLLM_TRUST_REMOTE_CODE": trust_remote_code and "true",
        }
    elif inference.container == "lmi":
        settings = {
            "HF_MODEL_ID": _MODEL_DIR,
            "OPTION_DTYPE": precision,
            "OPTION_PREDICT_TIMEOUT": inference.timeout,  # Else it gives up after 120 s.
            "OPTION_MAX_MODEL_LEN": inference.max_length,
            "OPTION_TRUST_REMOTE_CODE": trust_remote_code and "true",
        }
    else:
        if precision == "fp32":
            raise UserError("TGI does not run fp32. Set inference.precision to auto, bf16 or fp16.")
        settings = {
            "HF_MODEL_ID": _MODEL_DIR,
            "DTYPE": precision and _DTYPES[precision],
            "HF_MODEL_TRUST_REMOTE_CODE": trust_remote_code and "true",
        }
    return {name: str(value) for name, value in settings.items() if value} | inference.environment


def create_model(inference: SageMakerInference, model: Model, name: str, archive_uri: str) -> dict[str, Any]:
    container = {
        "Image": _image(inference),
        "ModelDataUrl": archive_uri,
        "Environment": _environment(inference, model.trust_remote_code),
    }
    return {"ModelName": name, "ExecutionRoleArn": inference.role, "PrimaryContainer": container}


def create_transform_job(
    inference: SageMakerInference, name: str, uri: str, payload_mb: int
) -> dict[str, Any]:
    """Each line of each file under `uri`/input/ becomes one HTTP request."""
    resources = {"InstanceType": inference.instance_type, "InstanceCount": inference.instance_count}
    if inference.ami_version or _gpus(inference.instance_type):
        driver = _KEPLER_DRIVER if inference.instance_type.startswith("ml.p2.") else _NEWEST_DRIVER
        resources["TransformAmiVersion"] = inference.ami_version or driver
    return {
        "TransformJobName": name,
        "ModelName": name,
        # MultiRecord would join lines into one request, of which a server reads only the first.
        "BatchStrategy": "SingleRecord",
        "MaxConcurrentTransforms": concurrency(inference),
        "MaxPayloadInMB": payload_mb,
        "ModelClientConfig": {"InvocationsTimeoutInSeconds": inference.timeout, "InvocationsMaxRetries": 2},
        "TransformInput": {
            "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": f"{uri}/input/"}},
            "ContentType": "application/json",
            "SplitType": "Line",
        },
        "TransformOutput": {
            "S3OutputPath": f"{uri}/output/",
            "Accept": "application/json",
            "AssembleWith": "Line",
        },
        "TransformResources": resources,
    }


def violations(operation: str, request: dict[str, Any]) -> list[str]:
    """What AWS would refuse, by the limits in botocore's model of the service."""
    problems = aws.violations(operation, request, "inference")
    in_flight = request.get("MaxConcurrentTransforms", 1) * max(1, request.get("MaxPayloadInMB", 6))
    if in_flight > _MEGABYTES_IN_FLIGHT:
        problems.append(
            f"inference.concurrency: MaxConcurrentTransforms times MaxPayloadInMB is {in_flight}, and may be "
            f"at most {_MEGABYTES_IN_FLIGHT}."
        )
    return problems
