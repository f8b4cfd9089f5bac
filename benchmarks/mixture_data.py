"""Pools of records for the mixture benchmark, cut from public data, and ways to spoil them."""

import codecs
import csv
import functools
import json
import random
import string
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

Record = dict[str, str]
Records = list[Record]
LANGUAGES = ("eng", "spa", "rus", "arb", "cmn_hans", "hin", "jpn", "tha")
_SHORT = 330  # Characters of a prompt and its reply that nearly always fit one row.
_OPINIONS = ("negative", "positive")


def _texts(lines: list[str]) -> Records:
    return [{"text": line} for line in lines]


def _pairs(pairs: list[tuple[str, str]]) -> Records:
    return [{"prompt": ask, "response": reply} for ask, reply in pairs if len(ask + reply) < _SHORT]


@functools.cache
def pools(data: Path) -> dict[str, Records]:
    found: dict[str, Records] = defaultdict(list)
    for name, file in {"phone": "amazon_cells_labelled.txt", "film": "imdb_labelled.txt"}.items():
        with (data / file).open(encoding="cp1252", newline="") as lines:
            rows = list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
        reviews = [(row[0].strip('" '), _OPINIONS[int(row[-1].strip('" '))]) for row in rows]
        found[f"{name}s"] = _texts([text for text, _ in reviews])
        found[f"{name}_opinions"] = _pairs([(f"Review: {text}\nOpinion:", word) for text, word in reviews])
    for each in json.loads((data / "dolly_train.json").read_text()):
        ask, reply, kind = each["instruction"], each["response"], each["category"]
        found[kind] += _texts([f"{ask} {reply}"[:_SHORT]])
        found["requests"] += [{"text": ask, "label": kind}] * (len(ask) < _SHORT and kind != "brainstorming")
        if not each["context"]:
            pair = _pairs([(ask, reply)])
            found["trivia"] += pair * (kind == "open_qa")
            found["sorting"] += pair * (kind == "classification")
            found["questions"] += pair * (kind != "classification")
    maths = [json.loads(line) for line in (data / "gsm8k_train.jsonl").read_text().splitlines()]
    chats = [each["conversations"] for each in json.loads((data / "chat_sharegpt_tools.json").read_text())]
    found["maths"] = _pairs([(each["question"], each["answer"]) for each in maths])
    found["assistant"] = _pairs([(turns[0]["value"], turns[1]["value"]) for turns in chats])
    found["plays"] = _texts((data / "tiny_shakespeare.txt").read_text().split("\n\n"))
    for language in LANGUAGES:
        found[language] = _texts((data / f"udhr/{language}.txt").read_text().splitlines())
    for text, pairs in {"sums": "maths", "facts": "trivia"}.items():
        found[text] = _texts([" ".join(each.values()) for each in found[pairs]])
    draw, letters = random.Random(0), string.ascii_letters + string.digits + "   "
    found["noise"] = _texts(["".join(draw.choices(letters, k=draw.randint(20, 80))) for _ in range(1200)])
    for name, pool in found.items():
        # By its first field, so that no prompt is both trained on and tested.
        found[name] = list({next(iter(each.values())): each for each in pool}.values())
        random.Random(name).shuffle(found[name])
    return dict(found)


def _answering(records: Records, answers: list[str]) -> Records:
    return [each | {list(each)[-1]: answer} for each, answer in zip(records, answers, strict=True)]


def _answers(records: Records) -> list[str]:
    return [list(each.values())[-1] for each in records]


def _inverted(records: Records) -> Records:
    """Each label becomes the next one."""
    labels = sorted(set(_answers(records)))
    return _answering(records, [labels[labels.index(label) - 1] for label in _answers(records)])


def _swapped(records: Records) -> Records:
    """Each record gets another's reply."""
    return _answering(records, _answers(records[1:] + records[:1]))


def _salad(records: Records) -> Records:
    """The words of all, dealt out again."""
    draw, words = random.Random(0), " ".join(_answers(records)).split()
    return _answering(records, [" ".join(draw.choices(words, k=len(x.split()))) for x in _answers(records)])


def _sloppy(records: Records) -> Records:
    """Two in five get another's reply."""
    return [
        (right, wrong)[at % 5 < 2]
        for at, (right, wrong) in enumerate(zip(records, _swapped(records), strict=True))
    ]


def _cipher(records: Records) -> Records:
    """A language that no model knows."""
    return _answering(records, [codecs.encode(text, "rot13") for text in _answers(records)])


CHANGES: dict[str, Callable[[Records], Records]] = {
    "inverted": _inverted,
    "swapped": _swapped,
    "salad": _salad,
    "sloppy": _sloppy,
    "cipher": _cipher,
}
