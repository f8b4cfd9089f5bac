"""What SageMaker's training jobs and its batch inference share. `where` is the section with the `Account`."""

import functools
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import boto3
import botocore.config
import botocore.session
import regex
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError

from mixtune.config.aws import Account
from mixtune.errors import LostSight, UserError, suggest

T = TypeVar("T")

ERRORS = (BotoCoreError, ClientError, Boto3Error)
ENDED = ("Completed", "Failed", "Stopped")
_FAILED_POLLS = 10  # Each has botocore's own retries too.
_IMAGES = "763104351884"  # The account of AWS's own, in these regions.
_REGIONS_OF_IMAGES = (
    *("us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1", "sa-east-1"),
    *("eu-west-1", "eu-west-2", "eu-west-3", "eu-central-1", "eu-north-1"),
    *("ap-northeast-1", "ap-northeast-2", "ap-south-1", "ap-southeast-1", "ap-southeast-2"),
)
_KEY_OF_FIELD = {
    "InstanceType": "instance_type",
    "TransformAmiVersion": "ami_version",
    "InvocationsTimeoutInSeconds": "timeout",
    "Environment": "environment",
    "MaxRuntimeInSeconds": "max_hours",
    "MaxWaitTimeInSeconds": "max_hours",
    "VolumeSizeInGB": "volume_gb",
    **dict.fromkeys(("Image", "TrainingImage"), "image"),
    **dict.fromkeys(("ExecutionRoleArn", "RoleArn"), "role"),
    **dict.fromkeys(("ModelDataUrl", "S3Uri", "S3OutputPath"), "s3_uri"),
}


@functools.cache
def client(service: str, region: str, endpoint_url: str | None) -> Any:
    # The standard mode backs off on throttling and on server errors.
    retries = botocore.config.Config(retries={"mode": "standard", "max_attempts": 8})
    return boto3.Session(region_name=region).client(service, endpoint_url=endpoint_url, config=retries)


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def location(account: Account) -> tuple[str, str]:
    """The bucket, and the start of every key."""
    bucket, prefix = split_uri(account.s3_uri or "")
    return bucket, f"{prefix.strip('/')}/".lstrip("/")


def region(account: Account, where: str) -> str:
    if not (name := account.region or boto3.Session().region_name):
        raise UserError(f"{where}=sagemaker needs a region. Set {where}.region, or AWS_DEFAULT_REGION.")
    return name


def image(tag: str | None, region: str) -> str | None:
    """The URI of one of AWS's Deep Learning Containers, if its place in `region` is known."""
    return tag and f"{_IMAGES}.dkr.ecr.{region}.amazonaws.com/{tag}" if region in _REGIONS_OF_IMAGES else None


def check_account(account: Account, where: str) -> None:
    own, (bucket, _) = region(account, where), location(account)
    try:
        if boto3.Session().get_credentials() is None:
            raise UserError("there are no AWS credentials. Set AWS_PROFILE, or the AWS_* key variables.")
        answer = client("s3", own, account.endpoint_url).head_bucket(Bucket=bucket)
    except ERRORS as error:
        raise UserError(f"{where}.s3_uri: cannot use the bucket {bucket} ({error}).") from None
    if answer.get("BucketRegion", own) != own:
        raise UserError(
            f"{where}.s3_uri: the bucket {bucket} is in {answer['BucketRegion']}, and SageMaker in "
            f"{own} reads only its own region. Change the bucket or {where}.region."
        )


def new_job(account: Account, where: str, label: str) -> dict[str, Any]:
    """What finds a job again, whatever the next command says. Store it before the job is made."""
    # A job's name is taken for ever, and has at most 63 letters, digits and hyphens.
    label = re.sub(r"[^A-Za-z0-9]", "-", label)[:24]
    name = f"mixtune-{label}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
    bucket, prefix = location(account)
    place = {"region": region(account, where), "endpoint_url": account.endpoint_url}
    return {"name": name, "bucket": bucket, "prefix": f"{prefix}jobs/{name}", **place}


