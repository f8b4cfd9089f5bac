"""A stand-in for AWS on loopback: moto's S3, and a transform service that really runs its jobs.

Start it with `python -m mixtune.inference.targets.sagemaker.standin`.
"""

import contextlib
import http.client
import json
import logging
import math
import os
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from mixtune.inference.targets.sagemaker.api import violations
from mixtune.launch.aws import split_uri

BUCKET = "mixtune"
ROLE = "arn:aws:iam::123456789012:role/standin"
_ARN = "arn:aws:sagemaker:us-east-1:123456789012"


class Refused(Exception):
    """An error of the API: its code and its message."""


class RequestFailed(Exception):
    """The container gave no answer."""


class Container:
    """One unpacked archive, served by a process of its own."""

    def __init__(self, folder: Path, environment: dict[str, str], python: str) -> None:
        port_file, log_file = folder / "port", folder / "log"
        script = Path(__file__).with_name("container.py")
        with log_file.open("wb") as log:
            self._process = subprocess.Popen(
                [python, "-I", script, folder / "model", port_file],
                env={**os.environ, "HF_HUB_OFFLINE": "1", **environment},
                stdin=subprocess.PIPE,  # It ends when this closes.
                stdout=log,
                stderr=log,
                cwd=folder,
            )
        while not port_file.exists():
            if self._process.poll() is not None:
                self.close()
                raise RequestFailed(f"the container did not start: {log_file.read_text()[-600:]}")
            time.sleep(0.05)
        self._port = int(port_file.read_text())

    def invoke(self, body: bytes, headers: dict[str, str], timeout: float) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout)) as connection:
            connection.request("POST", "/invocations", body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def server_of(definition: dict[str, Any]) -> tuple[str, float]:
    """Which server a model's variables are meant for, and the seconds after which it drops a request."""
    variables = definition.get("Environment", {})
    if "SAGEMAKER_PROGRAM" in variables:
        return "handler", float(variables.get("SAGEMAKER_MODEL_SERVER_TIMEOUT", 60))
    has_options = any(name.startswith("OPTION_") for name in variables)
    if "djl-inference" in definition.get("Image", "") or has_options:
        return "lmi", float(variables.get("OPTION_PREDICT_TIMEOUT", 120))
    return "vllm" if "SM_VLLM_MODEL" in variables else "tgi", math.inf


class StandIn:
    """Serves S3 and SageMaker at `url`. `python` is the interpreter that plays the container."""

    def __init__(self, port: int = 0, python: str = sys.executable) -> None:
        import boto3
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.models: dict[str, dict[str, Any]] = {}
        self.jobs: dict[str, dict[str, Any]] = {}
        self.invocations = 0
        self._python = python
        self._scratch = tempfile.TemporaryDirectory(prefix="mixtune-standin-", ignore_cleanup_errors=True)
        self._lock = threading.Lock()
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", port, self._app, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        session = boto3.Session("testing", "testing", region_name="us-east-1")
        self.s3 = session.client("s3", endpoint_url=self.url)
        self.s3.create_bucket(Bucket=BUCKET)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._scratch.cleanup()  # A job that is still running would leave its model there.

    def overrides(self) -> list[str]:
        """What points mixtune here."""
        keys = {"endpoint_url": self.url, "region": "us-east-1", "s3_uri": f"s3://{BUCKET}/try", "role": ROLE}
        return ["inference=sagemaker", *(f"inference.{name}={value}" for name, value in keys.items())]

    def _app(self, environ: dict[str, Any], start_response: Any) -> Any:
        service, _, operation = environ.get("HTTP_X_AMZ_TARGET", "").partition(".")
        if service != "SageMaker":
            return self._moto(environ, start_response)
        request = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
        try:
            status, answer = "200 OK", self.call(operation, request)
        except Refused as error:
            status, answer = "400 Bad Request", {"__type": error.args[0], "message": error.args[1]}
        start_response(status, [("Content-Type", "application/x-amz-json-1.1")])
        return [json.dumps(answer).encode()]

    def call(self, operation: str, request: dict[str, Any]) -> dict[str, Any]:
        if problems := violations(operation, request):
            raise Refused("ValidationException", " ".join(problems))
        model, name = request.get("ModelName"), request.get("TransformJobName", "")
        with self._lock:
            if operation == "CreateModel":
                if model in self.models:
                    raise Refused("ValidationException", f'Cannot create already existing model "{model}".')
                self.models[request["ModelName"]] = request
                return {"ModelArn": f"{_ARN}:model/{model}"}
            if model is not None and model not in self.models:
                raise Refused("ValidationException", f'Could not find model "{model}".')
            if operation == "DeleteModel":
                del self.models[request["ModelName"]]
                return {}
            if operation == "CreateTransformJob":
                if name in self.jobs:
                    raise Refused(
                        "ResourceInUse", "Job name must be unique within an AWS account and region."
                    )
                self.jobs[name] = job = {**request, "TransformJobStatus": "InProgress"}
                container = self.models[request["ModelName"]]["PrimaryContainer"]
                threading.Thread(target=self._run, args=(job, container), daemon=True).start()
                return {"TransformJobArn": f"{_ARN}:transform-job/{name}"}
            if operation not in ("DescribeTransformJob", "StopTransformJob"):
                raise Refused("UnknownOperationException", f"The stand-in has no {operation}.")
            if name not in self.jobs:
                raise Refused("ValidationException", f"Could not find requested job with name {name}")
            if operation == "DescribeTransformJob":
                return dict(self.jobs[name])
            if self.jobs[name]["TransformJobStatus"] != "InProgress":
                raise Refused(
                    "ValidationException", "The request was rejected because the job is not running."
                )
            self.jobs[name]["TransformJobStatus"] = "Stopping"
            return {}

    def _run(self, job: dict[str, Any], definition: dict[str, Any]) -> None:
        failures = []
        try:
            bucket, prefix = split_uri(job["TransformInput"]["DataSource"]["S3DataSource"]["S3Uri"])
            pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
            keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
            out_bucket, out_prefix = split_uri(job["TransformOutput"]["S3OutputPath"])
            # One container does the work of all instances, a file at a time.
            with self.container(definition) as container:
                for key in keys:
                    name = key[prefix.rfind("/") + 1 :]
                    try:
                        data = self.s3.get_object(Bucket=bucket, Key=key)["Body"].read()
                        output = self.transform(job, container, name, data)
                    except RequestFailed as error:
                        failures.append(f"{name}: {error}")
                        output = None
                    if job["TransformJobStatus"] == "Stopping":
                        break
                    if output is not None:
                        out_key = f"{out_prefix.rstrip('/')}/{name}.out"
                        self.s3.put_object(Bucket=out_bucket, Key=out_key, Body=output)
        except Exception as error:  # A job always ends, as on AWS.
            failures.append(str(error))
        with self._lock:
            if job["TransformJobStatus"] == "Stopping":
                job["TransformJobStatus"] = "Stopped"
            elif failures:
                reason = f"AlgorithmError: {failures[0]}"[:1024]
                job |= {"TransformJobStatus": "Failed", "FailureReason": reason}
            else:
                job["TransformJobStatus"] = "Completed"

    @contextlib.contextmanager
    def container(self, definition: dict[str, Any]) -> Iterator[Container]:
        with tempfile.TemporaryDirectory(dir=self._scratch.name) as folder:
            bucket, key = split_uri(definition["ModelDataUrl"])
            body = self.s3.get_object(Bucket=bucket, Key=key)["Body"]
            with tarfile.open(fileobj=body, mode="r|gz", bufsize=1 << 16) as archive:
                archive.extractall(Path(folder, "model"), filter="data")
            container = Container(Path(folder), definition.get("Environment", {}), self._python)
            with contextlib.closing(container):
                yield container

    def transform(self, job: dict[str, Any], container: Container, name: str, data: bytes) -> bytes | None:
        """The output for the input file `name`. Like SageMaker, it never counts the answers."""
        source, client = job["TransformInput"], job.get("ModelClientConfig", {})
        limit = job.get("MaxPayloadInMB", 6) << 20
        bodies = data.removesuffix(b"\n").split(b"\n") if source.get("SplitType") == "Line" else [data]
        if any(len(body) > limit for body in bodies):
            raise RequestFailed("Too much data for max payload size")
        if job.get("BatchStrategy") != "SingleRecord":
            records, bodies = bodies, [b""]
            for record in records:
                if len(bodies[-1]) + len(record) >= limit:
                    bodies.append(b"")
                bodies[-1] += record + b"\n"
        server, patience = server_of(self.models.get(job["ModelName"], {}).get("PrimaryContainer", {}))
        timeout = min(patience, client.get("InvocationsTimeoutInSeconds", 600))
        headers = {
            "X-Container": server,
            "Content-Type": source.get("ContentType", ""),
            "Accept": job["TransformOutput"].get("Accept", "*/*"),
        }

        def invoke(body: bytes) -> bytes:
            problem = "the job was stopped"
            for _ in range(1 + client.get("InvocationsMaxRetries", 3)):
                if job["TransformJobStatus"] == "Stopping":
                    break
                with self._lock:
                    self.invocations += 1
                try:
                    status, answer = container.invoke(body, headers, timeout)
                except (OSError, http.client.HTTPException) as error:
                    problem = repr(error)
                    continue
                if status == 200:
                    return answer
                problem = f"Bad HTTP status received from algorithm: {status} {answer[:300]!r}"
            raise RequestFailed(problem)

        end = b"\n" if job["TransformOutput"].get("AssembleWith") == "Line" else b""
        with ThreadPoolExecutor(job.get("MaxConcurrentTransforms") or 1) as pool:
            return b"".join(answer + end for answer in pool.map(invoke, bodies))
