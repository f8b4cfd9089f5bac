"""Real boto3 calls, moto's S3, and the real archive and handler in a process that cannot import mixtune."""

import contextlib
import json
import math
import shutil
import signal
import threading
import time

import botocore.endpoint
import pytest
from support import read_jsonl

from mixtune.errors import JobFailed, UserError
from mixtune.inference.targets.sagemaker import api, attempt
from mixtune.inference.targets.sagemaker.standin.service import BUCKET, ROLE, Refused, StandIn, server_of
from mixtune.tasks import infer

pytestmark = pytest.mark.slow


class Faulty(StandIn):
    """The stand-in, with hooks for faults. Containers stay warm, as starting one takes seconds."""

    def __init__(self):
        super().__init__()
        self.running, self.warm = contextlib.ExitStack(), {}

    def reset(self):
        self.models.clear()
        self.jobs.clear()
        self.invocations = 0
        self.before_call = lambda operation: None
        self.after_call = lambda operation: None
        self.edit_input = self.edit_output = lambda job, file, data: data
        for key in self.keys("try/jobs/"):
            self.s3.delete_object(Bucket=BUCKET, Key=key)

    def keys(self, prefix):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def call(self, operation, request):
        self.before_call(operation)
        answer = super().call(operation, request)
        self.after_call(operation)
        return answer

    def container(self, definition):
        if (archive := definition["ModelDataUrl"].rpartition("/")[2]) not in self.warm:
            self.warm[archive] = self.running.enter_context(super().container(definition))
        return contextlib.nullcontext(self.warm[archive])

    def transform(self, job, container, name, data):
        place = list(self.jobs).index(job["TransformJobName"]), int(name[5:10])
        return self.edit_output(
            *place, super().transform(job, container, name, self.edit_input(*place, data))
        )


@pytest.fixture(scope="module")
def service():
    with Faulty() as standin, standin.running:
        yield standin


@pytest.fixture
def aws(service):
    service.reset()
    return service


@pytest.fixture
def settings(aws):
    """Twelve records go as three files of two requests."""
    return {
        "kind": "sagemaker",
        "endpoint_url": aws.url,
        "s3_uri": f"s3://{BUCKET}/try",
        "role": ROLE,
        "records_per_request": 2,
        "concurrency": 2,
        "poll_seconds": 0.1,
    }


def assert_all_done(scoring, aws, jobs, model=None):
    assert scoring.outputs() == scoring.stock(model)
    assert len(aws.jobs) == jobs
    assert not aws.models and not aws.keys("try/jobs/")


def lines(data):
    return [line + b"\n" for line in data.splitlines()]


def test_the_handler_gives_what_stock_generate_does(scoring, aws, settings):
    scoring(**settings)
    assert_all_done(scoring, aws, jobs=1)
    assert aws.invocations == 6
    assert [line["label"] for line in scoring.lines()] == ["Negative", "Positive"] * 6


@pytest.mark.parametrize(
    "generation",
    [{"choices": ["Positive", "Negative"]}, {"temperature": 0.8, "top_p": 0.9}, {"stop": ["e", "t"]}],
    ids=str,
)
def test_switching_the_target_changes_no_line(scoring, settings, workers, generation):
    scoring.records[2]["text"] = "x " * 600
    scoring.write(scoring.records)
    here = scoring(**generation, max_errors=1, name="here")
    there = scoring(**settings, **generation, max_errors=1, name="there")
    assert list(here.values()) == list(there.values())
    for one, other in zip(scoring.lines("here"), scoring.lines("there"), strict=True):
        assert one.pop("probabilities", {}) == pytest.approx(other.pop("probabilities", {}), rel=1e-3)
        assert one == other


def test_an_unchanged_model_is_uploaded_once(scoring, aws, settings, capsys):
    for name in ("first", "second"):
        capsys.readouterr()
        scoring(**settings | {"s3_uri": f"s3://{BUCKET}/fresh/"}, name=name, data={"max_examples": 1})
        assert ("uploading the model" in capsys.readouterr().err) == (name == "first")
    assert len(aws.keys("fresh/")) == 1


