"""Encode chunks on threads, in processes or on Ray, and hand the shards back in order."""

import copy
import os
import pickle
import queue
import re
import signal
import tempfile
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from mixtune.config.sources import Tokenization
from mixtune.data.builder.encoder import Encoder, Job
from mixtune.data.builder.forms import encoder_for
from mixtune.data.readers.chunks import Chunk
from mixtune.data.store.shards import Shard
from mixtune.data.tokenizer import Tokenizer
from mixtune.data.tokenizer.engines import EngineMismatch, FastEngine, RustEngine
from mixtune.errors import JobFailed, UserError
from mixtune.launch.orphans import end_with

# Below these sizes, starting processes takes longer than they save.
_PYTHON_BYTES, _RUST_BYTES = 2**20, 2**26
THREAD_LIMITS = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS")

Results = Generator[tuple[Chunk, Shard], None, None]
Pool = Callable[[Job, Iterator[Chunk]], Results]  # Gives each chunk with its shard, in order.


class Worker:
    """The state of one thread, process or Ray task. The tokenizer and each transform are built once."""

    def __init__(self, tokenizer: Tokenizer, fast_engine: FastEngine | None = None) -> None:
        self.tokenizer = tokenizer
        self._fast_engine = fast_engine
        self._encoder: Encoder | None = None

    def twin(self) -> "Worker":
        """A worker for another thread. Only Rust tokenizers are known to be safe to share."""
        shared = self.tokenizer.description.definition is not None
        return Worker(self.tokenizer if shared else copy.copy(self.tokenizer), self._fast_engine)

    def fast_engine(self) -> FastEngine:
        if self._fast_engine is None:
            assert isinstance(self.tokenizer.engine, RustEngine)
            self._fast_engine = FastEngine(self.tokenizer.engine)
        return self._fast_engine

    def encode(self, job: Job, chunk: Chunk) -> Shard:
        if self._encoder is None or self._encoder.job != job:
            engine = self.fast_engine() if job.fast else self.tokenizer.engine
            self._encoder = encoder_for(job, self.tokenizer, engine)
        return self._encoder.encode(chunk)


def choose(
    tokenization: Tokenization, is_rust: bool, has_transform: bool, size: int | None, cpus: int
) -> tuple[str, int, str]:
    """The mode, the number of workers, and why. `size` is the input's bytes, where they are known."""
    kind, workers = tokenization.kind, tokenization.workers or cpus
    if kind != "auto":
        return kind, workers, f"tokenization={kind}"
    if workers == 1:
        why = "tokenization.workers=1" if tokenization.workers else "one CPU is available"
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


def encode_all(pool: Pool, job: Job, chunks: Iterator[Chunk]) -> Results:
    """A read error is raised after the chunks before it, which may hold an earlier fault, or all that the
    source's limit asks for."""
    fault = None

    def until_fault() -> Iterator[Chunk]:
        nonlocal fault
        try:
            yield from chunks
        except UserError as error:
            fault = error

    yield from pool(job, until_fault())
    if fault:
        raise fault


def _in_order(
    submit: Callable[[Job, Chunk], Future[Any]], workers: int, job: Job, chunks: Iterator[Chunk]
) -> Results:
    """Executor.map would read a corpus, or an endless stream, to its end before giving one result."""
    pending: deque[tuple[Chunk, Future[Any]]] = deque()

    def first() -> tuple[Chunk, Shard]:
        chunk, future = pending[0]
        if isinstance(answer := future.result(), Exception):
            raise answer
        pending.popleft()
        return chunk, answer

    try:
        for chunk in chunks:
            pending.append((chunk, submit(job, chunk)))
            while pending and (len(pending) > 2 * workers or pending[0][1].done()):
                yield first()
        while pending:
            yield first()
    except BrokenExecutor as error:
        how = "".join(re.findall(r"exit codes of the workers are \{(.*)\}", str(error))) or str(error)
        where = f" at or after {pending[0][0].place(0)}" if pending else ""
        raise JobFailed(
            f"a tokenizing process ended ({how}){where}. If memory ran out, lower tokenization.workers."
        ) from None


def thread_pool(first: Worker, count: int, stack: ExitStack) -> Pool:
    threads = ThreadPoolExecutor(count, "tokenize")
    stack.callback(threads.shutdown, cancel_futures=True)
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    idle.put(first)

    def encode(job: Job, chunk: Chunk) -> Shard:
        try:
            worker = idle.get_nowait()
        except queue.Empty:
            worker = first.twin()
        try:
            return worker.encode(job, chunk)
        finally:
            idle.put(worker)

    return partial(_in_order, lambda job, chunk: threads.submit(encode, job, chunk), count)


def process_pool(tokenizer: Tokenizer, count: int, stack: ExitStack) -> Pool:
    """On loky. multiprocessing's forking is unsafe once Rust's threads run, and its spawning fails under
    Hydra's joblib launcher and runs the user's script again."""
    import loky

    # In a file, as megabytes of arguments would make the processes start one after another.
    file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="mixtune-"))  # noqa: SIM115
    pickle.dump(tokenizer, file)
    file.flush()
    env = dict.fromkeys((*THREAD_LIMITS, "OMP_NUM_THREADS", "PYTHONSAFEPATH"), "1")
    processes = loky.ProcessPoolExecutor(
        count, initializer=_start, initargs=(file.name, os.getpid()), env=env
    )
    stack.callback(processes.shutdown, kill_workers=True)
    return partial(_in_order, lambda job, chunk: processes.submit(_encode_here, request(job, chunk)), count)


_here: list[Worker] = []  # In a process of the pool, its one worker.


def _start(tokenizer: str, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and decides.
    end_with(parent)
    _here.append(Worker(pickle.loads(Path(tokenizer).read_bytes())))  # Our parent's private file.


def _encode_here(message: bytes) -> Shard | Exception:
    return attempt(_here[0], *pickle.loads(message))
