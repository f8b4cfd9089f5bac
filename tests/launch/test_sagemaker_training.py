"""`launcher=sagemaker`, through AWS's `sagemaker-training` package and moto's S3. No call goes to AWS."""

import json
import os
import shutil
import signal

import pytest
import slow_optimizer
from support import needed
from training_runs import SETTINGS, assert_same_curve, write_mixture
from written_runs import mlflow_runs, wait_until

from mixtune.config.compose import compose
from mixtune.errors import UserError

pytestmark = pytest.mark.slow
needed("moto")

from botocore.exceptions import EndpointConnectionError  # noqa: E402
from training_service import Refused, TrainingService  # noqa: E402

from mixtune.launch import aws  # noqa: E402
from mixtune.launch.launchers.sagemaker import container  # noqa: E402
from mixtune.launch.launchers.sagemaker.mirror import Mirror  # noqa: E402

SECRET = "hf_0123456789abcdefghijklmnopqrstuvwx"


@pytest.fixture
def service(tmp_path, tmp_path_factory):
    with TrainingService(tmp_path, tmp_path_factory.mktemp("machines")) as started:
        started.launcher = [word.replace("inference", "launcher") for word in started.overrides()]
        started.launcher.append("launcher.poll_seconds=0.5")
        yield started
        aws.delete_under(started.s3, "mixtune", "")  # moto has one S3 for the whole process.


def keys_of(service, prefix):
    return [item["Key"] for item in aws.objects(service.s3, "mixtune", prefix)]


def test_a_spot_job_that_is_stopped_ends_as_an_unbroken_run(
    mixtune, service, tiny_model, tmp_path, tmp_path_factory, shared_store
):
    slow, run = tmp_path_factory.mktemp("both") / "slow", tmp_path / "run"
    shutil.copy(slow_optimizer.__file__, tmp_path / "own_code.py")
    shutil.copytree(tiny_model, tmp_path / "base")
    command = [
        *write_mixture(tmp_path),
        *SETTINGS,
        "train.steps=60",
        "train.lr=2e-4",
        "train.checkpoint_every=3",
    ]
    command += [
        "optimizer._target_=own_code.Waiting",
        f"optimizer.args.file={slow}",
        "model.name=base",
        "task=run",
    ]
    command += ["inference.data.path=qa.jsonl", "inference.data.prompt={q}", "inference.max_new_tokens=3"]
    mixtune(*command, "hydra.run.dir=whole")
    command += [*service.launcher, "launcher.spot=true", "launcher.variables=[HF_TOKEN]", "hydra.run.dir=run"]
    command += ["tracking=mlflow", "tracking.experiment=sagemaker"]
    env = os.environ | {"HF_TOKEN": SECRET}
    slow.touch()

    def saved():
        assert all(job["TrainingJobStatus"] == "InProgress" for job in service.jobs.values()), service.jobs
        state = run / "sagemaker.json"
        return service.jobs and any(
            "step-000003" in name for name in Mirror.of(json.loads(state.read_text())).index()["files"]
        )

    with mixtune.start(*command, env=env) as first:
        wait_until(lambda: saved() or first.poll() is not None)
        first.send_signal(signal.SIGINT)
        assert "To stop it: aws sagemaker stop-training-job" in first.communicate()[0]
    service.reclaim()
    slow.unlink()
    assert "of another command" in mixtune(*command, "train.lr=1", env=env, ok=False)
    assert "Fetch its result first" in mixtune(*command, "launcher=local", ok=False)
    output = mixtune(*command, env=env)
    assert (
        "Attaching to the SageMaker job" in output
        and "continuing after step" in output
        and service.starts == 2
    )
    assert_same_curve(run, tmp_path / "whole", 1e-6)
    assert (run / "predictions.jsonl").read_text() == (tmp_path / "whole/predictions.jsonl").read_text()
    ((job,), (logged,)) = service.jobs.values(), mlflow_runs(shared_store, "sagemaker")
    assert job["EnableManagedSpotTraining"] and SECRET not in json.dumps(job) + output
    assert logged.info.status == "FINISHED" and "eval/loss" in logged.data.metrics
    assert not keys_of(service, "try/jobs/") and not (run / "sagemaker.json").exists()
    assert "no machine is started" in mixtune(*command, env=env) and len(service.jobs) == 1
    assert "already finished" in mixtune(*command, "launcher=local")


def test_a_stage_knows_its_ancestor_and_says_why_it_failed_there(mixtune, service, tmp_path):
    command = [
        *write_mixture(tmp_path),
        *SETTINGS[1:],
        "train.steps=3",
        "pipeline=two",
        "hydra.run.dir=run",
        "second.train.lr=1e30",
    ]
    stages = {"first": {"task": "train"}, "second": {"task": "train"}}
    (tmp_path / "conf/pipeline").mkdir()
    (tmp_path / "conf/pipeline/two.yaml").write_text(json.dumps({"stages": stages}))
    assert "is not finite" in mixtune(*command, *(f"second.{x}" for x in service.launcher), ok=False)
    first, second = (json.loads((tmp_path / "run" / name / "training.json").read_text()) for name in stages)
    assert [ancestor["id"] for ancestor in second["ancestors"]] == [first["id"]] and service.starts == 1
    assert "one run only" in mixtune(*command, *service.launcher, "launcher.dry_run=true", ok=False)


