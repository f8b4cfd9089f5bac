import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import filelock
import pytest
import release_record
from support import Command, read_jsonl


def relocate(root):
    """Point the stored paths at `root`, as if the release had run there."""
    old, new = str(release_record.ROOT), str(root)
    for path in root.rglob("*"):
        # Checksums cover the files of a checkpoint and of the cache, and neither needs its paths.
        if path.suffix in (".json", ".yaml") and not {"checkpoints", "cache"} & set(
            path.relative_to(root).parts
        ):
            path.write_text(path.read_text().replace(old, new))
        elif path.suffix in (".sqlite", ".db"):
            places = [("state", "value")] if path.suffix == ".sqlite" else MLFLOW_PLACES
            with closing(sqlite3.connect(path)) as database, database:
                for table, column in places:
                    database.execute(f"update {table} set {column} = replace({column}, ?, ?)", (old, new))


MLFLOW_PLACES = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("tags", "value"),
    ("params", "value"),
]


class Release(Command):
    """What a release stored, and today's command run on it."""

    def __init__(self, root):
        self.folder, self.defaults = root, []

    def again(self, name, *more, **options):
        return self(*release_record.arguments(name, self.folder), *more, **options)

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def finish(self, name):
        """Continue a stopped run, and check that it ends as the release would have ended it."""
        before = read_jsonl(self.folder / name / "metrics.jsonl")
        output = self.again(name)
        ours = read_jsonl(self.folder / name / "metrics.jsonl")
        theirs = read_jsonl(self.folder / f"expected/{name}.jsonl")
        assert 1 < len(before) < len(theirs) and ours[: len(before) - 1] == before[:-1]
        for our, their in zip(ours, theirs, strict=True):
            exact = ("step", "rows", "tokens", "lr")
            assert [our.get(key) for key in exact] == [their.get(key) for key in exact]
            losses = {key: value for key, value in their.items() if "loss" in key}
            assert {key: value for key, value in our.items() if "loss" in key} == pytest.approx(
                losses, abs=1e-4
            )
        assert self.read(f"{name}/summary.json")["status"] == "finished"
        assert all(source["cached"] for source in self.read(f"{name}/plan.json")["sources"].values())
        return output


def unpack(archive, folder):
    with tarfile.open(Path(__file__).with_name(f"{archive}.tar.xz")) as packed:
        packed.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def released_hub(tmp_path_factory):
    """The variables that lead to one copy of the releases' hub cache, so that commands can share imports."""
    return release_record.environment(unpack("v1_defaults", tmp_path_factory.mktemp("released")))


@pytest.fixture
def release(request, tmp_path, monkeypatch, released_hub):
    """The archive that the test is parametrized with, or else the one that its module names."""
    relocate(unpack(getattr(request, "param", None) or request.module.ARCHIVE, tmp_path))
    for name, value in released_hub.items():
        monkeypatch.setenv(name, value)
    return Release(tmp_path)


@pytest.fixture
def release_in_place(request, release, tmp_path):
    """Under the path that it was recorded at, of which the names of a search's folders hold a digest."""
    with filelock.FileLock(f"{release_record.ROOT}.lock"):
        release_record.ROOT.unlink(missing_ok=True)
        (tmp_path / "in_place").mkdir()
        release_record.ROOT.symlink_to(unpack(request.module.ARCHIVE, tmp_path / "in_place"))
        yield Release(release_record.ROOT)
        release_record.ROOT.unlink()
