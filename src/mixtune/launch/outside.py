"""Run as one of the ranks that torchrun or Slurm started.

There is no parent then. Rank 0 does a parent's work, and the others wait on the job's key-value store
until it hands them a function to run. No collective is open meanwhile, so a long prepare cannot time out.
"""

import functools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from mixtune.errors import UserError
from mixtune.launch import jobs

_handed_over = False


@functools.cache
def rank() -> int | None:
    """This process's rank under an outside launcher, or None. Slurm's variables become torchrun's."""
    env = os.environ
    if "RANK" in env and "MASTER_ADDR" in env and ("TORCHELASTIC_RUN_ID" in env or world_size() > 1):
        return int(env["RANK"])
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        env.update(
            RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"]
        )
        env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
        env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))
        return int(env["RANK"])
    return None


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def first_host(node_list: str) -> str:
    """The first host of a Slurm list such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


@functools.cache
def store() -> Any:
    import torch.distributed as dist

    shared, _, _ = next(dist.rendezvous("env://", timeout=timedelta(minutes=30)))
    # torchrun keeps its store when it restarts the ranks.
    return dist.PrefixStore(f"mixtune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)


def _hand_over(message: jobs.Outcome) -> None:
    global _handed_over
    if not _handed_over:
        _handed_over = True
        store().set("job", json.dumps(message))
        # Under Slurm the store lives in this process, which must not end before all have read it.
        store().wait([f"read/{other}" for other in range(1, world_size())], timedelta(minutes=5))


@contextmanager
def lead() -> Iterator[None]:
    """Rank 0's whole job. The others are released even if it fails or has nothing for them."""
    store()
    try:
        yield
    except BaseException as error:
        _hand_over(jobs.of_error(error))
        raise
    _hand_over({"kind": "done"})


def run_ranks(target: str, job: Any, processes: int | None) -> Any:
    """On rank 0: call `target` here and on every other rank."""
    if processes not in (None, world_size()):
        raise UserError(
            f"the config asks for {processes} process(es), but the outside launcher started {world_size()}. "
            "Leave backend.processes unset, and choose a backend other than single."
        )
    _hand_over({"kind": "run", "target": target, "payload": (payload := jobs.encode(job))})
    return jobs.call(target, payload)


def follow() -> None:
    """The whole job of every rank but 0."""
    store().wait(["job"], timedelta(days=7))
    message = json.loads(store().get("job"))
    store().set(f"read/{rank()}", "")
    if message["kind"] == "run":
        jobs.call(message["target"], message["payload"])
    elif message["kind"] != "done":
        jobs.raise_failure(message, 0)
