"""Examples as the search reads them: from strings, or straight from the token cache."""

import abc
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import orjson

from mixtune.data.chat.jinja import to_json
from mixtune.data.copies.letters import ASCII, Letters
from mixtune.data.examples.messages import Messages
from mixtune.data.form import PAIR, class_tag
from mixtune.data.store.rows import PIECE, map_array, ranges
from mixtune.data.tokenizer import Tokenizer
from mixtune.launch.devices import cpu_count

T = TypeVar("T")
_BLOCK = 2**20  # Bytes.
_CLOSING = 4  # Tokens that a chat template may put after the last reply.
_TOKEN = 4  # Bytes of text, roughly.
_NOT_SAID = ("role", "weight", "tools")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Text(NamedTuple):
    """Plain text has None for its reply, and a prompt that awaits one has "". A class is a reply."""

    prompt: str
    reply: str | None = None


def joined(messages: Messages | str) -> str:
    """All that they say: text, reasoning, and calls of tools."""
    if isinstance(messages, str):
        return messages
    if len(messages) == 1 and len(messages[0]) == 2:
        return messages[0]["content"]
    parts = (value for turn in messages for name, value in turn.items() if name not in _NOT_SAID and value)
    return "\n".join([part if type(part) is str else to_json(part) for part in parts])


