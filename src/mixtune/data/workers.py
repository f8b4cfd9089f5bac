"""Encode chunks on threads, in processes or on Ray, and hand the shards back in order."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

from mixtune.config.schema import Config
from mixtune.data.chunks import Chunk
from mixtune.data.encoding import Job, Shard, Worker
from mixtune.data.engines import EngineMismatch
from mixtune.errors import JobFailed, UserError

# Below these sizes, starting processes takes longer than they save.
_PYTHON_BYTES, _RUST_BYTES = 2**20, 2**26
THREAD_LIMITS = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS")

Results = Generator[tuple[Chunk, Shard], None, None]


class Pool(Protocol):
    def map(self, job: Job, chunks: Iterator[Chunk]) -> Results:
        """Each chunk with its shard, in order. A fault in reading is raised in its turn."""

    def close(self) -> None: ...


def choose(
    config: Config, is_rust: bool, has_transform: bool, size: int | None, cpus: int
) -> tuple[str, int, str]:
    """The mode, the number of workers, and why. `size` is the input's bytes, where they are known."""
    kind, workers = config.tokenization.kind, config.tokenization.workers or cpus
    if kind != "auto":
        return kind, workers, f"tokenization={kind}"
    if workers == 1:
        why = "tokenization.workers=1" if config.tokenization.workers else "one CPU is available"
        return "threads", 1, why
    if is_rust and not has_transform:
        if size is not None and size >= _RUST_BYTES and workers > 2:
            return "processes", workers, "at this size, parsing in Python would hold up the threads"
        if size is None and workers > 2:
            return "processes", workers, "the size is not known, and parsing in Python holds up threads"
        return "threads", workers, "the tokenizer is in Rust and runs in parallel within one process"
    python = "the transform" if is_rust else "the tokenizer"
    if size is not None and size < _PYTHON_BYTES:
        return "threads", 1, f"{python} is in Python, and the data is too small to repay starting processes"
    return "processes", workers, f"{python} is in Python, which runs in parallel only across processes"


def request(job: Job, chunk: Chunk) -> bytes:
    try:
        return pickle.dumps((job, chunk))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"{job.where}: a record at or after {chunk.place(0)} cannot be sent to a worker ({error}). "
            "Yield only text, numbers, lists and dicts, or set tokenization=threads."
        ) from None


class _Process:
    """A `Worker` in a child process, which ends when its pipe closes and so cannot outlive the parent.

    multiprocessing is no use here: forking is unsafe once Rust's threads run, and spawning fails
    under Hydra's joblib launcher."""

    def __init__(self, worker: Worker) -> None:
        single = dict.fromkeys((*THREAD_LIMITS, "OMP_NUM_THREADS"), "1")
        answers, theirs = os.pipe()  # Not stdout, where the user's code may print.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs})"],
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
            env=os.environ | single | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        os.close(theirs)
        self._answers = os.fdopen(answers, "rb")
        self._unsent: Any = worker.tokenizer

    def encode(self, job: Job, chunk: Chunk) -> Shard:
        assert self._process.stdin is not None
        message = pickle.dumps(self._unsent) + request(job, chunk)
        try:
            self._process.stdin.write(message)
            self._process.stdin.flush()
            self._unsent = None
            answer = pickle.load(self._answers)  # From our own child, over a private pipe.
        except (EOFError, OSError, pickle.UnpicklingError):
            raise JobFailed(
                f"a tokenizing process ended with status {self._process.wait()} at or after "
                f"{chunk.place(0)}. If memory ran out, lower tokenization.workers."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with suppress(OSError), self._answers, self._process:
            pass


def attempt(worker: Worker, job: Job, chunk: Chunk) -> Shard | Exception:
    """The shard or, to be raised in another process, what went wrong."""
    try:
        return worker.encode(job, chunk)
    except EngineMismatch as error:
        return error
    except UserError as error:
        return UserError(str(error))
    except Exception:
        return JobFailed(
            f"a tokenizing worker failed at or after {chunk.place(0)}:\n{traceback.format_exc()}"
        )


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and decides.
    requests, sys.stdin = sys.stdin.buffer, open(os.devnull)  # noqa: SIM115
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), open(descriptor, "wb") as answers:
        while True:
            if (tokenizer := pickle.load(requests)) is not None:
                worker = Worker(tokenizer)
            pickle.dump(attempt(worker, *pickle.load(requests)), answers)
            answers.flush()


class LocalPool:
    """Threads, each of which encodes for itself or waits on a child process. Workers start on demand."""

    def __init__(self, worker: Worker, count: int, processes: bool) -> None:
        self._first, self._count, self._in_processes = worker, count, processes
        self._threads = ThreadPoolExecutor(count, "tokenize")
        self._processes: list[_Process] = []
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        self._closed = False
        if not processes:
            self._idle.put(worker)

    def _encode(self, job: Job, chunk: Chunk) -> Shard:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = _Process(self._first) if self._in_processes else self._first.twin()
            if isinstance(worker, _Process):
                self._processes.append(worker)
                if self._closed:
                    worker.kill()
        try:
            return worker.encode(job, chunk)
        finally:
            self._idle.put(worker)

    def map(self, job: Job, chunks: Iterator[Chunk]) -> Results:
        pending: deque[tuple[Chunk, Future[Shard]]] = deque()
        fault = None
        try:
            while True:
                try:
                    chunk = next(chunks)
                except StopIteration:
                    break
                except UserError as error:
                    fault = error
                    break
                pending.append((chunk, self._threads.submit(self._encode, job, chunk)))
                while pending and (len(pending) > 2 * self._count or pending[0][1].done()):
                    chunk, future = pending.popleft()
                    yield chunk, future.result()
            while pending:
                chunk, future = pending.popleft()
                yield chunk, future.result()
            if fault:
                raise fault
        finally:
            for _, future in pending:
                future.cancel()

    def close(self) -> None:
        self._closed = True
        for process in list(self._processes):
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.close()
