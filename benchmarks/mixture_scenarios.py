"""The fine-tuning problems on which ways of choosing a mixture are compared.

A source is named after its pool and what is done to it, as in `films-salad`. No two share a record. A target
has training examples, a holdout, and test examples. The last are a source of their own, `<target>_test`,
which has weight 0 and which no method steers by.
"""

import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any

import mixture_data
import yaml
from mixture_data import CHANGES, LANGUAGES, Records

_HELD_OUT = 4
_CHOOSING = 200  # Records of `inference.data`.
_PAIRS = ("train.seq_len=128", "train.packing=false")
_PYTHIA_14 = ("model.name=EleutherAI/pythia-14m", "train.lr=1e-4", "train.precision=fp32")
_PYTHIA_31 = ("model.name=EleutherAI/pythia-31m", "train.lr=5e-5", "train.precision=fp32")
_GPT2 = ("model.name=distilbert/distilgpt2", "train.lr=1e-4", "train.precision=bf16")
_MINI = ("model.name=sentence-transformers/all-MiniLM-L6-v2", "train.lr=1e-4", "train.precision=fp32")
_DOLLY = ("open_qa", "general_qa", "classification", "closed_qa", "brainstorming", "information_extraction")
_TEXTS = (*_PYTHIA_14, "train.seq_len=32")


@dataclasses.dataclass
class Scenario:
    targets: dict[str, tuple[int, int]]  # Examples to train on, and to test on.
    helpers: dict[str, int]  # What an expert would train on beside them. Only the grid knows.
    others: dict[str, int]
    overrides: tuple[str, ...]
    grid: tuple[float, ...]  # Shares for the targets.
    steps: int = 300
    metric: str = "eval/loss"
    kept: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)  # Must not get worse.

    @property
    def harmful(self) -> list[str]:
        return [name for name in self.others if name.endswith(("noise", "inverted", "swapped", "salad"))]


SCENARIOS = {
    "labels": Scenario(
        {"phone_opinions": (40, 400)},
        {"film_opinions": 450},
        {"film_opinions-inverted": 450, "phone_opinions-swapped": 300, "trivia": 300},
        (*_GPT2, *_PAIRS, "inference.max_new_tokens=4"),
        (0.05, 0.15, 0.4),
        metric="predictions/accuracy",
    ),
    "replies": Scenario(
        {"maths": (60, 150)},
        {"maths-more": 500},
        {"maths-swapped": 500, "questions": 500, "noise": 500},
        (*_PYTHIA_14, *_PAIRS),
        (0.05, 0.15, 0.3),
    ),
    "many": Scenario(
        {"phones": (150, 400)},
        {"films": 580, "creative_writing": 100},
        dict.fromkeys(("plays", "sums", "noise", "films-salad", "phones-salad", "plays-cipher"), 400)
        | dict.fromkeys(_DOLLY, 300)
        | dict.fromkeys(LANGUAGES, 50),
        _TEXTS,
        (0.1, 0.2, 0.35),
    ),
    "hard": Scenario(
        {"phones-cipher": (60, 200)},
        {"films-cipher": 900},
        {"phones": 600, "plays": 900, "facts": 600, "noise": 900},
        _TEXTS,
        (0.1, 0.2, 0.35),
    ),
    "large": Scenario(
        {"requests-sloppy": (2400, 600)},
        {"requests": 400},
        {"requests-inverted": 400, "requests-swapped": 300},
        (*_MINI, "objective=classify", *_PAIRS),
        (0.1, 0.35, 0.7),
        metric="eval/accuracy",
    ),
    "two_targets": Scenario(
        {"sorting": (30, 100), "maths": (1180, 60)},
        {"questions": 800},
        {"trivia-salad": 400, "films": 800, "plays": 800, "noise": 800},
        (*_PYTHIA_14, *_PAIRS),
        (0.6, 0.8, 0.9),
    ),
    "keep": Scenario(
        {"plays": (6000, 100)},
        {},
        {"noise": 800},
        (*_TEXTS, "train.lr=2e-5"),
        (0.6, 0.8, 0.9),
        kept={"open_qa": (700, 150)},
    ),
    "short": Scenario(
        {"phones": (90, 130)},
        {"films": 500},
        dict.fromkeys(("plays", "sums", "facts", "films-salad", "noise"), 450),
        (*_GPT2, "train.seq_len=64"),
        (0.2, 0.3, 0.45),
        steps=48,
    ),
    # No design was tried on these two.
    "untouched_questions": Scenario(
        {"trivia": (50, 200)},
        {"questions": 400},
        {"questions-swapped": 400, "sorting": 200, "maths": 400, "films": 400, "sorting-salad": 100},
        (*_PYTHIA_31, *_PAIRS),
        (0.05, 0.12, 0.25),
    ),
    "untouched_films": Scenario(
        {"film_opinions": (32, 600)},
        {"phone_opinions": 480},
        {"phone_opinions-inverted": 480, "film_opinions-swapped": 300},
        ("model.name=google-t5/t5-small", "objective=seq2seq", "adapter=lora", "train.lr=2e-3", *_PAIRS),
        (0.05, 0.12, 0.3),
    ),
}


class Dealer:
    """Writes sources that share no record, even if their pools do."""

    def __init__(self, data: Path, folder: Path) -> None:
        self._pools, self._folder = mixture_data.pools(data), folder
        self._taken: Counter[str] = Counter()
        self._seen: set[str] = set()

    def records(self, name: str, count: int, clean: bool = False) -> Records:
        pool, _, change = name.partition("-")
        records = []
        for record in self._pools[pool][self._taken[pool] :]:
            if len(records) < count:
                self._taken[pool] += 1
                records += [record] * ((first := next(iter(record.values()))) not in self._seen)
                self._seen.add(first)
        assert records, name
        return (
            CHANGES[change](records) if change in CHANGES and not (clean and change == "sloppy") else records
        )

    def file(self, part: str, records: Records) -> str:
        path = self._folder / f"{part}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(path)

    def source(self, part: str, records: Records) -> dict[str, Any]:
        fields = {field: field if field == "label" else f"{{{field}}}" for field in records[0]}
        return {"path": self.file(part, records), "holdout": 0} | fields


def write(name: str, data: Path, folder: Path) -> None:
    """Write the scenario's files, and the mixture `name` into `folder/mixture`."""
    scenario, sources, mixture = SCENARIOS[name], {}, {}
    for made in ("mixture", name):
        (folder / made).mkdir(parents=True, exist_ok=True)
    dealer = Dealer(data, folder / name)
    for target, (trained, tested) in (scenario.targets | scenario.kept).items():
        test = dealer.source(f"{target}_test", dealer.records(target, tested, clean=True))
        holdout = dealer.file(f"{target}_holdout", dealer.records(target, _HELD_OUT))
        sources[target] = dealer.source(target, dealer.records(target, trained))
        sources[target] |= {"holdout": None, "eval_path": holdout}
        if scenario.metric.startswith("predictions/"):
            path = dealer.file("choosing", dealer.records(target, _CHOOSING))
            mixture["score"] = {"path": path, "prompt": "{prompt}", "label": "response"}
        else:
            sources[f"{target}_test"] = test | {"weight": 0}
    for other, count in (scenario.helpers | scenario.others).items():
        sources[other] = dealer.source(other, dealer.records(other, count))
    (folder / f"mixture/{name}.yaml").write_text(
        yaml.safe_dump(mixture | {"sources": sources}, sort_keys=False)
    )
