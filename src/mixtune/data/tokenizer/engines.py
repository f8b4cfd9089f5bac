"""What turns text into ids: `tokenizers`, `fastokens`, or a tokenizer written in Python."""

import ctypes
import re
import sys
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby
from typing import Any, Protocol

import numpy as np

Flat = tuple[np.ndarray, np.ndarray]  # The ids of many texts one after another, and how many each has.
_TOKENS_PER_BACKEND = 2**25
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class Engine(Protocol):
    def encode(self, texts: list[str], control: bool) -> Flat:
        """Adds no special tokens. Those in a text are recognised only with `control`."""

    def decode(self, ids: list[int]) -> str: ...


def flatten(encoded: Sequence[Sequence[int]]) -> Flat:
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    return np.frombuffer(array("q", list(chain.from_iterable(encoded))), np.int64), lengths


def unflatten(flat: Flat) -> list[list[int]]:
    ids, ends = flat[0].tolist(), np.cumsum(flat[1]).tolist()
    return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `tokens`, as one group."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


class RustEngine:
    """The `tokenizers` library: the reference for every tokenizer that has a tokenizer.json."""

    def __init__(self, definition: str) -> None:
        self.definition = definition
        self._backends: dict[bool, Any] = {}
        self._lock = threading.Lock()

    def _backend(self, control: bool) -> Any:
        from tokenizers import Tokenizer

        # Two copies, because the choice is a setting of the object and threads share it.
        with self._lock:
            if control not in self._backends:
                backend = Tokenizer.from_str(self.definition)
                backend.encode_special_tokens = not control
                self._backends[control] = backend
        return self._backends[control]

    def encode(self, texts: list[str], control: bool) -> Flat:
        encodings = self._backend(control).encode_batch_fast(texts, add_special_tokens=False)
        return flatten([encoding.ids for encoding in encodings])

    def decode(self, ids: list[int]) -> str:
        return self._backend(True).decode(ids, skip_special_tokens=False)


def _return_freed_memory() -> None:
    """glibc would keep it in the freeing thread's arena, where no other thread can use it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class EngineMismatch(Exception):
    """`fastokens` gave other ids than `tokenizers`."""


class FastEngine:
    """`fastokens`, falling back to `tokenizers` for texts that it rejects. The constructor raises ValueError
    if it does not support the tokenizer."""

    def __init__(self, reference: RustEngine) -> None:
        self._reference, self._lock = reference, threading.Lock()
        self._backend: Any = None
        self._tokens = 0
        self._current()

    def _current(self) -> Any:
        """fastokens caches every word that it sees, so it is rebuilt now and then to bound memory."""
        import fastokens

        with self._lock:
            if self._backend is None or self._tokens > _TOKENS_PER_BACKEND:
                self._backend, self._tokens = None, 0
                _return_freed_memory()
                self._backend = fastokens.Tokenizer.from_json_str(self._reference.definition)
                _return_freed_memory()
            return self._backend

    def encode(self, texts: list[str], control: bool) -> Flat:
        try:
            ids, offsets = self._current().encode_batch_flat(texts, split_special_tokens=not control)
        except ValueError:
            # SmolLM2 lacks tokens for some control characters, which only `tokenizers` skips.
            if len(texts) == 1:
                return self._reference.encode(texts, control)
            middle = len(texts) // 2
            halves = [self.encode(half, control) for half in (texts[:middle], texts[middle:])]
            return np.concatenate([ids for ids, _ in halves]), np.concatenate([sizes for _, sizes in halves])
        self._tokens += len(ids) // 4
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))

    def cross_check(self, texts: list[str], control: bool, size: int) -> None:
        """Compare with the reference on about `size` characters of `texts`, half of them not ASCII."""
        sample = []
        for candidates in (texts, [text for text in texts if not text.isascii()]):
            left = size // 2
            for text in candidates[:: max(1, len(candidates) * 256 // size)]:
                odd = _NOT_ASCII.search(text) if candidates is not texts else None
                start = max(0, odd.start() - 64) if odd else 0
                sample.append(text[start : start + min(left, 512)])
                if (left := left - len(sample[-1])) <= 0:
                    break
        ours, theirs = self.encode(sample, control), self._reference.encode(sample, control)
        if not all(map(np.array_equal, ours, theirs)):
            raise EngineMismatch

    def decode(self, ids: list[int]) -> str:
        return self._reference.decode(ids)


class PythonEngine:
    """Any pair of functions that know nothing of special tokens; those are handled here."""

    def __init__(
        self,
        encode: Callable[[str], Sequence[int]],
        decode: Callable[[list[int]], str],
        specials: dict[str, int],
    ) -> None:
        self._encode, self._decode, self._specials = encode, decode, specials
        self._pattern = any_of(specials)

    def _with_control(self, text: str) -> list[int]:
        ids: list[int] = []
        for position, part in enumerate(self._pattern.split(text)):
            if part:
                ids.extend([self._specials[part]] if position % 2 else self._encode(part))
        return ids

    def encode(self, texts: list[str], control: bool) -> Flat:
        return flatten(list(map(self._with_control if control else self._encode, texts)))

    def decode(self, ids: list[int]) -> str:
        names = {id: name for name, id in self._specials.items()}
        parts: list[str] = []
        for is_special, group in groupby(ids, names.__contains__):
            run = list(group)
            parts += [names[id] for id in run] if is_special else [self._decode(run)]
        return "".join(parts)
