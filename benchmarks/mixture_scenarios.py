"""The fine-tuning problems on which ways of choosing a mixture are compared, cut from public data.

A target has three parts that share no example: training examples, a holdout that a method may use, and test
examples. The test examples are a source of their own, `<target>_test`, which has weight 0 and which no
method steers by.
"""

import csv
import dataclasses
import json
import random
import string
from pathlib import Path

import yaml

Record = dict[str, str]
_SHORT = 330  # Characters of a prompt and its reply that nearly always fit one row.
_MOST = 1200  # Examples of a source that is no target.
JUNK = ("noise", "salad", "mismatched")
_GPT2 = ("model.name=distilbert/distilgpt2", "train.lr=1e-4")
_PAIRS = ("train.seq_len=128", "train.packing=false")


@dataclasses.dataclass
class Scenario:
    targets: dict[str, tuple[int, int, int]]  # Examples to train on, to hold out and to test on.
    others: tuple[str, ...] = ()
    steps: int = 48
    overrides: tuple[str, ...] = (*_GPT2, "train.seq_len=64")


SCENARIOS = {
    "reviews": Scenario({"phones": (90, 60, 130)}, ("films", "plays", "sums", "facts", "salad", "noise")),
    "two_targets": Scenario(
        {"sorting": (10, 12, 24), "maths": (1000, 6, 10)},
        ("trivia", "films", "plays", "mismatched", "noise"),
        40,
        (*_GPT2, *_PAIRS),
    ),
    "language": Scenario({"spanish": (12, 8, 24)}, ("law", "russian", "films", "plays", "facts", "noise")),
    "all": Scenario(
        {
            "phones": (40, 16, 36),
            "films": (800, 12, 24),
            "spanish": (8, 4, 8),
            "plays": (1200, 6, 12),
            "sums": (1000, 3, 6),
            "facts": (1000, 8, 16),
        },
        steps=32,
    ),
    # No design was tried on this one.
    "untouched": Scenario(
        {"assistant": (10, 12, 24)},
        ("trivia", "maths", "films", "mismatched", "noise"),
        32,
        ("model=smollm2_135m", "adapter=lora", "train.lr=1e-3", *_PAIRS),
    ),
}


def _texts(lines: list[str]) -> list[Record]:
    return [{"text": line} for line in lines]


def _pairs(pairs: list[tuple[str, str]]) -> list[Record]:
    return [{"prompt": ask, "response": reply} for ask, reply in pairs if len(ask + reply) < _SHORT]


def _pools(data: Path) -> dict[str, list[Record]]:
    def reviews(name: str) -> list[str]:
        with (data / name).open(encoding="cp1252", newline="") as file:
            return [row[0].strip('" ') for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]

    def declaration(language: str) -> list[Record]:
        return _texts((data / f"udhr/{language}.txt").read_text().splitlines())

    def dolly(category: str) -> list[Record]:
        records = json.loads((data / "dolly_train.json").read_text())
        wanted = [each for each in records if each["category"] == category and not each["context"]]
        return _pairs([(each["instruction"], each["response"]) for each in wanted])

    maths = [json.loads(line) for line in (data / "gsm8k_train.jsonl").read_text().splitlines()]
    chats = [each["conversations"] for each in json.loads((data / "chat_sharegpt_tools.json").read_text())]
    pools = {
        "phones": _texts(reviews("amazon_cells_labelled.txt")),
        "films": _texts(reviews("imdb_labelled.txt")),
        "plays": _texts((data / "tiny_shakespeare.txt").read_text().split("\n\n")),
        "spanish": declaration("spa"),
        "law": declaration("eng"),
        "russian": declaration("rus"),
        "maths": _pairs([(each["question"], each["answer"]) for each in maths]),
        "trivia": dolly("open_qa"),
        "sorting": dolly("classification"),
        "assistant": _pairs([(turns[0]["value"], turns[1]["value"]) for turns in chats]),
    }
    for text, pairs in {"sums": "maths", "facts": "trivia"}.items():
        pools[text] = _texts([" ".join(each.values()) for each in pools[pairs]])
    draw = random.Random(0)
    words = " ".join(each["text"] for each in pools["films"]).split()
    letters = string.ascii_letters + string.digits + "   "
    pools["salad"] = _texts([" ".join(draw.choices(words, k=draw.randint(5, 20))) for _ in range(_MOST)])
    pools["noise"] = _texts(["".join(draw.choices(letters, k=draw.randint(20, 80))) for _ in range(_MOST)])
    pools["mismatched"] = [
        each | {"response": " ".join(draw.choices(words, k=draw.randint(5, 30)))} for each in pools["trivia"]
    ]
    for name, pool in pools.items():
        # By its first field, so that no prompt is both trained on and tested.
        pools[name] = list({next(iter(each.values())): each for each in pool}.values())
        random.Random(name).shuffle(pools[name])
    return pools


def write(name: str, data: Path, folder: Path) -> None:
    """Write the scenario's files, and the mixtures `<name>` and `<name>_tested` into `folder/mixture`."""
    scenario, pools = SCENARIOS[name], _pools(data)
    (folder / "mixture").mkdir(parents=True, exist_ok=True)

    def file(part: str, records: list[Record]) -> str:
        path = folder / f"{name}.{part}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(path)

    def source(part: str, records: list[Record]) -> dict[str, object]:
        return {"path": file(part, records)} | {field: f"{{{field}}}" for field in records[0]}

    sources, tested_too = {}, {}
    for target, (trained, held, tested) in scenario.targets.items():
        pool = pools[target]
        assert trained + held + tested <= len(pool), (target, len(pool))
        tested_too[f"{target}_test"] = source(f"{target}_test", pool[:tested]) | {"weight": 0, "holdout": 0}
        sources[target] = source(target, pool[tested + held :][:trained])
        sources[target]["eval_path"] = file(f"{target}_holdout", pool[tested:][:held])
        # Only the search reads the holdout, so the other runs are spared most of it.
        tested_too[target] = sources[target] | {"eval_path": file(f"{target}_one", pool[tested:][:1])}
    sources |= {other: source(other, pools[other][:_MOST]) | {"holdout": 0} for other in scenario.others}
    for mixture, chosen in ((name, sources), (f"{name}_tested", sources | tested_too)):
        (folder / f"mixture/{mixture}.yaml").write_text(yaml.safe_dump({"sources": chosen}, sort_keys=False))
