"""Copies of files on S3, which count only once an index lists them.

SageMaker's own copy of /opt/ml/checkpoints goes file by file and in any order. After a stop it may hold
half of a model, or a checkpoint without its metrics. Here the index is written last, so a state is whole.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mixtune import files
from mixtune.errors import JobFailed
from mixtune.launch import aws

FORMAT_VERSION = 1
LOG = "sagemaker.log"
Listing = dict[str, list[int]]  # By name, a file's size and its time of change.
_AT_ONCE = 8


def walk(root: Path) -> Iterator[Path]:
    """Its files, but not the hidden ones, which are locks or half written."""
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def stamp(path: Path) -> list[int]:
    return [(facts := path.stat()).st_size, facts.st_mtime_ns]


@dataclasses.dataclass
class Mirror:
    s3: Any
    bucket: str
    prefix: str

    @staticmethod
    def of(state: Mapping[str, Any], prefix: str | None = None) -> "Mirror":
        """Of the job's run folder, unless there is another `prefix`."""
        s3 = aws.client("s3", state["region"], state["endpoint_url"])
        return Mirror(s3, state["bucket"], prefix or f"{state['prefix']}/folder")

    def key(self, name: str, facts: list[int]) -> str:
        """A changed file gets a new one, so nothing that an index lists is ever overwritten."""
        return f"{self.prefix}/{hashlib.sha256(json.dumps([name, facts]).encode()).hexdigest()[:32]}"

    def upload(self, paths: Mapping[str, Path], may_be_there: bool = False) -> Listing:
        listing = {name: stamp(path) for name, path in paths.items()}

        def send(name: str) -> None:
            key = self.key(name, listing[name])
            if not (may_be_there and aws.exists(self.s3, self.bucket, key)):
                self.s3.upload_file(str(paths[name]), self.bucket, key)

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(send, paths))
        return listing

    def download(self, listing: Listing, root: Path) -> None:
        """Those that differ. None is put in place until all are here."""
        if outside := [name for name in listing if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise JobFailed(f"the job's index names {outside[0]}, which is outside its folder.")
        wanted = [
            name
            for name, facts in listing.items()
            if not (root / name).exists() or stamp(root / name) != facts
        ]
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".download.", root) as scratch:

            def fetch(at: int) -> None:
                self.s3.download_file(
                    self.bucket, self.key(wanted[at], listing[wanted[at]]), f"{scratch}/{at}"
                )
                os.utime(f"{scratch}/{at}", ns=(listing[wanted[at]][1],) * 2)

            with ThreadPoolExecutor(_AT_ONCE) as pool:
                list(pool.map(fetch, range(len(wanted))))
            for at, name in enumerate(wanted):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(Path(scratch, str(at)), root / name)  # checkpoints/ may be on another disk.

    def index(self) -> dict[str, Any]:
        """Its `files`, and the job's `outcome` once it has one."""
        index = json.load(self.s3.get_object(Bucket=self.bucket, Key=f"{self.prefix}/index.json")["Body"])
        files.check_version(index, FORMAT_VERSION, f"s3://{self.bucket}/{self.prefix}")
        return index

    def commit(self, listing: Listing, before: Listing, outcome: Any = None) -> None:
        index = json.dumps({"format_version": FORMAT_VERSION, "files": listing, "outcome": outcome})
        self.s3.put_object(Bucket=self.bucket, Key=f"{self.prefix}/index.json", Body=index.encode())
        replaced = [self.key(name, facts) for name, facts in before.items() if listing.get(name) != facts]
        aws.delete(self.s3, self.bucket, replaced)
