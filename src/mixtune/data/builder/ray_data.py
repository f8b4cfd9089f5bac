"""Encode chunks on Ray Data. The driver reads and writes, so the cluster's nodes need no shared disk."""

import logging
import os
import pickle
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

from mixtune.config.sources import Tokenization
from mixtune.data.builder.encoder import Job
from mixtune.data.builder.workers import Results, Worker, attempt, request
from mixtune.data.readers.chunks import Chunk
from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import JobFailed
from mixtune.launch.devices import cpu_count
from mixtune.launch.ray_cluster import start_ray

_CHUNKS_PER_TASK = 16  # At most, in one round; a round is what the driver holds in memory.
_workers: dict[str, Worker] = {}  # In each of Ray's processes, which outlive a task.


def _encode(row: dict[str, Any], pool: str, setup: Any) -> dict[str, Any]:
    import ray

    if pool not in _workers:
        tokenizer, folder, paths = ray.get(setup)
        # Where the driver's folders exist, the user's modules and relative arguments are found in them.
        with suppress(OSError):
            os.chdir(folder)
        sys.path += [path for path in paths if path not in sys.path]
        _workers.clear()
        _workers[pool] = Worker(tokenizer)
    answer = attempt(_workers[pool], *pickle.loads(row["request"]))
    return {"position": row["position"], "answer": pickle.dumps(answer)}


class RayPool:
    def __init__(self, tokenizer: Tokenizer, tokenization: Tokenization, stack: ExitStack) -> None:
        address = tokenization.address or os.environ.get("RAY_ADDRESS")
        start_ray(address, tokenization.workers or cpu_count(), stack, "tokenization.address")
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        self.count = tokenization.workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
        setup = ray.put((tokenizer, os.getcwd(), list(map(os.path.abspath, sys.path))))
        self._arguments = {"pool": uuid.uuid4().hex, "setup": setup}

    def _round(self, job: Job, chunks: list[Chunk]) -> list[Any]:
        import ray.data

        rows = [{"position": at, "request": request(job, chunk)} for at, chunk in enumerate(chunks)]
        dataset = ray.data.from_items(rows, override_num_blocks=min(len(rows), 2 * self.count))
        compute = ray.data.TaskPoolStrategy(size=self.count)
        try:
            done = dataset.map(_encode, fn_kwargs=self._arguments, compute=compute).take_all()
        except ray.exceptions.RayError as error:
            raise JobFailed(f"Ray could not tokenize at or after {chunks[0].place(0)}: {error}") from None
        return [pickle.loads(row["answer"]) for row in sorted(done, key=lambda row: row["position"])]

    def map(self, job: Job, chunks: Iterator[Chunk]) -> Results:
        size = self.count
        while taken := list(islice(chunks, size)):
            for chunk, answer in zip(taken, self._round(job, taken), strict=True):
                if isinstance(answer, Exception):
                    raise answer
                yield chunk, answer
            # Rounds start small, so that a bounded stream is not read far past its bound.
            size = min(4 * size, _CHUNKS_PER_TASK * self.count)
