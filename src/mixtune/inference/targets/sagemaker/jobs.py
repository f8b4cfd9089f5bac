"""Run transform jobs until no record is pending, or the retries are spent."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mixtune import console
from mixtune.config.training import Model
from mixtune.errors import JobFailed, UserError
from mixtune.inference.ledger import PENDING
from mixtune.inference.targets.sagemaker import SageMakerInference, api, archive, containers
from mixtune.inference.targets.sagemaker.attempt import Attempt, new_state
from mixtune.inference.work import Work
from mixtune.launch import aws
from mixtune.models.locate import ModelInfo

_RETRIES = 2
_MEGABYTE = 1_000_000  # The smaller reading of AWS's "MB".
# Whole files go to instances, and one failed request loses its file. So: several files each, none large.
_FILES_PER_INSTANCE = 4
_LARGEST_FILE = {"handler": 4096, "stock": 512}
_MAX_FILES = 5000


def run(work: Work[SageMakerInference]) -> None:
    inference, ledger = work.inference, work.ledger
    check_image(inference, work.model, work.info)
    if inference.dry_run:
        _dry_run(work)
        return
    aws.check_account(inference, "inference")
    retries = _RETRIES if inference.retries is None else inference.retries
    try:
        jobs = _attach(work)
        while (pending := ledger.counts().pending) and jobs <= retries:
            if jobs:
                console.notice(f"{pending} record(s) are still pending, and go into another job.")
            with Attempt(work, new_state(work)) as attempt:
                if _submit(work, attempt, jobs):
                    _finish(work, attempt)
            jobs += 1
    except aws.ERRORS as error:
        raise JobFailed(f"a call to AWS failed: {error}") from None


def _attach(work: Work[SageMakerInference]) -> int:
    """Finish the job of a command that died, instead of paying for another. Returns how many that was."""
    state = work.ledger.get(PENDING)
    if state is None:
        return 0
    with Attempt(work, state) as attempt:
        if (status := attempt.status()) is None:
            attempt.end()
            return 0
        console.notice(f"attaching to the SageMaker job {attempt.name}, which is {status}.")
        if status == "InProgress":
            _finish(work, attempt)
            return 1
        attempt.finish()  # It ended before this command, which therefore asks for the rest.
        return 0


def _finish(work: Work[SageMakerInference], attempt: Attempt) -> None:
    if attempt.finish() == "Stopped" and (pending := work.ledger.counts().pending):
        # Somebody meant it to stop, so another job is for them to ask for.
        raise JobFailed(
            f"the SageMaker job {attempt.name} was stopped from outside, with {pending} "
            "record(s) pending. The others are saved."
        )


def _input_files(
    work: Work[SageMakerInference], earlier_jobs: int
) -> Iterator[tuple[str, list[containers.Request]]]:
    """The pending records as named files of requests. A record that cannot be sent gets its error instead."""
    inference, pending = work.inference, work.ledger.counts().pending
    handler = inference.container == "handler"
    # Enough to keep all of an instance's workers busy.
    at_once = api.concurrency(work.inference) * (inference.records_per_request if handler else 1)
    size = max(at_once, math.ceil(pending / inference.instance_count / _FILES_PER_INSTANCE))
    largest = _LARGEST_FILE["handler" if handler else "stock"]
    size = min(size, math.ceil(pending / inference.instance_count), largest)
    # Smaller each time: a request that timed out gets shorter, and one that fails takes fewer with it.
    shrink = (4 if handler else 24) ** earlier_jobs
    size = max(size // shrink, math.ceil(pending / _MAX_FILES))
    limit = api.largest_payload(work.inference) * _MEGABYTE
    for index, chats in enumerate(work.ledger.pending(size)):
        requests, per_request = [], max(1, inference.records_per_request // shrink)
        for request in containers.requests(work, work.inputs.encode(chats), per_request):
            if len(request.line) < limit:
                requests.append(request)
            else:
                error = f"its request passes SageMaker's limit of {limit} bytes. Lower inference.concurrency."
                work.ledger.save({position: {"error": error} for position, _ in request.sent})
        if requests:
            yield f"part-{index:05d}.jsonl", requests


def _calls(work: Work[SageMakerInference], state: dict[str, Any], longest_line: int) -> list[dict[str, Any]]:
    name, uri = state["name"], f"s3://{state['bucket']}/{state['prefix']}"
    return [
        api.create_model(work.inference, work.model, name, archive.uri(work)),
        api.create_transform_job(work.inference, name, uri, longest_line // _MEGABYTE + 1),
    ]


def _submit(work: Work[SageMakerInference], attempt: Attempt, earlier_jobs: int) -> bool:
    """False if there turned out to be nothing to send."""
    work.ledger.set(PENDING, attempt.state)
    longest = 0
    try:
        for file, requests in _input_files(work, earlier_jobs):
            attempt.put_input(file, requests)
            longest = max(longest, *(len(request.line) for request in requests))
        if not longest:
            attempt.end()
            return False
        archive.upload(work, attempt.s3)
        attempt.create(*_calls(work, attempt.state, longest))
    except Exception:
        # A call whose answer was lost may still have made the job. Then the ledger must keep it.
        if attempt.status() is None:
            attempt.end()
        raise
    console.say(f"Started the SageMaker job {attempt.name}.")
    return True


def _dry_run(work: Work[SageMakerInference]) -> None:
    state = new_state(work)
    files = requests = longest = 0
    first = b""
    for _, lines in _input_files(work, 0):
        files, requests, first = files + 1, requests + len(lines), first or lines[0].line
        longest = max(longest, *(len(request.line) for request in lines))
    counts = work.ledger.counts()
    console.say(
        f"Dry run. {counts.pending} record(s) would go as {requests} request(s) in {files} file(s); "
        f"{counts.errors} cannot be sent."
    )
    operations = ("CreateModel", "CreateTransformJob")
    for operation, request in zip(operations, _calls(work, state, longest), strict=True):
        console.say(f"\n{operation}\n{json.dumps(request, indent=2)}")
    console.say(f"\nThe first request to the container\n{first.decode()}")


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
