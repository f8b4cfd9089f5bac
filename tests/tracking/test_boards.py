"""What TensorBoard's and W&B's own readers find."""

import json

import pytest
from written_runs import add_predictions, add_steps, make_config, start_run

from mixtune.tracking import tracker

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """In a worker of its own, which has these variables."""
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(tracker, "_to_worker", worker := tracker._Connection())
    yield
    worker.close()


def test_tensorboard_has_each_step_once_after_a_continued_run(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    config = make_config(tracking={"kind": "none", "tensorboard": True})
    folder = start_run(tmp_path / "run", config)
    with pytest.raises(KeyboardInterrupt), tracker.Tracker(config.tracking, folder):
        add_steps(folder, range(4))
        raise KeyboardInterrupt
    folder.metrics_file.unlink()
    with tracker.Tracker(config.tracking, folder):
        add_steps(folder, range(6))
        add_predictions(folder, [{"id": 0}], accuracy=0.75)
    events = EventAccumulator(
        str(folder.path / "tensorboard"), {"tensors": 0}, purge_orphaned_data=False
    ).Reload()

    def points(name):
        return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(name)]

    assert points("loss") == [(step, pytest.approx(1 / step)) for step in range(1, 6)]
    assert points("predictions/accuracy") == [(5, 0.75)]


def test_wandb_gets_the_steps_the_scores_and_the_config(tmp_path, capsys):
    from wandb.proto.wandb_internal_pb2 import Record

    config = make_config(tracking={"kind": "none", "wandb": "tuning"})
    folder = start_run(tmp_path / "run", config)
    with tracker.Tracker(config.tracking, folder, run_name="mine"):
        add_steps(folder, range(4))
        add_predictions(folder, [{"id": 0}], accuracy=0.75)
    assert tracker.Tracker(config.tracking, folder).catch_up(0) and not capsys.readouterr().err
    (file,) = folder.path.glob("wandb/offline-run-*/*.wandb")
    # LevelDB's log: after the file's header, each record has a checksum, its length and its type.
    content, at, found = file.read_bytes(), 7, []
    while at < len(content):
        size = int.from_bytes(content[at + 4 : at + 6], "little")
        found.append(Record.FromString(content[at + 7 : (at := at + 7 + size)]))

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    (run,) = (record.run for record in found if record.HasField("run"))
    assert (run.project, run.display_name, values(run.config.update)["seed"]) == ("tuning", "mine", 0)
    history = [values(record.history.item) for record in found if record.HasField("history")]
    assert [(line["_step"], line.get("loss")) for line in history] == [
        (0, None),
        (1, 1),
        (2, 0.5),
        (3, 1 / 3),
    ]
    assert values(item for record in found for item in record.summary.update)["predictions/accuracy"] == 0.75
