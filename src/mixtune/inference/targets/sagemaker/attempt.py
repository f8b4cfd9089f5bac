"""One transform job, from its input files to its clean-up. It is in the ledger before it is submitted."""

import contextlib
from typing import Any, Self

from botocore.exceptions import ClientError

from mixtune import console
from mixtune.inference.ledger import PENDING
from mixtune.inference.targets.openai_api import LARGEST_REPLY
from mixtune.inference.targets.sagemaker import SageMakerInference, containers
from mixtune.inference.work import Work
from mixtune.launch import aws

_SENT = "sent/"


def new_state(work: Work[SageMakerInference]) -> dict[str, Any]:
    return aws.new_job(work.inference, "inference", work.inference.name)


class Attempt:
    """While it is entered, an interrupt stops the job."""

    def __init__(self, work: Work[SageMakerInference], state: dict[str, Any]) -> None:
        self.name: str = state["name"]
        self._work = work
        self.state = state
        self._bucket, self._prefix = state["bucket"], state["prefix"]
        self.s3, self._sagemaker = (
            aws.client(service, state["region"], state["endpoint_url"]) for service in ("s3", "sagemaker")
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
        aws.create(self._sagemaker.create_model, model)
        aws.create(self._sagemaker.create_transform_job, job)

    def status(self) -> str | None:
        """None if the job was never created."""
        try:
            return self._sagemaker.describe_transform_job(TransformJobName=self.name)["TransformJobStatus"]
        except ClientError as error:
            if aws.is_unknown(error):
                return None
            raise

    def collect(self) -> None:
        """Save the results in each output file that is new."""
        ledger = self._work.ledger
        for item in aws.objects(self.s3, self._bucket, f"{self._prefix}/output/"):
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

        def look() -> dict[str, Any]:
            # In this order, so that the last listing comes after the job's end.
            job = self._sagemaker.describe_transform_job(TransformJobName=self.name)
            self.collect()
            return job

        with self._work.progress() as refresh:
            for job in aws.polled(self.name, look, inference.poll_seconds):
                refresh(job["TransformJobStatus"])
                if job["TransformJobStatus"] in aws.ENDED:
                    break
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
        except aws.ERRORS as error:
            console.error(
                f"the job may still be running ({error}). Stop it with: aws sagemaker stop-transform-job "
                f"--region {self.state['region']} --transform-job-name {self.name}"
            )
            return
        with contextlib.suppress(*aws.ERRORS):  # The ledger then still has the job, for the next command.
            self.collect()
            self.end()

    def end(self) -> None:
        """Remove what the job needed. The model's archive stays, for the next job."""
        try:
            self._sagemaker.delete_model(ModelName=self.name)
        except aws.ERRORS as error:
            if not aws.is_unknown(error):
                console.notice(f"the SageMaker model {self.name} was left behind: {error}")
        uri = f"s3://{self._bucket}/{self._prefix}/"
        if self._work.inference.keep_files:
            console.notice(f"the job's files stay in {uri}")
        else:
            try:
                aws.delete_under(self.s3, self._bucket, f"{self._prefix}/")
            except aws.ERRORS as error:
                console.notice(f"{uri} was left behind: {error}")
        self._work.ledger.forget(PENDING, _SENT)