class Texts(abc.ABC):
    sizes: np.ndarray  # Of each, in bytes or near that.

    @abc.abstractmethod
    def text(self, at: int) -> Text: ...

    @abc.abstractmethod
    def letters(self, chosen: np.ndarray) -> Letters:
        """`chosen` is in order, and not empty."""

    def blocks(self) -> list[np.ndarray]:
        cuts = np.flatnonzero(np.diff(np.cumsum(self.sizes) // _BLOCK)) + 1
        return np.split(np.arange(len(self.sizes)), cuts) if len(self.sizes) else []

    def by_block(self, work: Callable[[np.ndarray, Letters], T]) -> list[T]:
        """`work` on the numbers and the letters of each block, in threads."""
        with ThreadPoolExecutor(min(cpu_count(), 8)) as pool:
            return list(pool.map(lambda chosen: work(chosen, self.letters(chosen)), self.blocks()))


def _gathered(arrays: Sequence[np.ndarray], bounds: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The part of each array that holds these examples, and their bounds within it."""
    first, last, lengths = bounds[0, 0], bounds[-1, -1], bounds[:, -1] - bounds[:, 0]
    if last - first <= 3 * lengths.sum():  # A slice costs nothing, and what lies between them little.
        return [array[first:last] for array in arrays], bounds - first
    positions = ranges(bounds[:, 0], lengths)
    return [array[positions] for array in arrays], bounds - (bounds[:, -1] - np.cumsum(lengths))[:, None]


class Strings(Texts):
    """`data` is UTF-8, and may be a memory map."""

    def __init__(self, data: np.ndarray, bounds: np.ndarray, is_plain: np.ndarray) -> None:
        self.data, self.bounds, self.is_plain = data, bounds, is_plain
        self.sizes = bounds[:, 2] - bounds[:, 0]

    @staticmethod
    def of(texts: Sequence[Text]) -> "Strings":
        parts = [(part or "").encode(errors="replace") for text in texts for part in text]
        data, is_plain = np.frombuffer(b"".join(parts), np.uint8), [text.reply is None for text in texts]
        return Strings(data, bounds_of(np.fromiter(map(len, parts), np.int64)), np.array(is_plain, bool))

    def text(self, at: int) -> Text:
        start, split, end = self.bounds[at].tolist()
        reply = None if self.is_plain[at] else str(self.data[split:end].data, "utf-8")
        return Text(str(self.data[start:split].data, "utf-8"), reply)

    def letters(self, chosen: np.ndarray) -> Letters:
        (data,), bounds = _gathered([self.data], self.bounds[chosen])
        return Letters.of(np.frombuffer(data.tobytes().translate(ASCII), np.uint8), bounds)


def bounds_of(lengths: np.ndarray, parts: int = 2) -> np.ndarray:
    """From the lengths of each example's prompt, reply and any further parts, in turn."""
    ends = np.cumsum(lengths).reshape(-1, parts)
    return np.column_stack([ends[:, 0] - lengths[::parts], ends[:, :2]])


class Spelling:
    """Turns tokens back into text, without the special ones. A table is 20 times faster than decoding."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def text(self, ids: np.ndarray) -> str:
        if self.tokenizer.description.definition:
            return b"".join(self._pieces[ids].tolist()).decode(errors="replace")
        return self.tokenizer.specials.sub(" ", self.tokenizer.decode(ids.tolist()))

    @functools.cached_property
    def _pieces(self) -> np.ndarray:
        description = self.tokenizer.description
        definition = orjson.loads(description.definition or "")
        vocabulary = definition["model"]["vocab"]
        if isinstance(vocabulary, list):
            vocabulary = {piece: id for id, (piece, _) in enumerate(vocabulary)}
        pieces = np.full(description.vocab_size, b"", object)
        pieces[list(vocabulary.values())] = _spelt(list(vocabulary), definition)
        for token in definition["added_tokens"]:
            pieces[token["id"]] = token["content"].encode()
        pieces[list(description.specials.values())] = b" "
        return pieces

    @functools.cached_property
    def _table(self) -> Any:
        """The pieces as `ASCII` leaves them. It is made of buffers, as `pa.array` imports pandas."""
        import pyarrow as pa

        data = np.frombuffer(b"".join(self._pieces).translate(ASCII), np.uint8)
        offsets = np.append(0, np.cumsum(data != 0))[np.cumsum([0, *map(len, self._pieces)])].astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data[data != 0])]
        return pa.Array.from_buffers(pa.binary(), len(self._pieces), buffers)

    def letters(self, ids: np.ndarray, bounds: np.ndarray) -> Letters:
        import pyarrow as pa

        indices = pa.Array.from_buffers(pa.from_numpy_dtype(ids.dtype), len(ids), [None, pa.py_buffer(ids)])
        _, offsets, data = self._table.take(indices).buffers()
        ends = np.frombuffer(offsets, np.int32, len(ids) + 1)
        return Letters.of(np.frombuffer(data, np.uint8, ends[-1]), ends[bounds].astype(np.int64))


def _spelt(pieces: list[str], definition: dict[str, Any]) -> list[bytes]:
    """A vocabulary's pieces as UTF-8, of which a piece may hold part of a character."""
    if b'"ByteLevel"' in orjson.dumps([definition["decoder"], definition["pre_tokenizer"]]):
        # GPT-2's alphabet has the bytes that cannot be printed from U+0100 on.
        back = np.array([*range(256), *range(33), *range(127, 161), 173, 0], np.uint8)
        joined = back.take(np.frombuffer("".join(pieces).encode("utf-32-le"), "<u4"), mode="clip").tobytes()
        return [joined[a:b] for a, b in itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))]
    model = definition["model"]
    inner, last = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    if inner or not definition["decoder"]:
        pieces = [x.removeprefix(inner) if inner and x.startswith(inner) else f" {x}" for x in pieces]
    pieces = [piece.replace("▁", " ").replace(last or "▁", " ") for piece in pieces]
    return [bytes.fromhex(byte[1]) if (byte := _BYTE.fullmatch(x)) else x.encode() for x in pieces]


class Shards(NamedTuple):
    """A source's arrays in the token cache."""

    spelling: Spelling
    tokens: np.ndarray
    ignored: np.ndarray
    labels: Mapping[str, int]  # As its manifest counts them.
    has_classes: bool

    @staticmethod
    def open(folder: Path, manifest: dict[str, Any], spelling: Spelling, has_classes: bool) -> "Shards":
        tokens, ignored = (
            map_array(folder / "tokens.bin", manifest["dtype"]),
            map_array(folder / "ignored.bin", "?"),
        )
        return Shards(spelling, tokens, ignored, manifest.get("labels", {}), has_classes)


class Tokens(Texts):
    """`examples` are in order. A reply is the last supervised part, and a pair is its first side."""

    def __init__(self, shards: Shards, examples: np.ndarray) -> None:
        self._shards, self._examples = shards, examples
        lengths = examples["tag" if PAIR in shards.labels else "length"].astype(np.int64)
        self._spans = np.column_stack([examples["start"], examples["start"] + lengths])
        self._classes = {class_tag(name): name for name in shards.labels} if shards.has_classes else {}
        self.sizes = _TOKEN * lengths

    def _read(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (ids, ignored), spans = _gathered([self._shards.tokens, self._shards.ignored], self._spans[chosen])
        starts, ends = spans.T
        replies = np.concatenate([[0], np.flatnonzero(ignored[:-1] > ignored[1:]) + 1])
        last = replies[np.searchsorted(replies, ends) - 1]
        return ids, np.column_stack([starts, np.where(last > starts, last, ends), ends])

    def turns(self) -> "Tokens":
        """Each exchange of the conversations that have several, as an example of its own."""
        turns: list[tuple[int, int]] = []
        for chosen in self.blocks():
            (ignored,), spans = _gathered([self._shards.ignored], self._spans[chosen])
            ends = np.flatnonzero(ignored[1:] > ignored[:-1]) + 1
            firsts, lasts = ends.searchsorted(spans[:, 0], "right"), ends.searchsorted(spans[:, 1] - _CLOSING)
            for at in np.flatnonzero(lasts > firsts).tolist():
                cuts = np.r_[spans[at, 0], ends[firsts[at] : lasts[at]], spans[at, 1]] - spans[at, 0]
                turns += itertools.pairwise((cuts + self._spans[chosen[at], 0]).tolist())
        examples = np.array([(start, end - start) for start, end in turns], PIECE)
        return Tokens(self._shards._replace(labels={}), examples)

    def text(self, at: int) -> Text:
        ids, ((start, split, end),) = self._read(np.array([at]))
        spell = self._shards.spelling.text
        if self._classes:
            return Text(spell(ids), self._classes[int(self._examples["tag"][at])])
        is_plain = split == end and not self._shards.ignored[self._spans[at, 1] - 1]
        return Text(spell(ids[start:split]), None if is_plain else spell(ids[split:end]))

    def letters(self, chosen: np.ndarray) -> Letters:
        if self._shards.spelling.tokenizer.description.definition:
            return self._shards.spelling.letters(*self._read(chosen))
        return Strings.of([self.text(at) for at in chosen.tolist()]).letters(np.arange(len(chosen)))
