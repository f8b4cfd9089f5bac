"""The chosen settings against a small grid: python benchmarks/defaults.py [CASE ...] --results FILE

Each case is trained with no `train.` key, and at each point of a grid of rates and lengths. Every run is
scored on records that are neither trained on nor held out: by accuracy, or by the loss that stock
transformers gives the run's model/. The results file is added to, so the benchmark can be stopped and
continued.
"""

import argparse
import csv
import dataclasses
import itertools
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import DATA

from mixtune import console

Record = dict[str, Any]
SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
DISTILBERT, ROBERTA = "distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_TESTED = 600


def reviews(data: Path, file: str = "amazon_cells_labelled.txt") -> list[Record]:
    with (data / file).open(encoding="cp1252", newline="") as lines:
        rows = [row for row in csv.reader(lines, delimiter="\t") if len(row) == 2]
    return [{"text": text.strip(), "label": ["negative", "positive"][int(label)]} for text, label in rows]


def films(data: Path) -> list[Record]:
    return reviews(data, "imdb_labelled.txt")


def categories(data: Path) -> list[Record]:
    """Which of eight kinds of task an instruction of Dolly's is."""
    records = json.loads((data / "dolly_train.json").read_bytes())
    return [
        {"text": each["instruction"], "label": each["category"]}
        for each in records
        if len(each["instruction"]) < 150
    ]


def speeches(data: Path) -> list[Record]:
    paragraphs = (data / "tiny_shakespeare.txt").read_text().split("\n\n")
    return [{"text": text} for text in paragraphs if 30 < len(text) < 110]


def solutions(data: Path) -> list[Record]:
    records = map(json.loads, (data / "gsm8k_train.jsonl").read_text().splitlines())
    return [
        {"prompt": each["question"], "completion": re.sub("<<.*?>>", "", each["answer"])}
        for each in records
        if len(each["question"] + each["answer"]) < 330
    ]


def pairs(data: Path) -> list[Record]:
    """A review's right label is preferred to the wrong one."""
    other = {"negative": "positive", "positive": "negative"}
    return [
        {**each, "prompt": f"{each['text']}\nPositive or negative?"}
        | {"chosen": f"It is {each['label']}.", "rejected": f"It is {other[each['label']]}."}
        for each in reviews(data)
    ]


@dataclasses.dataclass(frozen=True)
class Case:
    records: Callable[[Path], list[Record]]
    rows: int
    model: str
    objective: str
    lora: bool
    # The grid.
    seq_len: int
    batch_size: int
    rates: tuple[float, ...]
    epochs: tuple[int, ...]


CASES = {
    "classify-100": Case(reviews, 100, DISTILBERT, "classify", False, 128, 1, (3e-5, 1e-4, 3e-4), (3, 10)),
    "classify-3000": Case(categories, 3000, MINILM, "classify", False, 128, 2, (5e-5, 1.5e-4, 5e-4), (3,)),
    "classify-300-lora": Case(reviews, 300, DISTILBERT, "classify", True, 128, 1, (1e-4, 3e-4, 1e-3), (2, 5)),
    "causal-100-lora": Case(reviews, 100, SMOL, "causal", True, 256, 1, (2e-4, 6e-4, 2e-3), (4,)),
    "causal-300": Case(reviews, 300, SMOL, "causal", False, 256, 2, (3e-5, 1e-4, 3e-4), (3,)),
    "text-300": Case(speeches, 300, DISTILGPT2, "causal", False, 128, 1, (3e-5, 1e-4, 3e-4), (1, 3)),
    "dpo-300": Case(pairs, 300, SMOL, "dpo", False, 256, 4, (5e-6, 2e-5, 6e-5), (2,)),
    # These were first run once the rules were fixed.
    "unseen-maths-lora": Case(solutions, 300, SMOL, "causal", True, 256, 3, (2e-4, 6e-4, 2e-3), (2,)),
    "unseen-films": Case(films, 300, ROBERTA, "classify", False, 128, 2, (1e-5, 3e-5, 1e-4), (4,)),
}