@pytest.mark.parametrize("uploads", range(4))
def test_a_half_uploaded_state_is_never_used(service, tmp_path, monkeypatch, uploads):
    def write(step):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        (folder := tmp_path / f"run/checkpoints/step-{step}").mkdir(parents=True)
        for file in (folder / "a", folder / "b", folder / "manifest.json", tmp_path / "run/metrics.jsonl"):
            file.write_text(str(step) * step)

    store, allowed, upload = (
        Mirror(service.s3, "mixtune", "half"),
        iter(range(uploads)),
        service.s3.upload_file,
    )
    write(1)
    listing = container._save(store, tmp_path / "run", tmp_path, {}, None)
    write(2)
    monkeypatch.setattr(
        service.s3, "upload_file", lambda *given: upload(*given) if next(allowed, None) is not None else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        container._save(store, tmp_path / "run", tmp_path, listing, None)
    store.download(store.index()["files"], tmp_path / "again")
    assert [file.read_text() for file in (tmp_path / "again").rglob("*") if file.is_file()] == ["1"] * 4


def test_the_last_copy_outlasts_an_outage_and_sends_only_what_changed(service, tmp_path, monkeypatch):
    (run := tmp_path / "run").mkdir()
    contents = {"predictions.jsonl": "kept", "metrics.jsonl": "1", "ledger.sqlite": "open"}
    for name, text in contents.items():
        (run / name).write_text(text)
    store, held, failures = Mirror(service.s3, "mixtune", "last"), set(), [1, 2]
    listing, hold, put = (
        container._save(store, run, tmp_path, {}, None),
        container._hold,
        service.s3.put_object,
    )
    assert listing.keys() == {"predictions.jsonl", "metrics.jsonl"}

    def flaky(**request):
        if request["Key"].endswith("index.json") and failures and failures.pop():
            raise EndpointConnectionError(endpoint_url=service.url)
        return put(**request)

    monkeypatch.setattr(service.s3, "put_object", flaky)
    monkeypatch.setattr(container, "_hold", lambda path, to: (held.add(path.name), hold(path, to)))
    (run / "metrics.jsonl").write_text("12")
    container._save_last(store, run, tmp_path, listing, {"kind": "done"})
    store.download((index := store.index())["files"], again := tmp_path / "again")
    assert {file.name: file.read_text() for file in again.iterdir()} == contents | {"metrics.jsonl": "12"}
    assert index["outcome"] == {"kind": "done"} and not failures
    assert held == {"metrics.jsonl", "ledger.sqlite"}


@pytest.mark.parametrize("denied", ["CreateTrainingJob", "DescribeTrainingJob"])
def test_a_sweep_goes_past_a_refused_job_but_not_a_lost_one(mixtune, service, tmp_path, monkeypatch, denied):
    def call(operation, request):
        if operation == denied:
            raise Refused("AccessDeniedException", "not authorized")
        return TrainingService.call(service, operation, request)

    monkeypatch.setattr(service, "call", call)
    monkeypatch.setattr(service, "_train", lambda job: None)
    command = ["-m", *write_mixture(tmp_path), *SETTINGS, *service.launcher, "launcher.poll_seconds=0.01"]
    command += ["seed=0,1", "hydra.sweep.dir=sweep"]
    output, states = (
        mixtune(*command, env=dict(os.environ), ok=False),
        tmp_path.glob("sweep/*/sagemaker.json"),
    )
    if denied == "CreateTrainingJob":
        assert "2 of 2 jobs failed" in output and not list(states) and not keys_of(service, "try/jobs/")
    else:
        assert "To stop it: aws sagemaker" in output and "To continue this sweep" in output
        assert "Attaching to the SageMaker job" in mixtune(*command, env=dict(os.environ), ok=False)
        assert len(service.jobs) == len(list(states)) == 1


def test_a_dry_run_shows_the_request_and_the_files(mixtune, service, tmp_path):
    command = [*write_mixture(tmp_path), *service.launcher, "launcher.dry_run=true", "hydra.run.dir=run"]
    output = mixtune(*command, "launcher.request.Tags=[{Key:team,Value:nlp}]", env=dict(os.environ))
    assert str(tmp_path / "qa.jsonl") in output and not service.jobs and not keys_of(service, "try/jobs/")
    request = json.loads(output.partition("CreateTrainingJob")[2])
    assert service.call("CreateTrainingJob", request | {"HyperParameters": {}}) and request["Tags"]
    wrong = mixtune(*command, "launcher.instance_type=ml.g5.xlarg", env=dict(os.environ), ok=False)
    assert "launcher.instance_type" in wrong and "Did you mean 'ml.g5.xlarge'" in wrong


@pytest.mark.parametrize(
    ("own", "said"),
    [("launcher.instance_count=2", "common disk"), ("train.checkpoint_uri=saved", "must be on S3")],
)
def test_what_needs_a_common_disk_is_refused(own, said):
    account = ["launcher.s3_uri=s3://bucket/a", "launcher.role=arn:aws:iam::123456789012:role/a"]
    with pytest.raises(UserError, match=said):
        compose(["launcher=sagemaker", *account, own])
