"""The encoders of the formats other than chats. `data/form.py` says what they store."""

import json
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from mixtune.config.objective import Format
from mixtune.data import form as forms
from mixtune.data.builder.encoder import Encoded, Encoder, described
from mixtune.data.examples.messages import Messages
from mixtune.data.examples.plain import Exchange, ExchangeShaper, Labelled, LabelShaper, TextShaper
from mixtune.data.examples.preferences import Judged, Pair, PreferenceShaper
from mixtune.data.examples.shapes import Shaper
from mixtune.data.readers.chunks import BadRecord
from mixtune.data.store.rows import ranges
from mixtune.data.store.shards import count_targets


class Texts(Encoder):
    def shaper(self) -> Shaper:
        return TextShaper(self.job.source, self.job.where)

    def encode_alike(self, run: list[str], check: int) -> Encoded:
        frame = self.job.form.frame
        made = self.texts(run, check, frame.start, frame.end)
        made.examples["targets"] = made.examples["length"] - 2
        return made


class Classes(Encoder):
    takes_plain_text = False

    def shaper(self) -> Shaper:
        return LabelShaper(self.job.source, self.job.where)

    def encode_alike(self, run: list[Labelled], check: int) -> Encoded:
        frame = self.job.form.frame
        made = self.texts([each.text for each in run], check, frame.start, frame.end)
        made.examples["targets"] = made.examples["length"] > len(frame.start) + len(frame.end)
        made.examples["splittable"] = False
        made.labels = list(enumerate(each.label for each in run))
        made.tags = [forms.class_tag(each.label) for each in run]
        return made


class Exchanges(Encoder):
    takes_plain_text = False

    def shaper(self) -> Shaper:
        return ExchangeShaper(self.job.source, self.job.where)

    def encode_alike(self, run: list[Exchange], check: int) -> Encoded:
        frame = self.job.form.frame
        prompts = self.texts([each.prompt for each in run], check, frame.start, frame.end)
        replies = self.texts(
            [each.reply for each in run], check, *frame.reply or (frame.start, frame.end), True
        )
        lengths = np.stack([prompts.examples["length"], replies.examples["length"]], 1).astype(np.int64)
        ignored = np.repeat(np.tile([True, False], len(run)), lengths.ravel())
        ids = np.empty(len(ignored), np.int64)
        ids[ignored], ids[~ignored] = prompts.ids, replies.ids
        hashes = [xxh3_64_intdigest(f"{each.prompt}\0{each.reply}".encode()) for each in run]
        examples = described(hashes, lengths.sum(1), ignored, False)
        return Encoded(ids, ignored, examples, sorted({*prompts.spelled, *replies.spelled}))


class Preferences(Encoder):
    takes_plain_text = False

    def shaper(self) -> Shaper:
        return PreferenceShaper(self.job.source, self.job.where, self.job.form.format)

    def kind_of(self, example: Any) -> Any:
        return (Pair, type(example.chosen)) if isinstance(example, Pair) else type(example)

    def encode_alike(self, run: list[Any], check: int) -> Encoded:
        if isinstance(run[0], Pair):
            return self._pairs(run, check)
        if isinstance(run[0], Judged):
            made = self._one_each([each.messages for each in run], check)
            made.examples["hash"] = [_prompt_hash(each.messages) for each in run]
            return _with_verdicts(made, [each.is_good for each in run], 1)
        made = super().encode_alike(run, check)
        made.labels = [(number, forms.PLAIN) for number in range(len(run))]
        return made

    def _one_each(self, chats: list[Messages], check: int) -> Encoded:
        made = self.chats(chats, check)
        if len(made.examples) != len(chats):
            raise BadRecord(
                "has several replies to judge together, and the chat template shows an earlier reply "
                "otherwise than the last. Give the earlier ones weight 0.",
                "several replies",
            )
        return made

    def _pairs(self, run: list[Pair], check: int) -> Encoded:
        sides: list[Any] = [side for pair in run for side in (pair.chosen, pair.rejected)]
        if isinstance(sides[0], str):
            made = _past_shared_start(super().encode_alike(sides, check))
        else:
            made = self._one_each(sides, check)
            made.examples["hash"] = np.repeat(np.array([_prompt_hash(each) for each in sides[::2]], "<u8"), 2)
        made.spelled = sorted({number // 2 for number in made.spelled})
        made.noted = sorted({(number // 2, note) for number, note in made.noted})
        if self.job.form.format is Format.VERDICTS:
            return _with_verdicts(made, [True, False] * len(run), 2)
        chosen, rejected = made.examples[::2].copy(), made.examples[1::2]
        made.tags = chosen["length"].tolist()  # Where the rejected side starts.
        chosen["length"] += rejected["length"]
        chosen["targets"] = (chosen["targets"] + rejected["targets"]) * (
            np.minimum(chosen["targets"], rejected["targets"]) > 0
        )
        made.examples, made.counts = chosen, 1
        made.labels = [(number, forms.PAIR) for number in range(len(run))]
        return made


def _with_verdicts(made: Encoded, good: list[bool], per_record: int) -> Encoded:
    made.counts = per_record
    made.tags = [forms.DESIRABLE if each else forms.UNDESIRABLE for each in good]
    made.labels = [(at // per_record, forms.GOOD if each else forms.BAD) for at, each in enumerate(good)]
    return made


def _prompt_hash(messages: Messages) -> int:
    """Replies to one prompt are held out together."""
    trained = (
        at for at, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight") != 0
    )
    return xxh3_64_intdigest(json.dumps(messages[: next(trained)], sort_keys=True, default=str).encode())


def _past_shared_start(made: Encoded) -> Encoded:
    """For texts in pairs, the tokens that both begin with are the prompt."""
    lengths = made.examples["length"].astype(np.int64)
    starts, shared = np.cumsum(lengths) - lengths, np.empty_like(lengths)
    for at in range(0, len(lengths), 2):
        most = int(lengths[at : at + 2].min()) - 1
        first, second = (made.ids[start : start + most] for start in starts[at : at + 2])
        shared[at : at + 2] = np.append(first == second, False).argmin()
        made.examples["hash"][at : at + 2] = xxh3_64_intdigest(first[: shared[at]].astype("<i8").tobytes())
    made.ignored[ranges(starts, shared)] = True
    made.examples["targets"], made.examples["splittable"] = (
        count_targets(made.ignored, starts, lengths),
        False,
    )
    return made
