"""A Slurm job's own process: `python -m ...batch FOLDER MAX_REQUEUES ARGUMENTS...`."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from mixtune import console, files
from mixtune.launch.launchers.slurm import INSIDE

OUTCOME = "slurm.json"
INTERRUPTED = 130
_TRIES = 4


def main(folder: str, max_requeues: str, *arguments: str) -> int:
    job, turn = os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
    # A shell that srun started would have passed these on.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_STEP")}
    command = subprocess.Popen(
        [sys.executable, "-P", "-m", "mixtune", *arguments], env=inherited | {INSIDE: job}
    )
    received: set[int] = set()

    def note(number: int, _: object) -> None:
        # Slurm sends SIGTERM to the command too, and a second one would keep it from saving.
        if number == signal.SIGUSR1 and not received:
            console.notice("the time limit is near, or the job is preempted.")
            command.terminate()
        received.add(number)

    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, note)
    status = command.wait()
    if status in (INTERRUPTED, -signal.SIGTERM) or (status and signal.SIGTERM in received):
        state = _scontrol("show", "job", job).stdout
        if re.search(r"\bJobState=(?!RUNNING)", state):  # It was cancelled, or Slurm is requeueing it.
            return status
        if signal.SIGUSR1 in received or re.search(r"\bPreemptTime=\d", state):
            if turn >= int(max_requeues):
                console.error(f"it is not requeued again, as launcher.max_requeues={max_requeues}.")
            else:
                console.notice(f"requeueing the job {job}, which then continues.")
                # A requeue signals all that runs in the job, and so may end scontrol itself.
                if _scontrol("requeue", job).returncode <= 0:
                    return 0
    files.write_json(Path(folder, OUTCOME), {"format_version": 1, "job": job, "status": status})
    return status


def _scontrol(*words: str) -> subprocess.CompletedProcess[str]:
    """A busy controller may not answer at first."""
    for _ in range(_TRIES):
        if (done := subprocess.run(["scontrol", *words], stdout=subprocess.PIPE, text=True)).returncode <= 0:
            break
        time.sleep(2)
    return done


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
