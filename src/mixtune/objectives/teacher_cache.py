"""A teacher's distributions on fixed text, in 100 bytes a token, and without bias.

Keeping only the likeliest tokens would teach the student to be surer than its teacher. So the likeliest are
kept exactly, and as many are drawn from all the others, to stand for those in equal parts. The expected loss
and gradient are then those of the whole distribution.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from mixtune import files
from mixtune.data import notes
from mixtune.data.store import cache, integrity
from mixtune.data.store.rows import map_array
from mixtune.mixing.batches import Batch

FORMAT_VERSION = 1
_TOP = _DRAWN = 8
KEPT = _TOP + _DRAWN
# `offset` is the kept tokens' weighted log-probability under the teacher.
ENTRY = np.dtype([("ids", "<i4", KEPT), ("top", "<f4", _TOP), ("offset", "<f4")])


def weights_of(top: np.ndarray) -> np.ndarray:
    rest = np.maximum(0, 1 - top.sum(1, keepdims=True)) / _DRAWN
    return np.concatenate([top, rest.repeat(_DRAWN, 1)], 1)


def compress(odds: torch.Tensor, draws: torch.Tensor) -> np.ndarray:
    """The entries of distributions [tokens, vocabulary], given a uniform random number for each."""
    top, likeliest = odds.topk(_TOP)
    running = odds.scatter(1, likeliest, 0).cumsum(-1, dtype=torch.float64)
    # Evenly spaced points, which vary less than independent ones.
    points = (torch.arange(1, _DRAWN + 1, device=odds.device) - draws[:, None]) / _DRAWN * running[:, -1:]
    ids = torch.cat([likeliest, torch.searchsorted(running, points).clamp(max=odds.shape[1] - 1)], 1)
    entries = np.empty(len(odds), ENTRY)
    entries["ids"], entries["top"] = ids.cpu().numpy(), top.cpu().numpy()
    logprobs = odds.gather(1, ids).clamp(min=1e-30).log().cpu().numpy()
    entries["offset"] = (weights_of(entries["top"]) * logprobs).sum(1)
    return entries


def keys_of(batch: Batch, pieces: Iterable[int]) -> list[int]:
    """For each piece, a hash of all that decides its entries."""
    starts, ids = batch.starts, batch.ids.astype("<u4")
    spans = (slice(starts[piece], starts[piece] + batch.lengths[piece]) for piece in pieces)
    return [xxhash.xxh3_64_intdigest(ids[at].tobytes() + batch.supervised[at].tobytes()) for at in spans]


class TeacherCache:
    """One teacher's folder. Each part in it has the entries of some pieces, and is written whole."""

    def __init__(self, cache_dir: str, identity: Any) -> None:
        self._cache_dir = cache_dir
        self.folder = Path(cache_dir, "teachers", notes.key_of(FORMAT_VERSION, identity))
        self._places: dict[int, tuple[np.ndarray, int, int]] = {}
        self._opened: set[str] = set()

    def __contains__(self, key: int) -> bool:
        return key in self._places

    def __getitem__(self, key: int) -> np.ndarray:
        entries, start, end = self._places[key]
        return entries[start:end]

    def intact_parts(self) -> list[str]:
        """Those that are not open yet. A damaged one is left out, and so computed again."""
        parts = [part for part in cache.parts_of(self.folder) if part.name not in self._opened]
        return [part.name for part in parts if integrity.intact(part, "index.json", self._cache_dir)]

    def open(self, names: Iterable[str]) -> None:
        for name in names:
            entries = map_array(self.folder / name / "entries.bin", ENTRY)
            index = files.read_json(self.folder / name / "index.json")
            ends = np.cumsum(index["counts"]).tolist()
            for key, count, end in zip(index["keys"], index["counts"], ends, strict=True):
                self._places.setdefault(key, (entries, end - count, end))
            self._opened.add(name)

    def write(self, keys: list[int], counts: list[int], entries: np.ndarray) -> str:
        part = self.folder / notes.key_of(keys)
        with cache.writable(self._cache_dir), files.atomic(part) as scratch:
            scratch.mkdir()
            (file := scratch / "entries.bin").write_bytes(entries.tobytes())
            described = {"sizes": {file.name: entries.nbytes}, "digest": integrity.digest_of([file])}
            notes.remember(scratch / "index.json", keys=keys, counts=counts, **described)
        return part.name
