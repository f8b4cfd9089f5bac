"""The program that each local rank runs: `python -m mixtune.launch.worker FOLDER`."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from mixtune.launch import outcome, stop


def _die_with_parent(lifeline: int) -> None:
    # The parent holds the other end of this pipe and never writes, so the read returns when it is gone.
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    folder, lifeline = Path(sys.argv[1]), int(sys.argv[2])
    os.set_inheritable(lifeline, False)
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    stop.install()
    if int(os.environ["WORLD_SIZE"]) > 1 and not os.environ.get("CUDA_VISIBLE_DEVICES"):
        # On busy CPUs, gloo's socket thread pre-empts the holder of a lock and then spins on that lock.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    job = json.loads((folder / "job.json").read_bytes())
    result_file = folder / f"{os.environ['RANK']}.json"
    result = outcome.capture(job["target"], job["payload"])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    result_file.write_text(json.dumps(result))
    sys.stdout.flush()
    sys.stderr.flush()
    # An orderly exit could wait for ever on a collective whose other ranks have failed.
    os._exit(0)


if __name__ == "__main__":
    main()
