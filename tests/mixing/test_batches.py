import dataclasses

import numpy as np
import pytest

from mixtune.data.rows import Packed
from mixtune.mixing.batches import gather, iter_batches, load_batch, rank_rows
from mixtune.mixing.schedule import Schedule


class ListedRows(list):
    """Rows as plain lists: a row is a list of pieces, and a piece a list of ids. Odd ids are supervised."""

    def gather(self, indices):
        pieces = [piece for index in indices for piece in self[index]]
        ids = np.array([token for piece in pieces for token in piece])
        return Packed(
            ids, ids % 2 == 1, np.array([*map(len, pieces)]), np.array([len(self[i]) for i in indices])
        )


def random_run(seed):
    rng = np.random.default_rng(seed)

    def row():
        return [rng.integers(0, 10**6, rng.integers(1, 40)).tolist() for _ in range(rng.integers(1, 5))]

    count = int(rng.integers(1, 7))
    rows = [ListedRows(row() for _ in range(rng.integers(1, 60))) for _ in range(count)]
    weights = [(rng.random(count) ** 4).tolist() for _ in range(2)]
    names, batch_size = list("abcdef"[:count]), int(rng.integers(1, 40))
    return Schedule(names, [*map(len, rows)], [13, 40], weights, batch_size, seed % 2 == 1, seed), rows


def unpacked(batch):
    """(source, row) pairs, with the rows as lists again."""
    assert (batch.supervised == (batch.ids % 2 == 1)).all() and batch.lengths.sum() == len(batch.ids)
    tokens, lengths = iter(batch.ids.tolist()), iter(batch.lengths)
    rows = [[[next(tokens) for _ in range(next(lengths))] for _ in range(n)] for n in batch.pieces_per_row]
    assert batch.tokens_per_row.tolist() == [sum(map(len, row)) for row in rows]
    return list(zip(batch.sources.tolist(), rows, strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_a_batch_holds_the_scheduled_rows_however_it_is_reached(seed):
    schedule, rows = random_run(seed)
    steps = range(1, schedule.steps + 1)
    expected = [[(s, rows[s][i]) for s, i in zip(*schedule.batch(step), strict=True)] for step in steps]
    assert [unpacked(load_batch(schedule, rows, step)) for step in steps] == expected
    for first in (1, 12, 40, 41):
        assert [*map(unpacked, iter_batches(schedule, rows, first))] == expected[first - 1 :]


@pytest.mark.parametrize("seed", range(8))
def test_the_ranks_slices_make_up_the_same_global_batch_for_1_to_16_ranks(seed):
    schedule, rows = random_run(seed)
    for step in (1, 20, 40):
        whole = unpacked(load_batch(schedule, rows, step))
        for world_size in range(1, 17):
            slices = []
            for rank in range(world_size):
                # Each rank works alone, from the serialised schedule.
                batch = load_batch(Schedule.from_dict(schedule.to_dict()), rows, step)
                slices.append(batch.select(rank_rows(batch, world_size)[rank]))
            assert sorted(pair for part in slices for pair in unpacked(part)) == sorted(whole)
            loads = [len(part.ids) for part in slices]
            assert max(loads) - min(loads) <= batch.tokens_per_row.max()


@pytest.mark.parametrize("size", [0, 1, 30])
def test_gather_and_select_keep_the_order_asked_for(size):
    _, rows = random_run(0)
    rng = np.random.default_rng(0)
    sources = rng.integers(0, len(rows), size)
    indices = [rng.integers(len(rows[source])) for source in sources]
    expected = [(source, rows[source][index]) for source, index in zip(sources, indices, strict=True)]
    batch = gather(rows, sources, indices)
    assert unpacked(batch) == expected
    assert unpacked(batch.select(np.arange(size)[::-2])) == expected[::-2]


def test_reading_ahead_is_bounded():
    class Counted(ListedRows):
        read = 0

        def gather(self, indices):
            self.read += len(indices)
            return super().gather(indices)

    rows = Counted([[[0] * 2**16]])
    schedule = dataclasses.replace(random_run(0)[0], names=["a"], rows=[1], weights=[[1], [1]], batch_size=1)
    for step, _ in enumerate(iter_batches(schedule, [rows]), 1):
        assert rows.read - step < 4