def _write(path: Path, records: list[Record]) -> Path:
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def _loss(folder: Path, records: list[Record]) -> float:
    """Of the texts or the replies, a token, with the end token."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    total = count = 0.0
    for record in records:
        if "prompt" in record:
            chat = [{"role": "user", "content": record["prompt"]}]
            given = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            wanted = tokenizer.encode(record["completion"] + tokenizer.eos_token)
        else:
            first, *wanted = tokenizer.encode(record["text"] + tokenizer.eos_token)
            given = [first]
        with torch.inference_mode():
            logits = model(torch.tensor([given + wanted[:-1]]), logits_to_keep=len(wanted)).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, torch.tensor(wanted), reduction="sum"))
        count += len(wanted)
    return total / count


def measure(case: Case, keys: list[str], data: Path, work: Path) -> Record:
    records = case.records(data)
    random.Random(0).shuffle(records)
    trained, tested = records[: case.rows], records[case.rows :][:_TESTED]
    source, folder = "mixture.sources.data", work / "run"
    words = ["mixture=file", f"{source}.path={_write(work / 'train.jsonl', trained)}", *keys]
    words += [f"model.name={case.model}", f"objective={case.objective}", "tracking=none"]
    words += [f"adapter={'lora' if case.lora else 'none'}", f"hydra.run.dir={folder}"]
    if labelled := "label" in tested[0]:
        words += [f"inference.data.path={_write(work / 'test.jsonl', tested)}", "inference.data.label=label"]
        words += ["inference.baseline=false"]
        if case.objective == "dpo":
            words += ["inference.data.prompt={prompt}", f"{source}.prompt={{prompt}}"]
            words += [f"{source}.chosen={{chosen}}", f"{source}.rejected={{rejected}}"]
            words += ["inference.data.label=chosen", "inference.choices=[It is negative.,It is positive.]"]
        elif case.objective != "classify":
            words += ["inference.data.prompt={text}", f"{source}.prompt={{text}}"]
            words += [f"{source}.response={{label}}", "inference.max_new_tokens=12"]
    shutil.rmtree(folder, ignore_errors=True)
    started = time.monotonic()
    with (work / "log.txt").open("w") as log:
        if subprocess.run([sys.executable, "-m", "mixtune", *words], stdout=log, stderr=log).returncode:
            sys.exit((work / "log.txt").read_text())
    summary, plan = (json.loads((folder / name).read_bytes()) for name in ("summary.json", "plan.json"))
    history = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    result = {
        "seconds": round(time.monotonic() - started),
        "steps": plan["steps"],
        "step": summary["metrics"]["step"],
        "settings": {key: each["value"] for key, each in plan.get("settings", {}).items()},
        "held_out": {each["step"]: round(each["eval/loss"], 4) for each in history if "eval/loss" in each},
    }
    if labelled:
        return result | {"accuracy": summary["metrics"]["predictions/accuracy"]}
    return result | {"loss": _loss(folder / "model", tested[:200])}


def grid(case: Case) -> list[list[str]]:
    fixed = [f"train.seq_len={case.seq_len}", f"train.batch_size={case.batch_size}", "train.eval_every=0"]
    fixed.append("mixture.sources.data.holdout=0")  # So the grid has more rows to train on.
    points = itertools.product(case.rates, case.epochs)
    return [[*fixed, f"train.lr={lr:g}", f"train.epochs={epochs}"] for lr, epochs in points]


def _read(results: Path) -> list[Record]:
    return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def show(results: list[Record]) -> None:
    rows = []
    for name in CASES:
        own = [each for each in results if each["case"] == name]
        chosen, by_hand = ([each for each in own if bool(each["keys"]) == given] for given in (False, True))
        if chosen and by_hand:
            by, form, best = ("loss", ".3f", min) if "loss" in own[0] else ("accuracy", ".1%", max)
            winner = best(by_hand, key=lambda each: each[by])
            scores = [each[by] for each in by_hand]
            cells = [format(each, form) for each in (chosen[-1][by], winner[by], min(scores), max(scores))]
            rows.append([name, by, *cells[:2], " to ".join(cells[2:]), " ".join(winner["keys"][-2:])])
    console.table(["case", "by", "chosen", "best of the grid", "the grid's range", "its best point"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--results", type=Path, default=Path("outputs/defaults.jsonl"))
    parser.add_argument("--only", choices=("chosen", "grid"))
    arguments = parser.parse_args()
    for name in arguments.cases or CASES:
        runs = {"chosen": [[]], "grid": grid(CASES[name])}
        for keys in runs.get(arguments.only, runs["chosen"] + runs["grid"]):
            if not any((each["case"], each["keys"]) == (name, keys) for each in _read(arguments.results)):
                with tempfile.TemporaryDirectory() as work:
                    result = measure(CASES[name], keys, arguments.data, Path(work))
                with arguments.results.open("a") as file:
                    file.write(json.dumps({"case": name, "keys": keys, **result}) + "\n")
    show(_read(arguments.results))


if __name__ == "__main__":
    main()
