"""The progress bar of a training."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mixtune import console
from mixtune.runs.folder import MetricsTail, RunFolder


@contextmanager
def shown(folder: RunFolder, steps: int) -> Iterator[None]:
    """Draw the bar from metrics.jsonl, which works wherever the ranks run."""
    done = threading.Event()

    def written() -> int:
        return os.stat(folder.metrics_file).st_mtime_ns if folder.metrics_file.exists() else 0

    def follow(stale: int) -> None:
        # An earlier attempt's lines count only once the ranks have cut them back to the checkpoint.
        while written() == stale:
            if done.wait(0.2):
                return
        tail, bar = MetricsTail(folder.metrics_file), None
        while True:
            finished = done.wait(0.2)
            for record in tail.read()[-1:]:
                if bar is None:
                    bar = console.progress("train", steps, "step", initial=record["step"])
                if "loss" in record:
                    speed = f"{record['tokens_per_second']:,.0f} tokens/s"
                    bar.set_postfix_str(f"loss {record['loss']:.3f}, {speed}", refresh=False)
                bar.update(record["step"] - bar.n)
            if finished:
                break
        if bar is not None:
            bar.close()

    thread = threading.Thread(target=follow, args=(written(),), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