def create(call: Callable[..., Any], request: dict[str, Any]) -> None:
    try:
        call(**request)
    except ClientError as error:
        # No such call is idempotent. The name is new, so whatever holds it is our own earlier try.
        if not re.search("ResourceInUse|already exist|must be unique", str(error)):
            raise


def is_unknown(error: Exception) -> bool:
    """SageMaker has two ways to say that there is no such job or model."""
    code = error.response["Error"]["Code"] if isinstance(error, ClientError) else None
    says_so = re.search(r"(not|n't) (find|found|exist)", str(error), re.IGNORECASE)
    return code == "ResourceNotFound" or (code == "ValidationException" and says_so is not None)


def polled(name: str, look: Callable[[], T], seconds: float) -> Iterator[T]:
    """What `look` returns, again and again. A few failures in a row are borne."""
    failures = 0
    while True:
        try:
            seen = look()
        except ERRORS as error:
            if (failures := failures + 1) == _FAILED_POLLS:
                raise LostSight(
                    f"lost sight of the job {name}, which may still be running: {error}\n"
                    "Running the command again attaches to it."
                ) from None
        else:
            failures = 0
            yield seen
        time.sleep(seconds * (1 + failures))


def objects(s3: Any, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        yield from page.get("Contents", [])


def exists(s3: Any, bucket: str, key: str) -> bool:
    try:
        s3.head_object(Bucket=bucket, Key=key)
    except ClientError as error:
        # S3 says 403 for a missing key to those who may not list it. A real denial shows in the upload.
        if error.response["Error"]["Code"] not in ("404", "403"):
            raise
        return False
    return True


def delete(s3: Any, bucket: str, keys: Iterable[str]) -> None:
    listed = [{"Key": key} for key in keys]
    for start in range(0, len(listed), 1000):
        answer = s3.delete_objects(Bucket=bucket, Delete={"Objects": listed[start : start + 1000]})
        if answer.get("Errors"):  # S3 reports these with status 200.
            raise ClientError({"Error": answer["Errors"][0]}, "DeleteObjects")


def delete_under(s3: Any, bucket: str, prefix: str) -> None:
    delete(s3, bucket, (item["Key"] for item in objects(s3, bucket, prefix)))


@functools.cache
def _service() -> Any:
    return botocore.session.get_session().get_service_model("sagemaker")


def violations(operation: str, request: Mapping[str, Any], where: str) -> list[str]:
    """What AWS would refuse, by limits that botocore's model of the service has but does not check."""

    def of(shape: Any, value: Any, field: str) -> Iterator[str]:
        if shape.type_name == "structure":
            for name, item in value.items():
                if name in shape.members:
                    yield from of(shape.members[name], item, name)
                else:
                    yield f"this botocore does not know the field {name}. Upgrade boto3."
            return
        named = f"{where}.{_KEY_OF_FIELD[field]}: {field}" if field in _KEY_OF_FIELD else field
        limits = shape.metadata
        size, what = (value, "is") if isinstance(value, int | float) else (len(value), "has length")
        if not limits.get("min", size) <= size <= limits.get("max", size):
            allowed = f"{limits.get('min', 0)} to {limits.get('max')}"
            yield f"{named} {what} {size}, outside AWS's range of {allowed}."
        elif value not in limits.get("enum", [value]):
            kind = "Batch Transform" if "Transform" in operation else "a training job"
            yield f"{named} cannot be {value!r} in {kind}. {suggest(value, limits['enum'])}"
        elif "pattern" in limits and not regex.fullmatch(limits["pattern"], value):
            yield f"{named} {value!r} does not match AWS's pattern {limits['pattern']}"
        elif shape.type_name == "map":
            for name, item in value.items():
                yield from of(shape.key, name, field)
                yield from of(shape.value, item, field)
        elif shape.type_name == "list":
            for item in value:
                yield from of(shape.member, item, field)

    return list(of(_service().operation_model(operation).input_shape, request, operation))
