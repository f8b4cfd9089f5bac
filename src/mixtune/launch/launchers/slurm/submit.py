"""Submit a command, or find its job, and follow that. Slurm's own queue is the only record."""

import hashlib
import json
import math
import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from mixtune import console, files
from mixtune.config.overrides import key_of, override, public_command
from mixtune.errors import Interrupted, JobFailed, UserError
from mixtune.launch.launchers.slurm import SlurmLauncher, batch, script

_PREFIX = "mixtune-"
_POLL_SECONDS = 10  # Slurm's controller is shared. The log is read more often.
_FAILED_POLLS = 30
_SHOWN_AGAIN = 2000  # Bytes of the log, on attaching.


def submit(launcher: SlurmLauncher, command: list[str], folder: Path, is_named: bool) -> Path:
    """Returns the job's folder. Unless `folder` `is_named`, a job of the same command has the say."""
    words = [
        x for x in command if not key_of(x).startswith(("hydra.run.dir", "hydra.sweep.dir", "launcher."))
    ]
    # A folder that is named by the time would be another at each requeue.
    command = [override("hydra.run.dir", folder) if key_of(x) == "hydra.run.dir" else x for x in command]
    name = _PREFIX + hashlib.sha256(json.dumps([os.getcwd(), words]).encode()).hexdigest()[:12]
    if launcher.dry_run:
        shown = [word for word in public_command(command) if key_of(word) != "launcher.dry_run"]
        sys.stdout.write(script.render(launcher, shown, folder, name))
        return folder
    for line in _call("squeue", "--me", "--all", "--noheader", "--format=%i %j %k").splitlines():
        job, its_name, its_folder = [*line.split(" ", 2), "", ""][:3]
        if its_name == name and (its_folder == str(folder) or not is_named):
            console.say(f"Attaching to the Slurm job {job}, in {its_folder}.")
            start = max(0, _size(Path(its_folder, script.LOG)) - _SHOWN_AGAIN)
            return _follow(job, Path(its_folder), start, command if is_named else None)
        if its_name.startswith(_PREFIX) and its_folder == str(folder):
            raise UserError(
                f"the Slurm job {job} works in {folder}, with another command. Wait, or: scancel {job}"
            )
    text = script.render(launcher, command, folder, name)
    # Variables such as SBATCH_ACCOUNT would win over the script's lines, and not over these.
    options = script.options(launcher, folder, name, str)
    folder.mkdir(parents=True, exist_ok=True)
    written = _size(folder / script.LOG)
    job = _call("sbatch", "--parsable", *options, script=text).strip().partition(";")[0]
    console.say(f"Submitted the Slurm job {job}. Leaving does not cancel it.")
    return _follow(job, folder, written, command)


def _call(*words: str, script: str = "") -> str:
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(words, input=script, env=unfiltered, capture_output=True, text=True)
    except FileNotFoundError:
        raise UserError(f"launcher=slurm needs {words[0]}. Run it on a login node of the cluster.") from None
    if done.returncode:
        raise UserError(f"{words[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _follow(job: str, folder: Path, read: int, command: list[str] | None) -> Path:
    """Print the log from the byte `read` on, and end as the job's command did."""
    log, outcome = folder / script.LOG, folder / batch.OUTCOME
    show = console.relay()
    state, asked, failed_polls = "?", -math.inf, 0
    again = shlex.join(public_command(command)) if command else "the same command"
    try:
        while True:
            result = files.read_json(outcome) if outcome.exists() else {}
            if result.get("job") != job and state and time.monotonic() > asked + _POLL_SECONDS:
                try:
                    before, state, failed_polls = state, _state(job), 0
                    if state != before and state.startswith("PENDING"):
                        console.notice(f"the job {job} waits: {state}")
                except UserError as error:
                    if (failed_polls := failed_polls + 1) == _FAILED_POLLS:
                        raise JobFailed(
                            f"lost sight of the job {job}, which may still be running: {error}"
                        ) from None
                asked = time.monotonic()
                continue
            with suppress(FileNotFoundError), log.open("rb") as file:
                file.seek(read)
                show(file.read())
                read = file.tell()
            # A shared file system may show the outcome a little late.
            if result.get("job") == job or (not state and time.monotonic() > asked + _POLL_SECONDS):
                break
            time.sleep(0.5)
    except KeyboardInterrupt as error:
        error.add_note(f"The Slurm job {job} goes on. To cancel it: scancel {job}\nTo attach again: {again}")
        raise
    status = result["status"] if result.get("job") == job else None
    if status == 0:
        return folder
    ended = (
        f"the Slurm job {job} {'was cancelled or killed' if status is None else 'did not finish'}. See {log}"
    )
    failure = {2: UserError, batch.INTERRUPTED: Interrupted}.get(status or 1, JobFailed)(ended)
    failure.add_note(f"To continue: {again}")
    raise failure


def _state(job: str) -> str:
    """Empty once it has left the queue. Asking by its id would then fail, as on a busy controller."""
    lines = _call("squeue", "--me", "--all", "--noheader", "--format=%i %T (%r)").splitlines()
    return next((line.partition(" ")[2] for line in lines if line.startswith(f"{job} ")), "")
