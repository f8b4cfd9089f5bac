"""Stopped, killed and changed runs."""

import json
import shlex
import shutil
import signal
import sys

import forked
import pytest
from support import read_jsonl
from training_runs import LONG, assert_gone, assert_same_curve, ranks_of, wait_for_step

pytestmark = pytest.mark.slow

# Several epochs, and long enough that a kill arrives well before the end.
OFTEN = ("train.checkpoint_every=4", "hydra.run.dir=run")


def test_killed_twice_and_continued_on_other_backends(mixtune, settings, reference, tmp_path, shared_store):
    from mlflow import MlflowClient

    run = tmp_path / "run"
    command = [*settings, *LONG, *OFTEN, "tracking=mlflow", "tracking.experiment=killed"]
    legs = [
        (["backend=fsdp"], 2, 14),
        (["backend=deepspeed", "backend.stage=3", "train.activation_checkpointing=true"], 3, 26),
    ]
    for backend, processes, step in legs:
        with mixtune.start(*command, *backend, f"backend.processes={processes}") as process:
            wait_for_step(process, run, step)
            ranks = ranks_of(process)
            process.kill()
            assert len(ranks) == processes
            assert_gone(ranks)
            assert ("continuing after step" in process.stdout.read()) == (processes == 3)
        assert not (run / "model").exists()
    assert "continuing after step" in mixtune(*command, "backend=single")
    assert_same_curve(run, reference(*LONG))
    client = MlflowClient(shared_store)
    (logged,) = client.search_runs([client.get_experiment_by_name("killed").experiment_id])
    assert logged.info.status == "FINISHED"
    assert sorted(each.step for each in client.get_metric_history(logged.info.run_id, "loss")) == [
        *range(1, 71)
    ]


def test_signals_save_and_stop_and_the_printed_command_continues(mixtune, settings, reference, tmp_path):
    run = tmp_path / "run"
    for number, backend, step in [(signal.SIGINT, "ddp", 10), (signal.SIGTERM, "deepspeed", 30)]:
        with mixtune.start(
            *settings, *LONG, f"backend={backend}", "backend.processes=2", "hydra.run.dir=run"
        ) as process:
            wait_for_step(process, run, step)
            process.send_signal(number)
            output, _ = process.communicate(timeout=120)
        assert process.returncode == 130 and "Traceback" not in output, output
        assert json.loads((run / "summary.json").read_text())["status"] == "interrupted"
        last = read_jsonl(run / "metrics.jsonl")[-1]["step"]
        assert (run / f"checkpoints/step-{last:06d}/manifest.json").exists()
    name, *arguments = shlex.split(output.split("To continue this run: ")[1])
    assert forked.popen([sys.executable, "-m", name, *arguments, "backend=fsdp"], cwd=tmp_path).wait(300) == 0
    assert_same_curve(run, reference(*LONG))


def test_a_dead_rank_ends_the_job_and_leaves_no_process(mixtune, settings, tmp_path):
    with mixtune.start(
        *settings, "train.steps=100000", "backend=ddp", "backend.processes=2", *OFTEN
    ) as process:
        wait_for_step(process, tmp_path / "run", 2)
        ranks = ranks_of(process)
        ranks[1].kill()
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 1 and "rank 1 was killed by SIGKILL" in output
    assert_gone(ranks)


def test_a_half_written_checkpoint_is_passed_over_and_dropout_repeats(mixtune, settings, tmp_path):
    command = [*settings, *OFTEN, "adapter=lora", "adapter.dropout=0.2"]
    mixtune(*command)
    shutil.copytree(tmp_path / "run", tmp_path / "unbroken")
    shutil.rmtree(tmp_path / "run/model")
    file = tmp_path / "run/checkpoints/step-000020/tensors-00000-00000.safetensors"
    file.write_bytes(file.read_bytes()[:1000])
    output = mixtune(*command)
    assert "step-000020 is damaged" in output and "continuing after step 16" in output
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken", tolerance=1e-6)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.lr=1e-3", "train.lr: was 0.002, now 0.001"),
        ("mixture.sources.qa.weight=9", "mixture.sources.qa.weight"),
        ("mixture.sources.prose.path=other.txt", "mixture.sources.prose: its data"),
    ],
)
def test_a_change_that_would_alter_the_result_is_refused(
    mixtune, settings, reference, tmp_path, override, named
):
    run = shutil.copytree(reference(), tmp_path / "run")
    (tmp_path / "other.txt").write_text("".join(f"other text {index}\n" for index in range(30)))

    def content():
        return {file: file.read_bytes() for file in run.glob("[!.]*") if file.is_file()}

    before = content()
    output = mixtune(*settings, override, "hydra.run.dir=run", ok=False)
    assert named in output and f"model.name={run})" in output
    assert content() == before


def test_a_finished_run_is_not_trained_again(mixtune, settings, reference, tmp_path):
    run = shutil.copytree(reference(), tmp_path / "run")
    assert "already finished" in mixtune(*settings, "train.micro_batch_size=2", "hydra.run.dir=run")
    assert (run / "metrics.jsonl").read_bytes() == (reference() / "metrics.jsonl").read_bytes()
