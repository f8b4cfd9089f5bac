import copy
import functools
import sys

import pytest
import yaml
from support import Command
from training_runs import SETTINGS, write_mixture

from mixtune.config.compose import compose
from mixtune.config.schema import Config
from mixtune.runs.folder import RunFolder
from mixtune.tasks import job


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    return [*write_mixture(tmp_path_factory.mktemp("mixture")), *SETTINGS]


@pytest.fixture(scope="session")
def reference(tmp_path_factory, settings, tiny_model, shared_store):
    """A function from overrides to the folder of an unbroken one-process run with them."""

    @functools.cache
    def run(*overrides):
        folder = tmp_path_factory.mktemp("reference")
        Command(folder, tiny_model, shared_store)(
            *settings, *overrides, "backend=single", "hydra.run.dir=run"
        )
        return folder / "run"

    return run


@pytest.fixture(scope="session")
def usual(settings, tiny_model):
    """The config of a short run, as plain values. Composing takes as long as the run."""
    _, config_dir, *overrides = settings
    overrides += [f"model.name={tiny_model}", "train.steps=3", "train.warmup=0", "train.lr=2e-2"]
    return compose(overrides, config_dir).to_dict()


@pytest.fixture
def train(usual, tmp_path, monkeypatch):
    """A function that runs a few steps of the whole job in this process, and returns the run's folder."""
    from mixtune.launch import jobs
    from mixtune.training import device

    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "deepspeed", sys.modules.get("deepspeed"))
    monkeypatch.setattr(
        "mixtune.launch.launchers.local.LocalLauncher.run_ranks",
        lambda self, target, job, *_: jobs.call(target, jobs.encode(job)),
    )
    monkeypatch.setattr(device, "matmul_rate", lambda *_: 1e9)
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # It would walk all that other tests have left.
    monkeypatch.setattr(device, "tune", lambda *_: None)
    monkeypatch.setattr("mixtune.models.allocator.tune", lambda *_: None)

    def run(*own, name="run"):
        config = copy.deepcopy(usual)
        for override in own:
            dotted, _, value = override.partition("=")
            *sections, key = {"adapter": "adapter.kind"}.get(dotted, dotted).split(".")
            functools.reduce(dict.get, sections, config)[key] = yaml.safe_load(value)
        folder = RunFolder(tmp_path / name)
        job.run(Config.from_dict(config), folder, ["mixtune"])
        return folder

    return run
