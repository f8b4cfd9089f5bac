import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import release_record
from support import Command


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
    """What version 1 stored, and today's command run on it."""

    def __init__(self, root):
        self.folder, self.defaults = root, []

    def again(self, name, *more, **options):
        return self(*release_record.arguments(name, self.folder), *more, **options)


def unpack(folder):
    with tarfile.open(Path(__file__).with_name("v1.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def released_hub(tmp_path_factory):
    """The variables that lead to one copy of the release's hub cache, so that commands can share imports."""
    return release_record.environment(unpack(tmp_path_factory.mktemp("released")))


@pytest.fixture
def release(tmp_path, monkeypatch, released_hub):
    relocate(unpack(tmp_path))
    for name, value in released_hub.items():
        monkeypatch.setenv(name, value)
    return Release(tmp_path)
