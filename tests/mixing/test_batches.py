import numpy as np
import pytest

from mixtune.data.store.rows import PIECE, Rows
from mixtune.mixing.batches import gather, iter_batches, load_batch, rank_rows
from mixtune.mixing.schedule import Schedule


class ListedRows(Rows):
    """Stored rows that also keep their content as lists of pieces. Odd ids are targets."""

    def __init__(self, folder, listed, dtype="<u2"):
        self.listed, self.read = listed, 0
        pieces = [piece for row in listed for piece in row]
        lengths = np.array([*map(len, pieces)])
        ids = np.concatenate(pieces).astype(dtype)
        folder.mkdir()
        ids.tofile(folder / "tokens.bin")
        (ids % 2 == 0).tofile(folder / "ignored.bin")
        np.array([*zip(lengths.cumsum() - lengths, lengths, strict=True)], PIECE).tofile(
            folder / "pieces.bin"
        )
        np.cumsum([0, *map(len, listed)], dtype="<i8").tofile(folder / "rows.bin")
        super().__init__(str(folder), str(folder), dtype)

    def __getitem__(self, index):
        return self.listed[index]

    def locate(self, indices):
        self.read += len(indices)
        return super().locate(indices)


def random_run(seed, folder):
    rng = np.random.default_rng(seed)

    def source(name):
        dtype = rng.choice(["<u2", "<u4"])
        sizes = [rng.integers(1, 70, rng.integers(1, 5)) for _ in range(rng.integers(1, 60))]
        listed = [[rng.integers(0, np.iinfo(dtype).max, size).tolist() for size in row] for row in sizes]
        return ListedRows(folder / name, listed, dtype)

    names = list("abcdef"[: rng.integers(1, 7)])
    rows = [source(name) for name in names]
    weights = [(rng.random(len(names)) ** 4).tolist() for _ in range(2)]
    batch_size = int(rng.integers(1, 40))
    return Schedule(names, [*map(len, rows)], [13, 40], weights, batch_size, seed % 2 == 1, seed), rows


def unpacked(batch):
    """(source, row) pairs, with the rows as lists again."""
    assert batch.ids.dtype in (np.uint16, np.uint32)
    targets = batch.ids % 2 == 1
    targets[batch.lengths.cumsum() - batch.lengths] = False
    assert (batch.supervised == targets).all() and batch.lengths.sum() == len(batch.ids)
    tokens, lengths = iter(batch.ids.tolist()), iter(batch.lengths)
    rows = [[[next(tokens) for _ in range(next(lengths))] for _ in range(n)] for n in batch.pieces_per_row]
    assert batch.tokens_per_row.tolist() == [sum(map(len, row)) for row in rows]
    return list(zip(batch.sources.tolist(), rows, strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_a_batch_holds_the_scheduled_rows_however_it_is_reached(seed, tmp_path):
    schedule, rows = random_run(seed, tmp_path)
    steps = range(1, schedule.steps + 1)
    expected = [[(s, rows[s][i]) for s, i in zip(*schedule.batch(step), strict=True)] for step in steps]
    assert [unpacked(load_batch(schedule, rows, step)) for step in steps] == expected
    for first in (1, 12, 40, 41):
        assert [*map(unpacked, iter_batches(schedule, rows, first))] == expected[first - 1 :]


@pytest.mark.parametrize("seed", range(8))
def test_the_ranks_slices_make_up_the_same_global_batch_for_1_to_16_ranks(seed, tmp_path):
    schedule, rows = random_run(seed, tmp_path)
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
def test_gather_and_select_keep_the_order_asked_for(size, tmp_path):
    _, rows = random_run(0, tmp_path)
    rng = np.random.default_rng(0)
    sources = rng.integers(0, len(rows), size)
    indices = [rng.integers(len(rows[source])) for source in sources]
    expected = [(source, rows[source][index]) for source, index in zip(sources, indices, strict=True)]
    batch = gather(rows, sources, indices)
    assert unpacked(batch) == expected
    assert unpacked(batch.select(np.arange(size)[::-2])) == expected[::-2]


def test_reading_ahead_is_bounded(tmp_path):
    rows = ListedRows(tmp_path / "a", [[[0] * 2**19]])
    for step, _ in enumerate(iter_batches(Schedule(["a"], [1], [40], [[1]], 1), [rows]), 1):
        assert 0 <= rows.read - step < 8  # 4 million tokens.
