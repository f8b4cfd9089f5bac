"""Tokenize the sources that the cache lacks."""

import dataclasses
import os
import pickle
import time
from collections.abc import Sized
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from mixtune import console
from mixtune.config.objective import Format
from mixtune.config.sources import Source, Tokenization
from mixtune.data.builder import workers
from mixtune.data.builder.encoder import Job
from mixtune.data.builder.forms import encoder_for
from mixtune.data.builder.identity import stat_of
from mixtune.data.examples.prompts import PromptShaper
from mixtune.data.examples.records import Refiner, count_list, items_of, read_chunks
from mixtune.data.form import MOST_CLASSES, Form
from mixtune.data.readers.chunks import BadRecord, Chunk, Dropped
from mixtune.data.readers.locations import File
from mixtune.data.readers.streams import open_stream
from mixtune.data.store.shards import Shard, token_dtype
from mixtune.data.store.writer import Progress, Writer, forget_progress
from mixtune.data.tokenizer import Tokenizer
from mixtune.data.tokenizer.engines import EngineMismatch
from mixtune.errors import UserError
from mixtune.launch.devices import cpu_count

_PEEKED = 32  # Records.


@dataclasses.dataclass
class Input:
    """A source, or its evaluation data, and its folder in the cache."""

    name: str
    source: Source
    files: list[File]
    stats: Any  # Of the local files, from before they were hashed.
    folder: Path
    form: Form = dataclasses.field(default_factory=Form)
    earlier: dict[int, Path] = dataclasses.field(default_factory=dict)  # By version, the latest first.
    is_sized: bool = True  # False once a `_target_` has given records that may be endless.

    @property
    def where(self) -> str:
        return f"mixture.sources.{self.name}"

    @property
    def size(self) -> int | None:
        """Bytes to read, where they are known."""
        sizes = [file.info.get("size") for file in self.files]
        return sum(sizes) if sizes and None not in sizes else None  # type: ignore[arg-type]

    @property
    def limits(self) -> tuple[int | None, int | None]:
        """Examples and tokens after which reading stops. A random sample needs them all."""
        source = self.source
        return (None, None) if source.samples(self.is_sized) else (source.max_examples, source.max_tokens)


def local_stats(files: list[File]) -> Any:
    return [stat_of(file.path) for file in files if file.is_local]


def _file_stamp(chunk: Chunk) -> str:
    return f"{chunk.start}+{len(chunk.numbers)}"  # The files' content is in the entry's key.


def _stream_stamp(chunk: Chunk) -> str:
    """A stream need not give the same records again, so a shard is reused only if its own are the same."""
    try:
        return xxhash.xxh3_128_hexdigest(pickle.dumps(chunk.items))
    except (pickle.PicklingError, TypeError, AttributeError):
        return os.urandom(16).hex()


