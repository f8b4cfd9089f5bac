"""The encoders of the formats other than chats. `data/form.py` says what they store."""

import json
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from mixtune.config.objective import Format
from mixtune.data import form as forms
from mixtune.data.builder.encoder import Encoded, Encoder, Job, described
from mixtune.data.examples.messages import Messages
from mixtune.data.examples.plain import Exchange, Labelled
from mixtune.data.examples.preferences import Judged, Pair
from mixtune.data.examples.prompts import Asked
from mixtune.data.readers.chunks import BadRecord
from mixtune.data.store.rows import ranges
from mixtune.data.store.shards import count_targets
from mixtune.data.tokenizer import Tokenizer
from mixtune.data.tokenizer.engines import Engine


class Texts(Encoder):
    def encode_alike(self, run: list[str], check: int) -> Encoded:
        frame = self.job.form.frame
        encoded = self.texts(run, check, frame.start, frame.end)
        encoded.examples["targets"] = encoded.examples["length"] - 2
        return encoded


class Classes(Encoder):
    def encode_alike(self, run: list[Labelled], check: int) -> Encoded:
        frame = self.job.form.frame
        encoded = self.texts([item.text for item in run], check, frame.start, frame.end)
        encoded.examples["targets"] = encoded.examples["length"] > len(frame.start) + len(frame.end)
        encoded.examples["splittable"] = False
        encoded.labels = list(enumerate(item.label for item in run))
        encoded.tags = [forms.class_tag(item.label) for item in run]
        return encoded


class Exchanges(Encoder):
    def encode_alike(self, run: list[Exchange], check: int) -> Encoded:
        frame = self.job.form.frame
        prompts = self.texts([item.prompt for item in run], check, frame.start, frame.end)
        start, end = frame.reply or (frame.start, frame.end)
        replies = self.texts([item.reply for item in run], check, start, end, True)
        lengths = np.stack([prompts.examples["length"], replies.examples["length"]], 1).astype(np.int64)
        ignored = np.repeat(np.tile([True, False], len(run)), lengths.ravel())
        ids = np.empty(len(ignored), np.int64)
        ids[ignored], ids[~ignored] = prompts.ids, replies.ids
        hashes = [xxh3_64_intdigest(f"{item.prompt}\0{item.reply}".encode()) for item in run]
        examples = described(hashes, lengths.sum(1), ignored, False)
        return Encoded(ids, ignored, examples, sorted({*prompts.spelled, *replies.spelled}))


class Prompts(Encoder):
    def encode_alike(self, run: list[Asked], check: int) -> Encoded:
        encoded = self.chats([item.messages for item in run], check, as_prompts=True)
        encoded.examples["targets"] = 1  # Its reply, which is yet to be written.
        encoded.details = [vars(item) for item in run]
        return encoded


class Preferences(Encoder):
    def kind_of(self, example: Any) -> Any:
        return (Pair, type(example.chosen)) if isinstance(example, Pair) else type(example)

    def encode_alike(self, run: list[Any], check: int) -> Encoded:
        if isinstance(run[0], Pair):
            return self._pairs(run, check)
        if isinstance(run[0], Judged):
            encoded = self._one_each([item.messages for item in run], check)
            encoded.examples["hash"] = [_prompt_hash(item.messages) for item in run]
            return _with_verdicts(encoded, [item.is_good for item in run], 1)
        encoded = super().encode_alike(run, check)
        encoded.labels = [(number, forms.PLAIN) for number in range(len(run))]
        return encoded

    def _one_each(self, chats: list[Messages], check: int) -> Encoded:
        encoded = self.chats(chats, check)
        if len(encoded.examples) != len(chats):
            raise BadRecord(
                "has several replies to judge together, and the chat template shows an earlier reply "
                "otherwise than the last. Give the earlier ones weight 0.",
                "several replies",
            )
        return encoded

    def _pairs(self, run: list[Pair], check: int) -> Encoded:
        sides: list[Any] = [side for pair in run for side in (pair.chosen, pair.rejected)]
        if isinstance(sides[0], str):
            encoded = _mask_shared_prefix(super().encode_alike(sides, check))
        else:
            encoded = self._one_each(sides, check)
            encoded.examples["hash"] = np.repeat(np.array([_prompt_hash(x) for x in sides[::2]], "<u8"), 2)
        encoded.spelled = sorted({number // 2 for number in encoded.spelled})
        encoded.noted = sorted({(number // 2, note) for number, note in encoded.noted})
        if self.job.form.format is Format.VERDICTS:
            return _with_verdicts(encoded, [True, False] * len(run), 2)
        chosen, rejected = encoded.examples[::2].copy(), encoded.examples[1::2]
        encoded.tags = chosen["length"].tolist()  # Where the rejected side starts.
        chosen["length"] += rejected["length"]
        both_trained = np.minimum(chosen["targets"], rejected["targets"]) > 0
        chosen["targets"] = (chosen["targets"] + rejected["targets"]) * both_trained
        encoded.examples, encoded.counts = chosen, 1
        encoded.labels = [(number, forms.PAIR) for number in range(len(run))]
        return encoded


def encoder_for(job: Job, tokenizer: Tokenizer, engine: Engine) -> Encoder:
    own = {Format.TEXTS: Texts, Format.EXCHANGES: Exchanges, Format.CLASSES: Classes, Format.PROMPTS: Prompts}
    kind = job.form.format
    return (Preferences if kind.has_preferences else own.get(kind, Encoder))(job, tokenizer, engine)


def _with_verdicts(encoded: Encoded, good: list[bool], per_record: int) -> Encoded:
    encoded.counts = per_record
    encoded.tags = [forms.DESIRABLE if ok else forms.UNDESIRABLE for ok in good]
    encoded.labels = [(at // per_record, forms.GOOD if ok else forms.BAD) for at, ok in enumerate(good)]
    return encoded


def _prompt_hash(messages: Messages) -> int:
    """Replies to one prompt are held out together."""
    turns = enumerate(messages)
    trained = (at for at, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0)
    return xxh3_64_intdigest(json.dumps(messages[: next(trained)], sort_keys=True, default=str).encode())


def _mask_shared_prefix(encoded: Encoded) -> Encoded:
    """For texts in pairs, the tokens that both begin with are the prompt."""
    lengths = encoded.examples["length"].astype(np.int64)
    starts, shared = np.cumsum(lengths) - lengths, np.empty_like(lengths)
    for at in range(0, len(lengths), 2):
        most = int(lengths[at : at + 2].min()) - 1
        first, second = (encoded.ids[start : start + most] for start in starts[at : at + 2])
        shared[at : at + 2] = np.append(first == second, False).argmin()
        encoded.examples["hash"][at : at + 2] = xxh3_64_intdigest(first[: shared[at]].astype("<i8").tobytes())
    encoded.ignored[ranges(starts, shared)] = True
    encoded.examples["targets"] = count_targets(encoded.ignored, starts, lengths)
    encoded.examples["splittable"] = False
    return encoded
