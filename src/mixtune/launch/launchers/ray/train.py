"""Run a function on Ray Train's workers."""

import dataclasses
import io
import logging
import os
import queue
import sys
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from typing import Any

from mixtune import console
from mixtune.errors import Interrupted, JobFailed, UserError
from mixtune.launch import devices, jobs, local, stop
from mixtune.launch.launchers.ray import RayLauncher
from mixtune.launch.ray_cluster import start_ray
from mixtune.redaction import redact

_MAX_CPUS = 8  # For one worker on a cluster that others use too.


@dataclasses.dataclass
class RayJob:
    launcher: RayLauncher
    target: str
    payload: Any  # The target's own job, encoded.
    processes: int | None
    storage: str


def run_ranks(target: str, payload: Any, processes: int | None, launcher: RayLauncher, storage: str) -> Any:
    """Like `local.run_ranks`. When a worker dies, `target` is called again on a fresh set of workers."""
    launcher = launcher.with_changes(address=launcher.address or os.environ.get("RAY_ADDRESS"))
    job = RayJob(launcher, target, jobs.encode(payload), processes, storage)
    # Ray's driver state is global too, so it gets a process of its own.
    return local.run_ranks(f"{__name__}:_drive", job, use_gpus=False)


def _drive(job: RayJob) -> Any:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", local.RENDEZVOUS):
        del os.environ[name]
    if not job.launcher.address:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", local.LOOPBACK)
    with ExitStack() as stack:
        cpus = max(devices.cpu_count(), job.processes or 1)
        # Ray's own actors would bury what the ranks print, so that is relayed instead.
        start_ray(job.launcher.address, cpus, stack, "launcher.address", show_logs=False)
        with stop.deferred():
            return _fit(job)


def cpus_per_worker(nodes: list[dict[str, float]], workers: int, use_gpu: bool, shared: bool) -> int:
    """Ray gives a worker a thread for each CPU that it asks for, and rank 0 loads the model on those."""
    if not shared:
        return int(nodes[0]["CPU"]) // workers
    if not use_gpu:
        return 1
    # A worker must fit beside each GPU. Asking for every CPU would wait for any other task to end.
    shares = [int(node.get("CPU", 0) // node["GPU"]) for node in nodes if node.get("GPU")]
    share = min(shares, default=1)
    return min(_MAX_CPUS, share - 1 if share > 2 else share)


def _fit(job: RayJob) -> Any:
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer
    from ray.util.queue import Queue

    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    use_gpu = gpus > 0 if job.launcher.use_gpu is None else job.launcher.use_gpu
    workers = job.processes or max(gpus if use_gpu else 0, 1)
    if workers > (gpus if use_gpu else resources.get("CPU", 0)):
        if not job.launcher.address:
            raise UserError(f"{workers} Ray worker(s) need a GPU each, and this machine has {gpus}.")
        console.notice(f"the Ray cluster has too few devices for {workers} workers; waiting for it to grow.")
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus = cpus_per_worker(nodes, workers, use_gpu, shared=bool(job.launcher.address))
    outcomes, stops = (Queue(actor_options={"num_cpus": 0}) for _ in range(2))
    backend = "cpu:gloo,cuda:nccl" if use_gpu else "gloo"
    scaling = ScalingConfig(num_workers=workers, use_gpu=use_gpu, resources_per_worker={"CPU": cpus})
    trainer = TorchTrainer(
        _work,
        train_loop_config={"job": job, "outcomes": outcomes, "stops": stops},
        torch_config=TorchConfig(backend=backend, timeout_s=local.COLLECTIVE_SECONDS),
        scaling_config=scaling,
        run_config=RunConfig(
            name=uuid.uuid4().hex,
            storage_path=job.storage,
            failure_config=FailureConfig(max_failures=job.launcher.max_restarts),
        ),
    )
    fitted: Future[None] = Future()

    def fit() -> None:
        try:
            trainer.fit()
            fitted.set_result(None)
        except BaseException as error:
            fitted.set_exception(error)

    # Off the main thread, where Ray would turn Ctrl-C into an abort without a checkpoint.
    threading.Thread(target=fit, daemon=True).start()
    started, result = False, None
    while not (fitted.done() and outcomes.empty()):
        if stop.requested.is_set() and stops.empty():
            if not started:
                raise Interrupted
            stops.put(True)
        try:
            rank, ended = outcomes.get(timeout=0.2)
        except queue.Empty:
            continue
        if ended["kind"] == "printed":
            print(redact(ended["text"]), end="", file=getattr(sys, ended["stream"]), flush=True)
        elif ended["kind"] == "started":
            if started:
                console.notice("a Ray worker died, and the workers were started again.")
            started = True
        elif ended["kind"] == "done":
            result = ended["value"] if rank == 0 else result
        elif ended["kind"] != "interrupted" or rank == 0:
            # Trying again cannot mend these, and the other ranks may be stuck in a collective.
            jobs.raise_failure(ended, rank)
    if error := fitted.exception():
        raise JobFailed(f"Ray gave up after {job.launcher.max_restarts} restart(s): {error}")
    return result


class _Relay(io.StringIO):
    """A worker's stdout or stderr, sent to the driver's."""

    def __init__(self, messages: Any, rank: int, stream: str) -> None:
        super().__init__()
        self._messages, self._rank, self._stream = messages, rank, stream

    def write(self, text: str) -> int:
        self._messages.put((self._rank, {"kind": "printed", "stream": self._stream, "text": text}))
        return len(text)


def _work(config: dict[str, Any]) -> None:
    job, rank = config["job"], int(os.environ["RANK"])

    def relay_stop() -> None:
        while config["stops"].empty():
            time.sleep(0.5)
        stop.requested.set()

    if rank == 0:
        threading.Thread(target=relay_stop, daemon=True).start()
        config["outcomes"].put((rank, {"kind": "started"}))
    stop.let_forks_end()  # Ray has a handler of its own.
    logging.getLogger().setLevel(logging.WARNING)  # Ray Train lowers it, and each download would be logged.
    out, err = (_Relay(config["outcomes"], rank, stream) for stream in ("stdout", "stderr"))
    with redirect_stdout(out), redirect_stderr(err):
        ended = jobs.capture(job.target, job.payload)
    if ended["kind"] == "crashed":
        err.write(f"rank {rank} crashed: {ended['message'].splitlines()[-1]}\n")
        raise RuntimeError(ended["message"])
    config["outcomes"].put((rank, ended))
