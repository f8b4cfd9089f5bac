"""What each local rank runs, in a child of the fork server."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from mixtune.launch import jobs, serving, stop


def _die_with_parent(lifeline: int) -> None:
    # The parent holds the other end of this pipe and never writes, so the read returns when it is gone.
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main(folder: str, threads: int | None, lifeline: int) -> None:
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    stop.install()
    rank = os.environ["RANK"]
    serving.set_name(f"mixtune-rank{rank}")
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):  # OpenMP read the variable when it was loaded.
            torch.set_num_threads(threads)
    if int(os.environ["WORLD_SIZE"]) > 1 and not os.environ.get("CUDA_VISIBLE_DEVICES"):
        # On busy CPUs, gloo's socket thread pre-empts the holder of a lock and then spins on that lock.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    result = jobs.capture_stored(Path(folder))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path(folder, f"{rank}.json").write_text(json.dumps(result))