def test_an_adapter_is_merged_into_the_archive(scoring, aws, settings, adapter, capfd):
    scoring(**settings, model=str(adapter[0]))
    assert "Setting accelerator" not in "".join(capfd.readouterr())  # DeepSpeed's, when it is imported.
    assert_all_done(scoring, aws, jobs=1, model=adapter[1])


DAMAGE = {
    "only the first document answered": lambda data: lines(data)[0],
    "no output": lambda data: None,
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-20],
    "one answer in place of another": lambda data: data.replace(lines(data)[-1], lines(data)[0]),
    "not json": lambda data: b"\xff<html>\n",
    "nested too deep": lambda data: b"[" * 100_000,
    "too large": lambda data: data + b" " * (33 << 20),
    "other json": lambda data: b'{"replies": [{"id": 4}, 7]}\n[]\n',
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_a_completed_job_lost_is_sent_again(scoring, aws, settings, damage):
    aws.edit_output = lambda job, file, data: DAMAGE[damage](data) if (job, file) == (0, 1) else data
    scoring(**settings)
    assert_all_done(scoring, aws, jobs=2)
    assert aws.invocations <= 6 + 4


def test_answers_are_matched_by_id_however_they_are_ordered_or_repeated(scoring, aws, settings):
    foreign = b'{"replies":[{"id":11,"tokens":[5],"finish":"stop"},{"id":99,"tokens":[],"finish":"stop"}]}\n'
    aws.edit_output = lambda job, file, data: foreign * (file == 0) + b"\n".join(lines(data)[::-1] * 2)
    scoring(**settings)
    assert_all_done(scoring, aws, jobs=1)


def test_completed_with_no_output_fails_after_a_bounded_number_of_jobs(scoring, aws, settings):
    aws.edit_output = lambda job, file, data: None
    with pytest.raises(JobFailed, match=r"(?s)12 of 12 records got no result.*wrote no output.*Completed"):
        scoring(**settings, retries=1)
    assert len(aws.jobs) == 2 and scoring.outputs() == [None] * 12


def test_a_failed_job_keeps_its_finished_files(scoring, aws, settings):
    aws.edit_input = lambda job, file, data: data + b"not json\n" if (job, file) == (0, 1) else data
    with pytest.raises(JobFailed, match=r"(?s)4 of 12 records got no result.*Failed.*400"):
        scoring(**settings, retries=0)
    aws.invocations = 0
    scoring(**settings)
    assert_all_done(scoring, aws, jobs=2)
    assert aws.invocations == 2


def test_the_container_cannot_import_mixtune_and_a_failed_start_gives_its_reason(
    scoring, settings, monkeypatch
):
    monkeypatch.setattr("mixtune.inference.targets.sagemaker.archive._ENTRY", b"import mixtune.errors\n")
    with pytest.raises(JobFailed, match=r"(?s)12 of 12.*did not start.*ModuleNotFoundError"):
        scoring(**settings, retries=0)


@pytest.fixture
def no_back_off(monkeypatch):
    monkeypatch.setattr(botocore.endpoint, "time", type("Time", (), {"sleep": lambda seconds: None}))


def fail_first(counts, code="ThrottlingException"):
    def hook(operation):
        if counts.get(operation):
            counts[operation] -= 1
            raise Refused(code, "Rate exceeded")

    return hook


def test_throttling_and_lost_answers_cost_no_second_job(scoring, aws, settings, no_back_off):
    # More failed looks than botocore retries by itself; and calls that took effect but seemed to fail.
    throttled = {"CreateModel": 2, "CreateTransformJob": 2, "DescribeTransformJob": 20, "DeleteModel": 2}
    aws.before_call = fail_first(throttled)
    aws.after_call = fail_first({"CreateModel": 1, "CreateTransformJob": 1})
    scoring(**settings)
    assert_all_done(scoring, aws, jobs=1)
    assert not any(throttled.values())


