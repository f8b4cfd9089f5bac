"""A worker's job: from a chunk of records to a shard of tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from mixtune.config.objective import Format
from mixtune.config.sources import Source
from mixtune.data.chat.jinja import to_json
from mixtune.data.examples.messages import Messages
from mixtune.data.examples.reading import Reader, Remarks
from mixtune.data.examples.shapes import NOT_TEXT, Sampled, Tokens
from mixtune.data.form import Form
from mixtune.data.readers.chunks import BadRecord, Chunk
from mixtune.data.readers.streams import describe
from mixtune.data.store.shards import EXAMPLE, Shard, count_targets, example_dtype, token_dtype
from mixtune.data.tokenizer import Tokenizer
from mixtune.data.tokenizer.engines import Engine, FastEngine

# Characters of each chunk on which the fast engine is compared with the reference.
_FIRST_CHECK, _LATER_CHECK = 32768, 1024


@dataclass(frozen=True)
class Job:
    source: Source
    where: str
    fast: bool
    form: Form


@dataclass
class Encoded:
    """A run of records. Lists name a record by its number in the run."""

    ids: np.ndarray
    ignored: np.ndarray
    examples: np.ndarray
    spelled: list[int] = field(default_factory=list)
    noted: list[tuple[int, str]] = field(default_factory=list)
    counts: list[int] | int = 1  # How many examples each record gave.
    labels: list[tuple[int, str]] = field(default_factory=list)
    tags: list[int] | int = 0  # Of each example.
    details: list[dict[str, Any]] = field(default_factory=list)  # Of each prompt.


class Encoder:
    """For `Format.CHATS`."""

    def __init__(self, job: Job, tokenizer: Tokenizer, engine: Engine) -> None:
        self.job, self._tokenizer, self._engine = job, tokenizer, engine
        self._reader = Reader(job.source, job.where, job.form.format)
        self._control = job.source.special_tokens == "control"
        self._control |= job.form.format is Format.CLASSES and tokenizer.joins_pair(job.source.text)
        self._dtype = token_dtype(tokenizer.id_limit)

    def kind_of(self, example: Any) -> Any:
        """Examples of one kind are encoded together."""
        return type(example)

    def encode_alike(self, run: list[Any], check: int) -> Encoded:
        if isinstance(run[0], str):
            return self.texts(run, check, self._tokenizer.description.start_ids, [self._tokenizer.eos_id])
        return self.chats(run, check) if isinstance(run[0], list) else self._ready(run)

    def _empty(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        examples = np.empty(0, example_dtype(self.job.form.is_tagged))
        return np.empty(0, self._dtype), np.empty(0, bool), examples, np.empty(0, np.int64)

    def first_problem(self, chunk: Chunk) -> str | None:
        """Why the chunk's first record is no example, without tokenizing."""
        self._reader.examples(chunk, remarks := Remarks())
        return next((message for position, message in remarks.broken if position == 0), None)

    def encode(self, chunk: Chunk) -> Shard:
        shard, parts = Shard(*self._empty()), [self._empty()]
        positions, examples = self._reader.examples(chunk, shard)
        first = 0
        for _, group in groupby(examples, self.kind_of):
            run = list(group)
            parts += self._encode_run(run, positions[first : first + len(run)], chunk, shard)
            first += len(run)
        columns = zip(*parts, strict=True)
        shard.tokens, shard.ignored, shard.examples, shard.positions = map(np.concatenate, columns)
        if not (usable := shard.examples["targets"] > 0).all():
            unusable = shard.positions[~usable].tolist()
            shard.dropped += [(position, "no token to train on") for position in unusable]
            kept = np.repeat(usable, shard.examples["length"])
            shard.tokens, shard.ignored = shard.tokens[kept], shard.ignored[kept]
            shard.examples, shard.positions = shard.examples[usable], shard.positions[usable]
        shard.examples["start"] = np.cumsum(shard.examples["length"]) - shard.examples["length"]
        return shard

    def _encode_run(self, run: list[Any], positions: Any, chunk: Chunk, shard: Shard) -> list[Any]:
        """Examples of one kind, encoded together; if that fails, in halves, to find the record at fault."""
        check = _LATER_CHECK if chunk.start else _FIRST_CHECK
        try:
            encoded = self.encode_alike(run, check)
            ids = encoded.ids
            if ids.size and (ids.max() >= self._tokenizer.id_limit or ids.min() < 0):
                wrong = ids.min() if ids.min() < 0 else ids.max()
                raise BadRecord(
                    f"has the token id {wrong}, outside the vocabulary of {self._tokenizer.vocab_size}. "
                    "Use the tokenizer that made these ids.",
                    "id outside the vocabulary",
                )
        except (BadRecord, UnicodeEncodeError) as error:
            if len(run) == 1:
                error = error if isinstance(error, BadRecord) else BadRecord(NOT_TEXT, "invalid text")
                shard.add_broken(error, positions[0], chunk)
                return []
            half = len(run) // 2
            parts = self._encode_run(run[:half], positions[:half], chunk, shard)
            if self.job.source.on_error == "skip" or not shard.broken or shard.broken[0][0] > positions[half]:
                parts += self._encode_run(run[half:], positions[half:], chunk, shard)
            return parts
        shard.spelled += [positions[number] for number in encoded.spelled]
        shard.noted += [(positions[number], note) for number, note in encoded.noted]
        shard.labels += [(positions[number], label) for number, label in encoded.labels]
        for position, details in zip(positions, encoded.details, strict=False):
            line = json.dumps({"record": chunk.start + position, **details}, default=str)
            shard.details[position] = line.encode() + b"\n"
        examples = encoded.examples
        if self.job.form.is_tagged:
            examples = np.empty(len(examples), example_dtype(True))
            examples[list(EXAMPLE.names or ())], examples["tag"] = encoded.examples, encoded.tags
        origins = np.repeat(np.array(positions, np.int64), encoded.counts)
        return [(ids.astype(self._dtype), encoded.ignored, examples, origins)]

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except MemoryError:
            raise
        except Exception as error:
            raise BadRecord(f"made the tokenizer fail with {describe(error)}", "tokenizer failed") from None

    def texts(
        self,
        texts: list[str],
        check: int,
        start: Sequence[int],
        end: Sequence[int],
        are_targets: bool = False,
    ) -> Encoded:
        """Each between the tokens `start` and `end`."""
        tokenizer, spelled = self._tokenizer, []
        engine = tokenizer.target_engine if are_targets and not self.job.fast else self._engine
        examples = np.empty(len(texts), EXAMPLE)
        examples["hash"] = np.fromiter(map(xxh3_64_intdigest, map(str.encode, texts)), np.uint64, len(texts))
        if self._control:
            names = {id: text for text, id in tokenizer.description.specials.items()}
            first, last = tokenizer.decode(start), "".join(names.get(id, "") for id in end)
            texts = [text.removeprefix(first).removesuffix(last) for text in texts]
        elif tokenizer.spells_special("\n".join(texts)):
            spelled = [number for number, text in enumerate(texts) if tokenizer.specials.search(text)]
        body, lengths = self._call(engine.encode, texts, self._control)
        if isinstance(self._engine, FastEngine):
            self._engine.cross_check(texts, self._control, check)
        lengths = lengths + len(start) + len(end)
        ends = np.cumsum(lengths)
        ids, is_body = np.empty(ends[-1], body.dtype), np.ones(ends[-1], bool)
        for firsts, added in ((ends - len(end), end), (ends - lengths, start)):
            for offset, id in enumerate(added):
                ids[firsts + offset], is_body[firsts + offset] = id, False
        ids[is_body] = body
        examples["length"], examples["targets"], examples["splittable"] = lengths, lengths - 1, True
        return Encoded(ids, np.zeros(len(ids), bool), examples, spelled)

    def chats(self, chats: list[Messages], check: int, as_prompts: bool = False) -> Encoded:
        tokenizer = self._tokenizer
        hashes, conversations, trained, spelled, noted, counts = [], [], [], [], [], []
        for number, messages in enumerate(chats):
            content = "\0".join(
                [
                    turn["role"] + "\0" + turn["content"]
                    if len(turn) == 2
                    else json.dumps(turn, ensure_ascii=False, sort_keys=True, default=str)
                    for turn in messages
                ]
            )
            # The samples for one prompt are held out together.
            digest = xxh3_64_intdigest(
                (to_json(messages[:-1]) if type(messages) is Sampled else content).encode()
            )
            guard = not self._control and tokenizer.spells_special(content)
            if guard and tokenizer.spells_special(to_json(tokenizer.lift_reasoning(messages))):
                spelled.append(number)
            rendered = tokenizer.split(messages, guard, as_prompts)
            # A conversation's examples share its hash, so that they are held out together.
            for parts, flags in zip(rendered.examples, rendered.trained, strict=True):
                hashes.append(digest)
                conversations.append(parts)
                trained += flags
            counts.append(len(rendered.examples))
            noted += [(number, note) for note in rendered.notes]
        ids, sizes = self._call(tokenizer.encode_parts, conversations, self._engine)
        if isinstance(self._engine, FastEngine):
            self._engine.cross_check([part for parts in conversations for part in parts], True, check)
        firsts = np.cumsum([0, *map(len, conversations[:-1])])
        ignored = np.repeat(~np.array(trained), sizes)
        examples = described(hashes, np.add.reduceat(sizes, firsts), ignored, False)
        return Encoded(ids, ignored, examples, spelled, noted, counts)

    def _ready(self, run: list[Tokens]) -> Encoded:
        masks = [np.zeros(len(item.ids), bool) if item.ignored is None else item.ignored for item in run]
        hashes = [xxh3_64_intdigest(item.ids.astype("<i8").tobytes()) for item in run]
        lengths, ignored = np.array([len(item.ids) for item in run]), np.concatenate(masks)
        examples = described(hashes, lengths, ignored, [item.ignored is None for item in run])
        return Encoded(np.concatenate([item.ids for item in run]), ignored, examples)


def described(hashes: list[int], lengths: np.ndarray, ignored: np.ndarray, splittable: Any) -> np.ndarray:
    examples = np.empty(len(hashes), EXAMPLE)
    examples["hash"] = np.array(hashes, np.uint64)
    examples["length"], examples["splittable"] = lengths, splittable
    examples["targets"] = count_targets(ignored, np.cumsum(lengths) - lengths, lengths)
    return examples
