"""`mixtune.mix`: the same exact mixing, for the user's own datasets, collator and training loop."""

import bisect
import contextlib
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from mixtune import console
from mixtune.errors import UserError
from mixtune.mixing.order import Order
from mixtune.mixing.schedule import MAX_ROWS, Schedule
from mixtune.mixing.shares import checked_numbers, normalised, product, temperature

_PLANNED_AHEAD = 4096  # Examples whose places are computed at once. Only one batch is read at a time.


def mix(
    datasets: Mapping[str, Any],
    global_batch_size: int,
    *,
    weights: Mapping[str, float] | Sequence[float] | None = None,
    alpha: float | None = None,
    sizes: Mapping[str, float] | Sequence[float] | None = None,
    homogeneous: bool = False,
    source_key: str | None = None,
    seed: int = 0,
) -> "Mix":
    """An endless torch `IterableDataset` of the examples of `datasets`, in exact shares.

    The stream is the same in every process and for any number of DataLoader workers, so accelerate and
    `transformers.Trainer` can divide it among ranks. Give the Trainer `max_steps`,
    `remove_unused_columns=False` and, with a padding collator,
    `accelerator_config={"dispatch_batches": False}`.

    Args:
        datasets: Map-style or iterable datasets by name. Their columns may differ. A map-style one is
            shuffled anew in every epoch; an iterable one is read in its own order and then restarted.
        global_batch_size: Per-device batch size x processes x gradient accumulation steps.
        weights: Relative shares by name, 1 where omitted, or a list in the order of `datasets`. With
            neither this nor `alpha`, shares follow size if every size is known, and are otherwise equal.
        alpha: Shares follow size to this power, times `weights`.
        sizes: Sizes, in any one unit, to use in place of the datasets' lengths. Given like `weights`.
        homogeneous: Take each consecutive run of `global_batch_size` examples from one source.
        source_key: Add the source's name to every example under this key.
        seed: Decides the order of map-style datasets, and of the sources inside a mixed batch.

    Raises:
        ValueError: An argument is wrong. The message names it.
    """
    if not isinstance(datasets, Mapping) or not datasets:
        raise UserError("datasets must be a dict from names to datasets, with at least one entry.")
    for name, dataset in datasets.items():
        _check_dataset(name, dataset)
    for argument, value, least in (("global_batch_size", global_batch_size, 1), ("seed", seed, 0)):
        if not isinstance(value, numbers.Integral) or value < least:
            raise UserError(f"{argument} must be a whole number, {least} or more, not {value!r}.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 <= alpha < float("inf")):
        raise UserError(f"alpha must be a finite number, 0 or more, not {alpha!r}.")

    lengths = {name: _length(dataset) for name, dataset in datasets.items()}
    known: dict[str, float] = {name: length for name, length in lengths.items() if length is not None}
    known |= _per_source(sizes, datasets, "sizes")
    stated = dict.fromkeys(datasets, 1.0) | _per_source(weights, datasets, "weights")
    drawn = [name for name in datasets if stated[name]]
    if not drawn:
        raise UserError("weights are all 0. At least one must be above 0.")
    for name in drawn:
        if lengths[name] == 0:
            raise UserError(f"datasets[{name!r}] is empty. Remove it, or give it a weight of 0.")
        if known.get(name) == 0:
            raise UserError(f"sizes[{name!r}] is 0. To leave a source out, give it a weight of 0.")

    shares = [stated[name] for name in drawn]
    unknown = [name for name in drawn if name not in known]
    if unknown and (alpha is not None or (sizes is not None and weights is None)):
        example = ", ".join(f"{name!r}: ..." for name in unknown)
        raise UserError(f"shares by size need sizes, as a stream has no length. Add sizes={{{example}}}.")
    if alpha is not None:
        shares = product(temperature([known[name] for name in drawn], float(alpha)), shares)
    elif weights is None and not unknown:
        shares = [known[name] for name in drawn]
    elif weights is None and len(drawn) > 1:
        console.notice(f"mix: shares are equal, as {unknown[0]!r} has no length. Give weights or sizes.")

    size = int(global_batch_size)
    rows = [lengths[name] or 1 for name in drawn]
    names = list(map(str, drawn))
    schedule = Schedule(names, rows, [MAX_ROWS // size], [shares], size, homogeneous, int(seed))
    return Mix({name: datasets[name] for name in drawn}, schedule, known, source_key)


class Mix(IterableDataset[Any]):
    """What `mix` returns. `shares` and `sizes` are dicts over the sources that it draws from."""

    def __init__(
        self, datasets: dict[str, Any], schedule: Schedule, sizes: dict[str, float], source_key: str | None
    ) -> None:
        self.shares = dict(zip(datasets, normalised(schedule.weights[0]), strict=True))
        self.sizes = {name: sizes.get(name) for name in datasets}
        self._datasets = datasets
        self._schedule = schedule
        self._source_key = source_key

    def __repr__(self) -> str:
        return f"Mix(shares={self.shares}, sizes={self.sizes})"

    def __iter__(self) -> Iterator[Any]:
        # A DataLoader takes its workers' batches in turn, and their size is not visible from here. No
        # division of the stream is right for every size, so one worker yields all of it.
        worker = get_worker_info()
        if worker is not None and worker.id > 0:
            return
        sources = list(self._datasets.items())
        streams = [_endless(name, dataset) if _is_stream(dataset) else None for name, dataset in sources]
        for parts, order in _batches(self._schedule):
            batch: list[Any] = []
            with _hidden_worker_info() if worker else contextlib.nullcontext():
                for source, rows in parts:
                    (name, dataset), stream = sources[source], streams[source]
                    examples = itertools.islice(stream, len(rows)) if stream else _look_up(dataset, rows)
                    key = self._source_key
                    batch += examples if key is None else _named(examples, name, key)
            yield from batch if order is None else map(batch.__getitem__, order)


def _batches(schedule: Schedule) -> Iterator[tuple[list[tuple[int, list[int]]], list[int] | None]]:
    """Per step, the rows that each source gives, and the order that spreads them over micro-batches."""
    size = schedule.batch_size
    ahead = max(1, _PLANNED_AHEAD // max(size, len(schedule.names)))
    shuffle = Order(["places in a batch"], [size], schedule.seed)
    for first in itertools.count(1, ahead):
        sources, indices = schedule.span(first, first + ahead - 1)
        orders: list[Any] = [None] * ahead
        if not schedule.homogeneous and len(schedule.names) > 1:
            places = np.arange(ahead * size) + (first - 1) * size
            orders = shuffle.rows(np.zeros_like(places), places).reshape(ahead, size).tolist()
        for owners, rows, order in zip(sources.tolist(), indices.tolist(), orders, strict=True):
            parts, end = [], 0
            while end < size:
                start, end = end, bisect.bisect_right(owners, owners[end])
                parts.append((owners[start], rows[start:end]))
            yield parts, order


@contextlib.contextmanager
def _hidden_worker_info() -> Iterator[None]:
    """Hide the DataLoader worker from the sources, which would otherwise give it only its shard.

    torch has no public way to do this.
    """
    worker, torch_worker._worker_info = torch_worker._worker_info, None
    try:
        if get_worker_info() is not None:
            raise RuntimeError("mixtune.mix cannot use DataLoader workers with this torch. Set them to 0.")
        yield
    finally:
        torch_worker._worker_info = worker


def _endless(name: str, dataset: Any) -> Iterator[Any]:
    for epoch in itertools.count():
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        examples = iter(dataset)
        first = list(itertools.islice(examples, 1))
        if not first and not epoch:
            raise UserError(f"datasets[{name!r}] is empty. Remove it, or give it a weight of 0.")
        if not first:
            raise UserError(
                f"datasets[{name!r}] ended and cannot be read again. In place of a generator, pass an "
                "object whose __iter__ starts over, such as datasets.IterableDataset.from_generator(...)."
            )
        yield from itertools.chain(first, examples)


def _look_up(dataset: Any, rows: list[int]) -> Iterable[Any]:
    # As a DataLoader does. Arrow tables are several times faster this way.
    getitems = getattr(dataset, "__getitems__", None)
    return getitems(rows) if getitems else [dataset[i] for i in rows]


def _named(examples: Iterable[Any], name: str, key: str) -> Iterator[dict[str, Any]]:
    for example in examples:
        if not isinstance(example, Mapping):
            raise UserError(
                f"source_key needs dicts, but datasets[{name!r}] gave a {type(example).__name__}."
            )
        if key in example:
            raise UserError(
                f"source_key={key!r} would overwrite a column of datasets[{name!r}]. Use another."
            )
        yield {**example, key: name}


def _is_stream(dataset: Any) -> bool:
    is_map_style = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or not is_map_style


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        if _is_stream(dataset):
            return None
        raise


def _check_dataset(name: str, dataset: Any) -> None:
    # These can be indexed or iterated, but not for examples: a path, a DatasetDict, a DataFrame.
    misleading = isinstance(dataset, str | bytes | os.PathLike | Mapping) or hasattr(dataset, "iloc")
    if misleading or (_is_stream(dataset) and not isinstance(dataset, Iterable)):
        raise UserError(
            f"datasets[{name!r}] is a {type(dataset).__name__}. Give a map-style or iterable dataset of "
            "examples, such as a list or one split of `load_dataset`."
        )


def _per_source(given: Any, datasets: Mapping[str, Any], where: str) -> dict[str, float]:
    if isinstance(given, list | tuple | np.ndarray):
        if len(given) != len(datasets):
            raise UserError(f"{where} has {len(given)} numbers for {len(datasets)} datasets.")
        given = dict(zip(datasets, given, strict=True))
    return {} if given is None else checked_numbers(given, datasets, where)