class _Bar:
    """A progress bar in bytes or records, which appears once a source has taken a second."""

    def __init__(self, name: str, total: int | None, in_bytes: bool) -> None:
        self._name, self._total, self._in_bytes = name, total, in_bytes
        self._started, self._done = time.monotonic(), 0
        self._bar: Any = None

    def advance(self, chunk: Chunk) -> None:
        step = chunk.size if self._in_bytes else len(chunk.numbers)
        self._done += step
        if self._bar is not None:
            self._bar.update(step)
        elif time.monotonic() - self._started > 1:
            unit = "B" if self._in_bytes else " records"
            self._bar = console.progress(self._name, self._total, unit, unit_scale=True, initial=self._done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Builder:
    """Owns the workers, which start with the first source that needs them and serve all the others."""

    def __init__(self, tokenization: Tokenization, tokenizer: Tokenizer, missing: list[Input]) -> None:
        self._tokenization, self._worker, self._missing = tokenization, workers.Worker(tokenizer), missing
        self._stack = ExitStack()
        # The Rust engines start threads of their own, one per CPU unless these say otherwise.
        for name in workers.THREAD_LIMITS if tokenization.workers else ():
            if name not in os.environ:
                os.environ[name] = str(tokenization.workers)
                self._stack.callback(os.environ.pop, name)

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def _fast(self) -> bool:
        if not self._tokenization.fast_engine or not self._worker.tokenizer.description.definition:
            return False
        try:
            self._worker.fast_engine()
        except ModuleNotFoundError:
            console.notice("fastokens is not installed, so the slower tokenizers is used.")
            return False
        except (ValueError, ImportError) as error:
            console.notice(
                f"fastokens cannot run this tokenizer ({error}), so the slower tokenizers is used."
            )
            return False
        return True

    @cached_property
    def _pool(self) -> workers.Pool:
        sizes = [_expected_size(item) for item in self._missing]
        is_rust = self._worker.tokenizer.description.definition is not None
        has_transform = any(item.source.transform for item in self._missing)
        size = None if None in sizes else sum(sizes)  # type: ignore[arg-type]
        mode, count, why = workers.choose(self._tokenization, is_rust, has_transform, size, cpu_count())
        pool: workers.Pool
        if mode == "ray":
            from mixtune.data.builder.ray_data import RayPool

            ray = RayPool(self._worker.tokenizer, self._tokenization, self._stack)
            pool, count = ray.map, ray.count
        elif mode == "processes":
            pool = workers.process_pool(self._worker.tokenizer, count, self._stack)
        else:
            pool = workers.thread_pool(self._worker, count, self._stack)
        engine = "fastokens" if self._fast else "tokenizers" if is_rust else "Python"
        console.notice(
            f"tokenizing with {engine} on {mode}, {count} worker{'s' if count > 1 else ''}: {why}."
        )
        return pool

    def build(self, item: Input) -> dict[str, Any]:
        """Fill `item.folder`, which the caller has locked, and return its manifest."""
        distrusted = item.folder / "engine_mismatch"
        try:
            return self._build(item, self._fast and not distrusted.exists())
        except EngineMismatch:
            console.notice(
                f"source '{item.name}': fastokens and tokenizers gave different ids on a sample, so the "
                "source is tokenized again with the slower tokenizers."
            )
            forget_progress(item.folder)
            distrusted.touch()
            return self._build(item, False)

    def first_shard(self, item: Input) -> Shard | None:
        chunk = _first_chunk(item)
        return self._worker.encode(Job(item.source, item.where, False, item.form), chunk) if chunk else None

    def check_first_records(self) -> None:
        """Refuse a source that does not suit the objective, before hours are spent on the ones before it."""
        for item in self._missing:
            if item.source.on_error != "skip" and (chunk := _first_chunk(item)):
                job, tokenizer = Job(item.source, item.where, False, item.form), self._worker.tokenizer
                if problem := encoder_for(job, tokenizer, tokenizer.engine).first_problem(chunk):
                    raise UserError(f"source '{item.name}': {problem}")

    def _build(self, item: Input, fast: bool) -> dict[str, Any]:
        source, where, pool = item.source, item.where, self._pool
        origin = item.files if source.path else open_stream(source, where)
        stamp = _file_stamp if source.path else _stream_stamp
        item.is_sized = not source._target_ or isinstance(origin, Sized)
        total = item.size if source.path else len(origin) if isinstance(origin, Sized) else None
        with ExitStack() as stack:
            dtype = token_dtype(self._worker.tokenizer.id_limit)
            writer = Writer(item.folder, dtype, stack, item.form)
            chunks = stack.enter_context(closing(read_chunks(origin, source, where)))
            advance = stack.enter_context(closing(_Bar(item.name, total, bool(source.path)))).advance
            # Before a transform can change the records.
            stamped = (dataclasses.replace(chunk, stamp=stamp(chunk)) for chunk in chunks)
            rest = writer.resume(stamped, advance)
            if writer.progress.records:
                console.notice(f"source '{item.name}': continuing after {writer.progress.records:,} records.")
            results, full = workers.encode_all(pool, Job(source, where, fast, item.form), rest), False
            for chunk, shard in stack.enter_context(closing(results)):
                examples, records, full = _within_limits(shard, len(chunk.numbers), writer.progress, item)
                if source.on_error != "skip" and shard.broken and shard.broken[0][0] < records:
                    position, message = shard.broken[0]
                    # When the very first record fails, the config is the likelier cause.
                    if chunk.start + position:
                        message += f"\nTo pass over such records and count them, set {where}.on_error=skip."
                    raise UserError(f"source '{item.name}': {message}")
                writer.append(shard, examples, records, None if full else chunk.stamp)
                advance(chunk)
                if len(writer.progress.labels) > MOST_CLASSES:
                    raise UserError(
                        f"source '{item.name}' has over {MOST_CLASSES:,} different labels. Check "
                        f"{where}.label; answers in free text suit {Format.CHATS.objectives} or "
                        f"{Format.EXCHANGES.objectives}."
                    )
                if full:
                    break
                if not item.is_sized:
                    self._refuse_endless(item, writer.progress)
            self._check_result(item, writer.progress)
            return writer.finish(str(source.location), stopped_early=full)

    def _refuse_endless(self, item: Input, progress: Progress) -> None:
        limit, bounded = self._tokenization.stream_limit, any(item.limits)
        if (progress.since_example if bounded else progress.records) <= limit:
            return
        if bounded:
            why = f"{limit:,} records in a row without an example ({count_list(progress.dropped)}). Fix that"
        elif item.source.shuffle:
            why = f"{limit:,} records, and shuffle must read them all. Set {item.where}.shuffle=false"
        else:
            why = f"{limit:,} records and may be endless. Set {item.where}.max_examples or .max_tokens"
        raise UserError(
            f"source '{item.name}': {item.source._target_} gave over {why}, "
            "or raise tokenization.stream_limit."
        )

    @staticmethod
    def _check_result(item: Input, progress: Progress) -> None:
        with suppress(FileNotFoundError):
            if local_stats(item.files) != item.stats:
                forget_progress(item.folder)
                raise UserError(
                    f"source '{item.name}': {item.source.path} changed while it was read. Run again."
                )
        if progress.examples:
            return
        forget_progress(item.folder)
        if progress.dropped:
            why = f"all its records were left out ({count_list(progress.dropped)}). "
            why += progress.first_broken or ""
        elif item.source.max_tokens and progress.since_example:
            why = f"the first one is longer than {item.where}.max_tokens."
        else:
            why = "it holds no record."
        raise UserError(f"source '{item.name}' ({item.source.location}) has no example: {why}".strip())


def _first_chunk(item: Input) -> Chunk | None:
    origin = item.files if item.source.path else open_stream(item.source, item.where)
    with closing(read_chunks(origin, item.source, item.where)) as chunks:
        return next(chunks, None)


def has_only_prompts(item: Input) -> bool:
    """Whether its first records have something to answer, and no reply or plain text."""
    if item.source.templates("").keys() - {"system"} or not (chunk := _first_chunk(item)):
        return False
    refiner, shaper, asking = Refiner(item.source, item.where), PromptShaper(item.source, item.where), []
    for position, record in enumerate(items_of(chunk)):
        with suppress(BadRecord, Dropped):
            asking.append(shaper.only_asks(refiner.fields(chunk.kind, record, position)))
        if len(asking) == _PEEKED:
            break
    return bool(asking) and all(asking)


def _expected_size(item: Input) -> int | None:
    """A rough guess at the bytes of text, which only has to tell small from large."""
    examples, tokens = item.limits
    compressed = (".gz", ".zst", ".bz2", ".xz", ".parquet")
    ratio = 4 if any(file.path.lower().endswith(compressed) for file in item.files) else 1
    guesses = [item.size and item.size * ratio, examples and examples * 1024, tokens and tokens * 4]
    return min((guess for guess in guesses if guess is not None), default=None)


def _within_limits(shard: Shard, records: int, progress: Progress, item: Input) -> tuple[int, int, bool]:
    """How many of the shard's examples and records the source takes, and whether it is then full."""
    max_examples, max_tokens = item.limits
    fitting = len(shard.examples)
    if max_tokens:
        totals = np.cumsum(shard.examples["length"])
        fitting = int(np.searchsorted(totals, max_tokens - progress.tokens, side="right"))
    if max_examples and progress.examples + fitting >= max_examples:
        fitting = max_examples - progress.examples
        return fitting, int(shard.positions[fitting - 1]) + 1, True
    if fitting < len(shard.examples):
        return fitting, int(shard.positions[fitting]) + 1, True
    return fitting, records, False
