"""Feeding batches: mixtune's loader and `mixtune.mix`, beside `datasets.interleave_datasets`."""

import argparse
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from harness import DATA, compare

import mixtune
from mixtune import console
from mixtune.config.schema import Config
from mixtune.data.prepare import prepare
from mixtune.data.store.rows import PIECE, Rows
from mixtune.mixing.batches import iter_batches, load_batch
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.samplers import Size

BATCH, LENGTH = 16, 256
WEIGHTS = [0.5, 0.3, 0.2]


def make_config(data: Path, cache: str) -> Config:
    sources = [
        {"path": str(data / "gsm8k_train.jsonl"), "prompt": "{question}", "response": "{answer}"},
        {"path": str(data / "dolly_train.json")},
        {"path": str(data / "tiny_shakespeare.txt"), "split_on": "paragraph"},
    ]
    named = zip(("maths", "dolly", "plays"), sources, WEIGHTS, strict=True)
    return Config.from_dict(
        {
            "cache_dir": cache,
            "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            "mixture": {"sources": {name: source | {"weight": weight} for name, source, weight in named}},
            "train": {"batch_size": BATCH, "seq_len": LENGTH, "steps": 10**7},
        }
    )


def as_table(rows: Rows, folder: Path) -> datasets.Dataset:
    """The same packed rows as a memory-mapped Arrow table, padded so that they stack without a collator."""
    ids = np.zeros((len(rows), LENGTH), np.int32)
    for index in range(len(rows)):
        row = rows.gather(np.array([index])).ids
        ids[index, : len(row)] = row
    datasets.Dataset.from_dict({"input_ids": ids}).save_to_disk(folder)
    return datasets.Dataset.load_from_disk(folder)


def rate(start: Callable[[], Iterable[float]], seconds: float) -> Callable[[], float]:
    """A contender: the sum of what `start()` yields per second, starting over whenever it ends."""

    def measure() -> float:
        total, began = 0.0, time.perf_counter()
        while True:
            for amount in start():
                total += amount
                if (elapsed := time.perf_counter() - began) > seconds:
                    return total / elapsed

    return measure


def interleave(parts: Iterable[Any]) -> Any:
    return datasets.interleave_datasets(list(parts), WEIGHTS, seed=0, stopping_strategy="all_exhausted")


def loader(config: Config, sources: dict[str, Any], tables: list[Any], seconds: float, repeats: int) -> None:
    rows = [source.train for source in sources.values()]
    mixed = make_schedule(config.sampler, config.mixture, config.train, config.seed, sources)
    homogeneous = dataclasses.replace(mixed, homogeneous=True)
    streams = [table.to_iterable_dataset() for table in tables]
    indexed = interleave(tables).with_format("numpy")
    iterable = interleave(streams).with_format("numpy")
    arrow = indexed.with_format("arrow")
    batched = interleave(stream.batch(BATCH) for stream in streams)
    # Only real tokens count. Their mean share of a row spares the peer from counting them.
    filled = sum(mixed.shares[name] * s.tokens / (s.rows * LENGTH) for name, s in sources.items())

    def ours(batches: Iterable[Any]) -> Iterable[float]:
        return (len(batch.ids) / 1e6 for batch in batches)

    def theirs(batches: Iterable[Any]) -> Iterable[float]:
        return (len(batch["input_ids"]) * LENGTH * filled / 1e6 for batch in batches)

    def unpacked(table: Any) -> dict[str, np.ndarray]:
        return {"input_ids": table["input_ids"].combine_chunks().flatten().to_numpy().reshape(-1, LENGTH)}

    contenders = {
        "mixtune, mixed": lambda: ours(iter_batches(mixed, rows)),
        "mixtune, homogeneous": lambda: ours(iter_batches(homogeneous, rows)),
        "mixtune, a step at a time": lambda: ours(load_batch(mixed, rows, n) for n in itertools.count(1)),
        "interleave, map-style": lambda: theirs(indexed.iter(BATCH)),
        "interleave, iterable": lambda: theirs(iterable.iter(BATCH)),
        "interleave, .batch() first": lambda: theirs(batched),
        "interleave, raw Arrow": lambda: theirs(map(unpacked, arrow.iter(BATCH))),
    }
    title = f"Batches of {BATCH} x {LENGTH} from three sources"
    medians = compare(title, {n: rate(c, seconds) for n, c in contenders.items()}, "M tokens/s", repeats)
    for name in (name for name in medians if name.startswith("interleave")):
        console.say(f"mixtune / {name}: {medians['mixtune, mixed'] / medians[name]:.1f}x")
    console.say(f"homogeneous / mixed: {medians['mixtune, homogeneous'] / medians['mixtune, mixed']:.2f}x")


