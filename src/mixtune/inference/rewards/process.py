"""Rewards run in a process beside each rank.

There they have the main thread, which math-verify's timeouts need. One that hangs or crashes can be ended and
named, and cannot touch the training's state."""

import os
import socket
import subprocess
import sys
import types
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from mixtune.config.schema import Config
from mixtune.data.builder.identity import identify_tokenizer
from mixtune.data.form import DETAILS
from mixtune.errors import JobFailed, explain
from mixtune.inference.rewards.sources import SourceReward
from mixtune.inference.rewards.terms import Working
from mixtune.launch import stop
from mixtune.launch.orphans import end_with
from mixtune.scoring.groups import Graded, Group

_OF_A_GROUP = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def _environment() -> dict[str, str]:
    """That of a lone process, which sees only this rank's GPU."""
    rank, visible = int(os.environ.get("LOCAL_RANK", 0)), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [str(rank)] if visible is None else visible.split(",")
    environment = {name: value for name, value in os.environ.items() if name not in _OF_A_GROUP}
    own = {"CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)], "LOCAL_RANK": "0"}
    return environment | own | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


class RewardProcess:
    def __init__(self, config: Config, sources: list[dict[str, Any]], steps: int) -> None:
        """`sources` are each `PreparedSource.to_dict`."""
        self._limit: float = config.objective.reward_timeout  # type: ignore[attr-defined]
        folders = {
            x["name"]: dict.fromkeys(x[part]["shards"] for part in ("train", "holdout")) for x in sources
        }
        details = {
            name: [Path(folder, DETAILS) for folder in folders[name]]
            for name, source in config.mixture.sources.items()
            if source.is_rewarded
        }
        ours, theirs = socket.socketpair()
        code = f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()})"
        with theirs:
            command = [sys.executable, "-P", "-c", code]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=_environment(), pass_fds=[theirs.fileno()]
            )
        self._pipe = Connection(ours.detach())
        self._pipe.send((config, details, steps))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):  # So that what it printed or wrote is flushed.
            self._process.wait(2)
        self._process.kill()
        self._process.wait()

    def __call__(self, groups: Sequence[Group], done: int) -> list[Graded]:
        if not groups:
            return []
        message: Any = Working("loading the rewards", has_limit=False)
        with suppress(ConnectionError):  # If it has ended, its last message says why.
            self._pipe.send((list(groups), done))
        while isinstance(message, Working):
            doing = message.what
            if not self._pipe.poll(self._limit if message.has_limit else None):
                self._process.kill()
                raise JobFailed(
                    f"{doing} gave no result in {self._limit:g} s. Fix it, or raise objective.reward_timeout."
                )
            try:
                message = self._pipe.recv()
            except (EOFError, ConnectionError):
                raise JobFailed(f"{doing} ended its process, with status {self._process.wait()}.") from None
        if isinstance(message, str):
            raise JobFailed(message)
        return message


def serve(descriptor: int, parent: int) -> None:
    # The rank gets the signals too, and finishes its step.
    with stop.deferred(), Connection(descriptor) as pipe, suppress(EOFError, ConnectionError):
        stop.install()
        end_with(parent)
        try:
            _answer(pipe, *pipe.recv())
        except (EOFError, ConnectionError):
            raise
        except Exception as error:
            pipe.send(explain(error))


def _answer(pipe: Connection, config: Config, details: dict[str, list[Path]], steps: int) -> None:
    tokenizer = identify_tokenizer(config.model, config.cache_dir)[0]
    rewards = {name: SourceReward(config, name, paths).load() for name, paths in details.items()}
    while True:
        groups, done = pipe.recv()
        state, graded = types.SimpleNamespace(global_step=done, max_steps=steps), {}
        for name in dict.fromkeys(group.source for group in groups):
            work = rewards[name].grade([group for group in groups if group.source == name], tokenizer, state)
            try:
                while True:
                    pipe.send(next(work))
            except StopIteration as end:
                graded[name] = iter(end.value)
        pipe.send([next(graded[group.source]) for group in groups])
