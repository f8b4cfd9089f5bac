"""One transform job, from its input files to its clean-up. It is in the ledger before it is submitted."""

import contextlib
import re
import secrets
import time
from collections.abc import Iterator
from typing import Any, Self

from botocore.exceptions import BotoCoreError, ClientError

from mixtune import console
from mixtune.errors import JobFailed
from mixtune.inference.ledger import PENDING
from mixtune.inference.targets.openai_api import LARGEST_REPLY
from mixtune.inference.targets.sagemaker import SageMakerInference, api, containers
from mixtune.inference.work import Work

AWS_ERRORS = (BotoCoreError, ClientError)
_ENDED = ("Completed", "Failed", "Stopped")
# Each poll has botocore's own retries too.
_FAILED_POLLS = 10
_SENT = "sent/"


def is_unknown(error: Exception) -> bool:
    """SageMaker has two ways to say that there is no such job or model."""
    code = error.response["Error"]["Code"] if isinstance(error, ClientError) else None
    says_so = re.search(r"(not|n't) (find|found|exist)", str(error), re.IGNORECASE)
    return code == "ResourceNotFound" or (code == "ValidationException" and says_so is not None)


def new_state(work: Work[SageMakerInference]) -> dict[str, Any]:
    """All that it takes to find the job again, whatever the next command says."""
    inference = work.inference
    # A job's name is taken for ever, and has at most 63 letters, digits and hyphens.
    label = re.sub(r"[^A-Za-z0-9]", "-", inference.name)[:24]
    name = f"mixtune-{label}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
    bucket, prefix = api.location(inference)
    where = {"region": api.region(work.inference), "endpoint_url": inference.endpoint_url}
    return {"name": name, "bucket": bucket, "prefix": f"{prefix}jobs/{name}", **where}


class Attempt:
    """While it is entered, an interrupt stops the job."""

    def __init__(self, work: Work[SageMakerInference], state: dict[str, Any]) -> None:
        self.name: str = state["name"]
        self._work = work
        self.state = state
        self._bucket, self._prefix = state["bucket"], state["prefix"]
        self.s3, self._sagemaker = (
            api.client(service, state["region"], state["endpoint_url"]) for service in ("s3", "sagemaker")
        )
        self._read: dict[str, str] = {}  # The ETag of each output file that was read.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._stop()

    def put_input(self, file: str, requests: list[containers.Request]) -> None:
        self._work.ledger.set(_SENT + file, [record for request in requests for record in request.sent])
        body = b"".join(request.line + b"\n" for request in requests)
        self.s3.put_object(Bucket=self._bucket, Key=f"{self._prefix}/input/{file}", Body=body)

    def create(self, model: dict[str, Any], job: dict[str, Any]) -> None:
        calls = [(self._sagemaker.create_model, model), (self._sagemaker.create_transform_job, job)]
        for call, request in calls:
            try:
                call(**request)
            except ClientError as error:
                # Neither call is idempotent. The name is new, so whatever holds it is our own earlier try.
                if not re.search("ResourceInUse|already exist|must be unique", str(error)):
                    raise

    def status(self) -> str | None:
        """None if the job was never created."""
        try:
            return self._sagemaker.describe_transform_job(TransformJobName=self.name)["TransformJobStatus"]
        except ClientError as error:
            if is_unknown(error):
                return None
            raise

    def _objects(self, prefix: str) -> Iterator[dict[str, Any]]:
        for page in self.s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix):
            yield from page.get("Contents", [])

    def collect(self) -> None:
        """Save the results in each output file that is new."""
        ledger = self._work.ledger
        for item in self._objects(f"{self._prefix}/output/"):
            file = item["Key"].rpartition("/")[2].removesuffix(".out")
            if self._read.get(file) == item["ETag"] or not (sent := ledger.get(_SENT + file)):
                continue
            if item["Size"] > len(sent) * LARGEST_REPLY:
                reason = f"its output file passes the limit of {LARGEST_REPLY >> 20} MB a record"
                failures = {position: reason for position, _ in sent}
            else:
                body = self.s3.get_object(Bucket=self._bucket, Key=item["Key"])["Body"].read()
                results, failures = containers.read(self._work, body, sent)
                ledger.save(results)
            ledger.note_failures(failures)
            self._read[file] = item["ETag"]

    def finish(self) -> str:
        """Collect results until the job ends, and clean up. Its status says nothing of what it did."""
        ledger, inference = self._work.ledger, self._work.inference
        failed_polls = 0
        with self._work.progress() as refresh:
            while True:
                try:
                    # In this order, so that the last listing comes after the job's end.
                    job = self._sagemaker.describe_transform_job(TransformJobName=self.name)
                    self.collect()
                except AWS_ERRORS as error:
                    failed_polls += 1
                    if failed_polls == _FAILED_POLLS:
                        raise JobFailed(
                            f"lost sight of the job {self.name}, which may still be running: {error}\n"
                            "Running the command again attaches to it."
                        ) from None
                else:
                    failed_polls = 0
                    refresh(job["TransformJobStatus"])
                    if job["TransformJobStatus"] in _ENDED:
                        break
                time.sleep(inference.poll_seconds * (1 + failed_polls))
        ending = ": ".join(filter(None, [job["TransformJobStatus"], job.get("FailureReason")]))
        for name in ledger.names(_SENT):
            if name.removeprefix(_SENT) not in self._read:
                reason = f"SageMaker wrote no output for its file; the job {self.name} ended as {ending}"
                ledger.note_failures({position: reason for position, _ in ledger.get(name)})
        self.end()
        return job["TransformJobStatus"]

    def _stop(self) -> None:
        """Stop paying, and keep what is finished."""
        try:
            if self.status() == "InProgress":
                self._sagemaker.stop_transform_job(TransformJobName=self.name)
                console.notice(f"stopped the SageMaker job {self.name}.")
        except AWS_ERRORS as error:
            console.error(
                f"the job may still be running ({error}). Stop it with: aws sagemaker stop-transform-job "
                f"--region {self.state['region']} --transform-job-name {self.name}"
            )
            return
        with contextlib.suppress(*AWS_ERRORS):  # The ledger then still has the job, for the next command.
            self.collect()
            self.end()

    def end(self) -> None:
        """Remove what the job needed. The model's archive stays, for the next job."""
        try:
            self._sagemaker.delete_model(ModelName=self.name)
        except AWS_ERRORS as error:
            if not is_unknown(error):
                console.notice(f"the SageMaker model {self.name} was left behind: {error}")
        uri = f"s3://{self._bucket}/{self._prefix}/"
        if self._work.inference.keep_files:
            console.notice(f"the job's files stay in {uri}")
        else:
            try:
                self._delete_files()
            except AWS_ERRORS as error:
                console.notice(f"{uri} was left behind: {error}")
        self._work.ledger.forget(PENDING, _SENT)

    def _delete_files(self) -> None:
        keys = [{"Key": item["Key"]} for item in self._objects(f"{self._prefix}/")]
        for start in range(0, len(keys), 1000):
            batch = {"Objects": keys[start : start + 1000]}
            answer = self.s3.delete_objects(Bucket=self._bucket, Delete=batch)
            if answer.get("Errors"):  # S3 reports these with status 200.
                raise ClientError({"Error": answer["Errors"][0]}, "DeleteObjects")
