"""The training stage, as the parent sees it: start the ranks and follow their progress."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mixtune import console
from mixtune.config.schema import Config
from mixtune.data.prepared import PreparedSource
from mixtune.errors import UserError
from mixtune.imports import require_extra
from mixtune.launch import devices, local, outside, ray_train
from mixtune.mixing.schedule import Schedule
from mixtune.models import locate
from mixtune.runs import continuing
from mixtune.runs.folder import MetricsTail, RunFolder

_RANK_MAIN = "mixtune.training.rank:main"


def check(config: Config) -> None:
    if config.backend.kind == "deepspeed":
        require_extra("deepspeed", "backend=deepspeed")
    if config.launcher.kind == "ray":
        require_extra("ray", "launcher=ray")
        if outside.rank() is not None:
            raise UserError("launcher=ray starts its own ranks. Run mixtune once, without torchrun or srun.")
    if (config.train.checkpoint_uri or "").startswith("s3://"):
        require_extra("aws", "train.checkpoint_uri")


def check_model(config: Config) -> None:
    """Refuse a model that is missing or of the wrong kind, before its tokenizer is put to work."""
    locate.locate(config.model.name, config.model.revision, "model.name")


def run(config: Config, folder: RunFolder, sources: dict[str, PreparedSource], schedule: Schedule) -> None:
    if folder.model.exists():
        console.notice(f"training is already finished: {folder.model}")
    else:
        for name in config.train.eval_sources or ():
            if not len(sources[name].holdout):
                raise UserError(
                    f"train.eval_sources names '{name}', which has no holdout. Raise its holdout."
                )
        id, config = continuing.record(config, folder, sources, schedule)
        job = {
            "config": config.to_dict(),
            "folder": str(folder.path),
            "id": id,
            "sources": {name: source.to_dict() for name, source in sources.items()},
            "schedule": schedule.to_dict(),
        }
        with _progress(folder, schedule.steps):
            _launch(config, folder, job)
    last = (folder.metrics() or [{}])[-1]
    # The summary of a finished run outlasts the end of a damaged metrics.jsonl.
    if last.get("step", 0) < folder.summary()["metrics"].get("step", 0):
        return
    folder.update_summary(
        **folder.setup(), metrics={name: value for name, value in last.items() if name != "rows"}
    )


def _processes(config: Config) -> int | None:
    """None leaves it to the launcher, which takes one per GPU."""
    return 1 if config.backend.kind == "single" else config.backend.processes


def _launch(config: Config, folder: RunFolder, job: dict[str, Any]) -> None:
    processes = _processes(config)
    if outside.rank() is not None:
        outside.run_ranks(_RANK_MAIN, job, processes)
    elif config.launcher.kind == "ray":
        storage = folder.path / ".ray"
        try:
            ray_train.run_ranks(_RANK_MAIN, job, processes, config.launcher, str(storage))
        finally:
            shutil.rmtree(storage, ignore_errors=True)
    else:
        local.run_ranks(_RANK_MAIN, job, processes or max(1, devices.gpu_count()))


@contextmanager
def _progress(folder: RunFolder, steps: int) -> Iterator[None]:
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


def show_memory(config: Config) -> None:
    from mixtune.training import sizing

    console.say("\n" + sizing.describe(config, _processes(config) or max(1, devices.gpu_count())))
