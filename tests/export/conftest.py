import pkgutil
import sys

import pytest
import yaml

from mixtune.config import keys
from mixtune.config.schema import Config
from mixtune.runs.folder import RunFolder


@pytest.fixture
def export(tmp_path, monkeypatch):
    """`task=export` in this process. It takes the keys under `export`, and returns the export/ folder."""
    from mixtune.tasks import export as task

    monkeypatch.setitem(sys.modules, "deepspeed", sys.modules.get("deepspeed"))
    monkeypatch.setattr("mixtune.launch.local.preload", lambda _: None)
    monkeypatch.setattr(
        "mixtune.launch.local.run_ranks", lambda name, job, **_: pkgutil.resolve_name(name)(job)
    )

    def run(folder=tmp_path / "elsewhere", **own):
        own = {name: yaml.safe_load(str(value)) for name, value in own.items()}
        config = Config.from_dict({"task": "export", "model": {"name": "some/model"}, "export": own})
        keys.check(config.export, "export")
        task.run(config, RunFolder(folder), ["mixtune"])
        return folder / "export"

    return run
