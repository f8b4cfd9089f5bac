"""metrics.jsonl, as rank 0 writes it, and the progress bar that is drawn from it."""

import json
import os
import statistics
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mixtune import console, files
from mixtune.runs.folder import MetricsTail, RunFolder


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, allow_nan=False) + "\n"


class MetricsLog:
    def __init__(self, path: Path, done: int) -> None:
        """Drop the lines of steps after `done`, which will be run again, and any torn by a crash."""
        self.path = path
        kept: dict[int, str] = {}
        if done and path.exists():
            # After a power cut, blocks that never reached the disk read as NUL bytes.
            for line in path.read_bytes().replace(b"\0", b"\n").splitlines():
                with suppress(ValueError, LookupError, TypeError):
                    if (step := json.loads(line)["step"]) in range(done + 1):
                        kept[step] = line.decode() + "\n"
        if done and (lost := done + 1 - len(kept)):
            console.notice(f"{path} is damaged and lacks {lost} of the steps so far. The model has them all.")
        self.has_last = done in kept
        if path.exists():
            files.write_text(path, "".join(kept.values()))

    def complete(self, record: dict[str, Any]) -> None:
        """Put `record` in the place of its step's line, which is the last."""
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        files.write_text(self.path, "".join([*lines[: len(lines) - self.has_last], _line(record)]))
        self.has_last = True

    def write(self, record: dict[str, Any], durable: bool = False) -> None:
        with self.path.open("a") as file:
            file.write(_line(record))
            if durable:
                file.flush()
                os.fsync(file.fileno())


@contextmanager
def progress_bar(folder: RunFolder, steps: int) -> Iterator[None]:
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
                    rewards = [value for name, value in record.items() if name.startswith("reward/")]
                    name, value = (
                        ("reward", statistics.fmean(rewards)) if rewards else ("loss", record["loss"])
                    )
                    bar.set_postfix_str(f"{name} {value:.3f}, {speed}", refresh=False)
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
