"""Generated records for the objectives other than causal, with the ids that the reference trains on."""

import json
import random
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from gpucheck.shapes import CLASSES, END, IGNORED, Example, words


class Made(NamedTuple):
    record: dict[str, Any]  # For mixtune.
    examples: list[Example]  # The same for stock transformers: one example, or the two sides of a pair.
    faulty: list[Example]  # Those, if they saw what lies beside them.


Draw = Callable[[], list[int]]


def text(ids: list[int]) -> str:
    return " ".join(f"w{id}" for id in ids)


BARE_TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}<end>{% endif %}{% endfor %}"
)


def reward(completion_ids: list[list[int]], ids: list[list[int]], log: str, **_: Any) -> list[int]:
    """Any number will do. It writes the group down for the reference."""
    rewards = [sum(reply) % 97 for reply in completion_ids]
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards) + 1e-4
    group = [
        {"prompt": ids[0], "reply": reply, "advantage": (value - mean) / spread}
        for reply, value in zip(completion_ids, rewards, strict=True)
    ]
    with open(log, "a") as file:
        file.write(json.dumps(group) + "\n")
    return rewards


def _framed(ids: list[int]) -> list[int]:
    return [END, *ids, END]


def _pair(draw: Draw, index: int) -> Made:
    def side(context: list[int], reply: list[int]) -> Example:
        return {"input_ids": [*context, *reply, END], "labels": [IGNORED] * len(context) + [*reply, END]}

    prompt, chosen, rejected = draw(), draw(), draw()
    while rejected[0] == chosen[0]:  # It would be part of the prompt.
        rejected = draw()
    record = {"chosen": text(prompt + chosen), "rejected": text(prompt + rejected)}
    good = side(prompt, chosen)
    return Made(record, [good, side(prompt, rejected)], [good, side(prompt + chosen, rejected)])


def _read(record: dict[str, Any], ids: list[int], labels: list[int], neighbour: list[int]) -> Made:
    example = {"input_ids": _framed(ids), "labels": labels}
    return Made(record, [example], [example | {"input_ids": _framed(ids) + neighbour}])


def _text(draw: Draw, index: int) -> Made:
    """`with_masks` gives it labels."""
    return _read({"text": text(ids := draw())}, ids, [], draw())


def _exchange(draw: Draw, index: int) -> Made:
    prompt, reply = draw(), draw()
    return _read({"prompt": text(prompt), "completion": text(reply)}, prompt, _framed(reply), draw())


def _labelled(draw: Draw, index: int) -> Made:
    ids, label = draw(), index % 3 // 2
    return _read({"text": text(ids), "label": CLASSES[label]}, ids, [label], draw())


_MAKERS = {"dpo": _pair, "kto": _pair, "masked": _text, "seq2seq": _exchange, "classify": _labelled}


def make(kind: str, count: int, longest: int, architecture: dict[str, Any]) -> list[Made]:
    """Each part of a record has up to `longest` words."""
    dice = random.Random(0)

    def draw() -> list[int]:
        return words(dice, dice.randint(longest // 4, longest), architecture)

    return [_MAKERS[kind](draw, index) for index in range(count)]


def masks(texts: list[list[int]], vocabulary: int) -> list[Example]:
    """The texts as mixtune hides them in the first row of a run's first step. The tests check its recipe."""
    import numpy as np
    import torch

    from mixtune.data.form import Frame
    from mixtune.launch.world import World
    from mixtune.mixing.batches import Batch
    from mixtune.objectives.base import Setup
    from mixtune.objectives.masked import loss as masked

    setup = Setup(frame=Frame((END,), (END,), 0, (0, END), END))
    splitter = masked.MaskingSplitter(World(), True, 1, None, None, setup, vocabulary)
    examples = []
    for ids in map(np.array, texts):
        one = np.ones(1, np.int64)
        made = splitter.split(Batch(ids, ids >= 0, one * len(ids), one, one * 0, step=1))[0]
        labels = torch.full([len(ids)], IGNORED).index_put_((made.predictors,), made.targets)
        examples.append({"input_ids": made.input_ids[0].tolist(), "labels": labels.tolist()})
    return examples


def with_masks(made: Made, hidden: Example) -> Made:
    neighbour = made.faulty[0]["input_ids"][len(hidden["input_ids"]) :]
    beside = {"input_ids": neighbour, "labels": [IGNORED] * len(neighbour)}
    return Made(made.record, [hidden], [{name: hidden[name] + beside[name] for name in hidden}])