def test_losing_sight_of_a_job_leaves_it_to_attach_to(scoring, aws, settings, no_back_off, monkeypatch):
    monkeypatch.setattr("mixtune.launch.aws._FAILED_POLLS", 2)
    aws.before_call = fail_first({"DescribeTransformJob": 1000})
    with pytest.raises(JobFailed, match="may still be running"):
        scoring(**settings)
    aws.before_call = lambda operation: None
    scoring(**settings)
    assert_all_done(scoring, aws, jobs=1)


def test_a_refused_job_is_reported_and_cleaned_up(scoring, aws, settings):
    aws.before_call = fail_first({"CreateTransformJob": 1}, "ResourceLimitExceeded")
    with pytest.raises(JobFailed, match="ResourceLimitExceeded"):
        scoring(**settings)
    assert not aws.models and not aws.keys("try/jobs/")


def test_listings_are_read_past_their_first_page(scoring, aws, settings, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    scoring(**settings, instance_count=6, keep_files=True)
    assert aws.s3.list_objects_v2(Bucket=BUCKET, Prefix="try/jobs/")["IsTruncated"]
    assert len(aws.keys("try/jobs/")) == 2 * 6
    assert scoring.outputs() == scoring.stock() and len(aws.jobs) == 1


def test_a_job_stopped_from_outside_is_no_success_and_is_not_restarted(scoring, aws, settings):
    def stop(job, file, data):
        if (job, file) == (0, 1):
            aws.call("StopTransformJob", {"TransformJobName": next(iter(aws.jobs))})
        return data

    aws.edit_input = stop
    with pytest.raises(JobFailed, match="stopped from outside, with 8 record"):
        scoring(**settings)
    assert len(aws.jobs) == 1
    scoring(**settings)
    assert_all_done(scoring, aws, jobs=2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_attaches_again_and_ctrl_c_stops_the_job(mixtune, scoring, aws, number):
    reached, release = threading.Event(), threading.Event()

    def hold(job, file, data):
        if (job, file) == (0, 1):
            reached.set()
            release.wait(120)
        return data

    aws.edit_input = hold
    data = [f"path={scoring.file}", "prompt='{text}'", f"system={scoring.system}"]
    arguments = ["task=infer", "tracking=none", "hydra.run.dir=out", *aws.overrides()]
    arguments += [
        f"inference.{each}" for each in ("max_new_tokens=6", "records_per_request=4", "poll_seconds=0.05")
    ]
    arguments += [f"inference.data.{each}" for each in data]
    with mixtune.start(*arguments) as process:
        while not reached.wait(0.05):
            assert process.poll() is None, process.stdout.read()
        process.send_signal(number)
        output, _ = process.communicate()
    (job,) = aws.jobs.values()
    assert process.returncode != 0
    if number == signal.SIGINT:
        assert job["TransformJobStatus"] == "Stopping", output
        assert not aws.models and not aws.keys("try/jobs/")
        release.set()
        while job["TransformJobStatus"] != "Stopped":
            time.sleep(0.01)
    else:
        assert job["TransformJobStatus"] == "InProgress"
        aws.after_call = lambda operation: release.set()
    output = mixtune(*arguments)
    assert ("attaching" in output) == (number == signal.SIGKILL)
    assert [
        line["output"] for line in read_jsonl(mixtune.folder / "out/predictions.jsonl")
    ] == scoring.stock()
    assert (len(aws.jobs), aws.invocations) == ((1, 3) if number == signal.SIGKILL else (2, 1 + 4 - 2))


def test_dying_before_the_job_exists_leaves_nothing_behind(scoring, aws, settings, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(attempt.Attempt, "create", lambda *_: exit())
        scoring(**settings)
    assert aws.keys("try/jobs/")
    scoring(**settings)
    assert_all_done(scoring, aws, jobs=1)


@pytest.fixture
def stock(settings, model_with_start_token):
    """Three files of four records."""
    return settings | {"model": str(model_with_start_token), "image": "stock", "concurrency": 4}


@pytest.mark.parametrize("container", ["vllm", "tgi", "lmi"])
def test_a_stock_server_gets_one_record_a_request_and_one_start_token(scoring, aws, stock, container):
    scoring(**stock | {"concurrency": None}, container=container)
    assert_all_done(scoring, aws, jobs=1, model=stock["model"])
    (job,) = aws.jobs.values()
    assert (job["BatchStrategy"], job["MaxConcurrentTransforms"], aws.invocations) == ("SingleRecord", 64, 12)


@pytest.fixture(scope="module")
def opinionated_model(tmp_path_factory, model_with_start_token):
    folder = shutil.copytree(model_with_start_token, tmp_path_factory.mktemp("opinionated") / "model")
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 0.2, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return str(folder)


@pytest.mark.parametrize("container", ["vllm", "tgi", "lmi"])
def test_a_stock_server_decodes_and_finishes_as_the_local_engine(
    scoring, aws, stock, opinionated_model, workers, container
):
    sent = []
    aws.edit_input = lambda job, file, data: sent.append((data, *aws.models.values())) or data
    scoring(model=opinionated_model, stop=["e", "t"], name="here")
    scoring(**stock | {"model": opinionated_model}, stop=["e", "t"], container=container, timeout=900)
    assert scoring.lines() == scoring.lines("here")
    assert {"unfinished" in line for line in scoring.lines()} == {True, False}
    body = json.loads(lines(sent[0][0])[0])
    assert body.get("parameters", body)["stop"] == ["e", "t"]
    assert server_of(sent[0][1]["PrimaryContainer"]) == (container, 900 if container == "lmi" else math.inf)


def test_extra_body_reaches_a_stock_server(scoring, stock, capsys):
    extra = {"parameters": {"typical_p": 0.5, "details": None}}
    scoring(**stock, container="tgi", extra_body=extra, dry_run=True)
    parameters = json.loads(capsys.readouterr().out.splitlines()[-1])["parameters"]
    assert parameters == {"max_new_tokens": 6, "do_sample": False, "return_full_text": True, "typical_p": 0.5}


def test_the_handler_gets_a_request_for_each_gpu(scoring, settings):
    # As in instance_gpu_info.json of sagemaker-core.
    counts = {"p2.xlarge": 1, "p2.8xlarge": 8, "p2.16xlarge": 16, "p3.2xlarge": 1, "p3.8xlarge": 4}
    counts |= {"p3.16xlarge": 8, "g4dn.12xlarge": 4, "g4dn.16xlarge": 1, "g5.8xlarge": 1, "g5.48xlarge": 8}
    for instance, gpus in counts.items():
        config = scoring.config(**settings | {"concurrency": None, "instance_type": f"ml.{instance}"})
        assert (
            api.create_transform_job(config.inference, "job", "s3://b", 1)["MaxConcurrentTransforms"] == gpus
        )


@pytest.mark.parametrize(
    ("container", "image"),
    [
        ("lmi", "djl-inference:0.38.0-lmi29.0.0-cu130"),
        ("vllm", "vllm:0.30.0-gpu-py312-cu130-ubuntu24.04-sagemaker"),
    ],
)
def test_default_images_are_ones_that_sagemaker_core_lists(scoring, settings, container, image):
    config = scoring.config(**settings, container=container)
    request = api.create_model(config.inference, config.model, "model", "s3://b/model.tar.gz")
    assert request["PrimaryContainer"]["Image"] == f"763104351884.dkr.ecr.us-east-1.amazonaws.com/{image}"


def test_a_server_that_reads_only_the_first_document_loses_nothing_silently(scoring, aws, stock):
    def multi_record(job, file, data):
        list(aws.jobs.values())[job]["BatchStrategy"] = "MultiRecord"
        return data

    aws.edit_input = multi_record
    with pytest.raises(JobFailed, match=r"(?s)12 of 12 records got no result.*1 answer\(s\) for 4 request"):
        scoring(**stock, container="tgi", retries=0)
    assert [job["TransformJobStatus"] for job in aws.jobs.values()] == ["Completed"]
    scoring(**stock, container="tgi")
    assert_all_done(scoring, aws, jobs=3, model=stock["model"])


def documents(data):
    return lines(data.replace(b"\n ", b"").replace(b"\n}", b"}"))


@pytest.mark.parametrize("container", ["vllm", "tgi"])
@pytest.mark.parametrize(
    "order", [(3, 2, 1, 0), (0, 1, 1, 3), (0, 1, 2, 3, 3), (0, 1, 3), "truncated"], ids=str
)
def test_a_stock_servers_file_is_used_only_if_it_lines_up(scoring, aws, stock, container, order):
    def damage(data):
        return data[:-9] if order == "truncated" else b"".join(documents(data)[index] for index in order)

    aws.edit_output = lambda job, file, data: damage(data) if (job, file) == (0, 1) else data
    scoring(**stock, container=container)
    assert_all_done(scoring, aws, jobs=2, model=stock["model"])
    assert aws.invocations == 12 + 4


def test_a_record_that_a_stock_server_refuses_costs_no_other_in_the_end(scoring, aws, stock):
    aws.edit_input = lambda job, file, data: b"{}\n" if b"number number 2" in data else data
    with pytest.raises(JobFailed, match=r"(?s)1 of 12 records got no result.*'r7'"):
        scoring(**stock, container="tgi", retries=1)


def test_a_dry_run_prints_the_very_requests_and_sends_nothing(scoring, aws, settings, capsys):
    calls, sent = [], []
    aws.before_call = calls.append
    scoring(**settings, dry_run=True)
    printed = capsys.readouterr().out
    assert not calls and not aws.keys("try/jobs/") and "6 request(s) in 3 file(s)" in printed
    aws.edit_input = lambda job, file, data: sent.append((data, *aws.models.values())) or data
    scoring(**settings)
    (job,) = aws.jobs.values()
    del job["TransformJobStatus"]
    printed = printed.replace(printed.split('"ModelName": "')[1].split('"')[0], job["ModelName"])
    assert json.dumps(job, indent=2) in printed and json.dumps(sent[0][1], indent=2) in printed
    assert lines(sent[0][0])[0].decode() in printed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"s3_uri": None}, "needs inference.s3_uri"),
        ({"role": "MyRole"}, "needs inference.role"),
        ({"instance_type": "ml.p5.48xlarge"}, "inference.instance_type"),
        ({"instance_type": "ml.g5.xlarg"}, "Did you mean 'ml.g5.xlarge'"),
        ({"concurrency": 101}, "at most 100"),
        ({"timeout": 3601}, "inference.timeout.*1 to 3600"),
        ({"environment": {"A": "x" * 1025}}, "inference.environment"),
        ({"environment": {"A-B": "x"}}, "inference.environment"),
        ({"environment": {"HF_MODEL_ID": "x"}}, "bypass"),
        ({"ami_version": "gpu_580"}, "inference.ami_version"),
        ({"container": "tgi"}, "inference.image"),
        ({"region": "af-south-1"}, "inference.image"),
        ({"container": "vllm", "choices": ["a", "b"]}, "likelihood"),
        ({"s3_uri": "s3://absent/x", "top": {"task": "run"}}, "cannot use the bucket absent"),
        ({"region": "eu-west-1", "top": {"task": "run"}}, "is in us-east-1"),
    ],
)
def test_what_aws_would_refuse_is_refused_first(scoring, settings, change, message):
    with pytest.raises(UserError, match=message):
        infer.job(scoring.config(**settings | change), scoring.folder).check()


def test_any_inference_name_gives_a_valid_job_name(scoring, settings):
    for name in ("a", "x_" * 40, "a.b-"):
        work = type("Work", (), {"inference": scoring.config(**settings, name=name).inference})
        assert not api.violations(
            "DescribeTransformJob", {"TransformJobName": attempt.new_state(work)["name"]}
        )