def library(tables: list[Any], seconds: float, repeats: int) -> None:
    for kind, parts in (("streams", [t.to_iterable_dataset() for t in tables]), ("map-style tables", tables)):
        named = dict(zip("abc", parts, strict=True))
        mixes = {
            "mixtune.mix, homogeneous": mixtune.mix(named, BATCH, weights=WEIGHTS, homogeneous=True),
            "mixtune.mix, mixed": mixtune.mix(named, BATCH, weights=WEIGHTS),
            "interleave_datasets": interleave(parts),
        }
        contenders = {name: rate(lambda m=m: (1 for _ in m), seconds) for name, m in mixes.items()}
        medians = compare(f"Examples of {LENGTH} tokens from three {kind}", contenders, "examples/s", repeats)
        ratio = medians["mixtune.mix, homogeneous"] / medians["interleave_datasets"]
        console.say(f"mixtune.mix, homogeneous / interleave_datasets: {ratio:.2f}x")


def far_step(config: Config, folder: Path, repeats: int) -> None:
    """Three sources with a billion rows between them, in sparse files that take no room on disk."""
    sizes = {}
    for name, weight in zip(config.mixture.sources, WEIGHTS, strict=True):
        count = round(weight * 10**9)
        sizes[name] = Size(count, count * LENGTH, count)
        (folder / name).mkdir()
        for file, width in {
            "tokens": 2 * LENGTH,
            "ignored": LENGTH,
            "pieces": PIECE.itemsize,
            "rows": 8,
        }.items():
            with open(folder / name / f"{file}.bin", "wb") as handle:
                handle.truncate((count + (file == "rows")) * width)
    # Only the rows that the step reads are filled in.
    for source, row in zip(
        *make_schedule(config.sampler, config.mixture, config.train, config.seed, sizes).batch(10**7),
        strict=True,
    ):
        place = folder / list(sizes)[source]
        np.memmap(place / "rows.bin", "<i8", "r+")[row : row + 2] = row, row + 1
        np.memmap(place / "pieces.bin", PIECE, "r+")[row] = row * LENGTH, LENGTH

    def measure() -> float:
        began = time.perf_counter()
        rows = [Rows(str(folder / name), str(folder / name), "<u2") for name in sizes]
        batch = load_batch(
            make_schedule(config.sampler, config.mixture, config.train, config.seed, sizes), rows, 10**7
        )
        elapsed = time.perf_counter() - began
        assert len(batch.ids) == BATCH * LENGTH
        return elapsed * 1000

    compare("Step 10,000,000 over a billion rows", {"plan, open and read": measure}, "ms", repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of public data")
    parser.add_argument("--seconds", type=float, default=1.0, help="per contender and repeat")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        config = make_config(options.data, f"{scratch}/cache")
        sources = prepare(config)
        tables = [as_table(source.train, Path(scratch, "tables", name)) for name, source in sources.items()]
        console.say(f"{sum(map(len, tables)):,} rows")
        loader(config, sources, tables, options.seconds, options.repeats)
        library(tables, options.seconds, options.repeats)
        far_step(config, Path(scratch), options.repeats)


if __name__ == "__main__":
    main()
