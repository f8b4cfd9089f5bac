"""What runs in the training job. It restores the run folder, runs the job in a child, and mirrors the folder.

Every file gets the path that it has on the user's machine, so no config or record needs rewriting.
"""

import filecmp
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from mixtune import console
from mixtune.errors import JobFailed
from mixtune.launch import aws, jobs, stop
from mixtune.launch.forkserver import library_defaults
from mixtune.launch.launchers.sagemaker import INSIDE, mirror
from mixtune.launch.launchers.sagemaker.mirror import Listing, Mirror

_CACHES = ("huggingface", "mixtune")
_LAST_TRIES = 6


def main(state: dict[str, Any]) -> None:
    store = Mirror.of(state)
    sent = json.load(store.s3.get_object(Bucket=store.bucket, Key=f"{state['prefix']}/{jobs.FILE}")["Body"])
    # /tmp is on the instance's large disk, and the image's own folders are not.
    scratch, folder = Path(tempfile.mkdtemp(prefix="mixtune-")), Path(sent["folder"])
    listing, caches = store.index()["files"], [Path.home() / ".cache" / name for name in _CACHES]
    Mirror.of(state, sent["inputs_prefix"]).download(sent["inputs"], scratch / "root")
    for path in (folder, Path(sent["cwd"]), *caches):
        (scratch / "root" / path.relative_to("/")).mkdir(parents=True, exist_ok=True)
    _link(scratch / "root", Path("/"))
    store.download(listing, folder)
    (scratch / jobs.FILE).write_text(json.dumps(sent))
    code = os.pathsep.join(
        [str(Path(console.__file__).parents[1]), *sent["python_path"], os.environ.get("PYTHONPATH", "")]
    )
    environment = library_defaults() | dict(os.environ) | sent["variables"] | {INSIDE: state["name"]}
    child = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", __name__, str(scratch)],
        cwd=sent["cwd"],
        env=environment | {"PYTHONPATH": code.rstrip(os.pathsep)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    copying = threading.Thread(target=_copy, args=(child.stdout, folder / mirror.LOG), daemon=True)
    copying.start()
    while child.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            child.wait(sent["seconds"])
            break
        try:
            listing = _save(store, folder, scratch, listing, None)
        except FileNotFoundError:  # A checkpoint was removed meanwhile. The next round has its successor.
            pass
        except (OSError, *aws.ERRORS) as error:
            console.notice(f"the run folder could not be copied to S3 ({error}). It is tried again.")
    copying.join(5)
    killed = {"kind": "failed", "message": f"the job's process ended with status {child.returncode}."}
    outcome = json.loads((scratch / "outcome").read_bytes()) if (scratch / "outcome").exists() else killed
    _save_last(store, folder, scratch, listing, outcome)
    sys.exit(None if outcome["kind"] == "done" else outcome["message"] or "interrupted")


def _link(own: Path, place: Path) -> None:
    """Make all that is in `own` appear in `place`."""
    for entry in own.iterdir():
        if not os.path.lexists(wanted := place / entry.name):
            wanted.symlink_to(entry)
        elif entry.is_dir() and wanted.is_dir():
            _link(entry, wanted)
        elif not (wanted.is_file() and entry.is_file() and filecmp.cmp(entry, wanted, shallow=False)):
            raise JobFailed(f"the image has another {wanted}. Keep yours under another path.")


def _copy(output: BinaryIO, log: Path) -> None:
    with log.open("ab", buffering=0) as file:
        while chunk := os.read(output.fileno(), 2**16):
            file.write(chunk)
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()


def _save(store: Mirror, folder: Path, scratch: Path, before: Listing, outcome: Any) -> Listing:
    """Links keep what the run removes during the upload."""
    with tempfile.TemporaryDirectory(dir=scratch) as held:
        paths, kept = dict[str, Path](), Listing()
        # These first: whatever is listed after them is at least as new, as a continued run needs.
        for root in (folder / "checkpoints", folder / "model", folder):
            for path in mirror.walk(root):
                name = str(path.relative_to(folder))
                if root == folder and name.startswith(("checkpoints/", "model/")):
                    continue
                is_busy = ".sqlite" in path.name and not outcome  # It cannot be copied while it is written.
                if is_busy or before.get(name) == mirror.stamp(path):
                    kept |= {name: before[name]} if name in before else {}
                else:
                    paths[name] = Path(held, str(len(paths)))
                    _hold(path, paths[name])
        listing = store.upload(paths) | kept
    store.commit(listing, before, outcome)
    return listing


def _save_last(store: Mirror, folder: Path, scratch: Path, before: Listing, outcome: Any) -> None:
    """This copy has the model, and no round follows it."""
    for tries in range(1, _LAST_TRIES + 1):
        with suppress(*aws.ERRORS) if tries < _LAST_TRIES else nullcontext():
            _save(store, folder, scratch, before, outcome)
            return
        time.sleep(2**tries)


def _hold(path: Path, held: Path) -> None:
    """A file that grows in place is copied, so that its upload has an end."""
    if path.suffix in (".jsonl", ".log"):
        shutil.copy2(path, held)
    else:
        held.hardlink_to(path)


if __name__ == "__main__":
    stop.install()
    result = jobs.capture_stored(Path(sys.argv[1]))
    Path(sys.argv[1], "outcome").write_text(json.dumps(result))
