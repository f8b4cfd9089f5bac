"""Best-fit decreasing bin packing, a whole group of equal lengths at a time."""

import bisect

import numpy as np


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row, from 0, of each length. The longest go first, each into the fullest row with room for it."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    sizes, counts = np.unique(lengths, return_counts=True)
    rows_with: dict[int, list[int]] = {}  # By the room that they have left.
    rooms: list[int] = []  # Its keys, sorted.
    filled: list[int] = []
    repeats: list[int] = []
    opened = 0
    for size, count in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while count:
            at = bisect.bisect_left(rooms, size)
            room = rooms[at] if at < len(rooms) else capacity
            # A row that takes one of these stays the fullest that fits, so it takes all that it can.
            per_row = min(room // size, count)
            if at < len(rooms):
                waiting = rows_with[room]
                rows = waiting[-(count // per_row) :]
                del waiting[-len(rows) :]
                if not waiting:
                    del rows_with[room], rooms[at]
            else:
                rows = list(range(opened, opened + count // per_row))
                opened += len(rows)
            filled += rows
            repeats += [per_row] * len(rows)
            count -= per_row * len(rows)
            if left := room - per_row * size:
                if left not in rows_with:
                    bisect.insort(rooms, left)
                rows_with.setdefault(left, []).extend(rows)
    placed = np.empty(len(lengths), np.int64)
    placed[order] = np.repeat(np.array(filled, np.int64), np.array(repeats, np.int64))
    return placed
