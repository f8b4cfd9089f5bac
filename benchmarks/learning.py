"""That each objective teaches a real model: python benchmarks/learning.py [dpo kto masked seq2seq classify]

Answers on the reviews are compared with those that stock transformers gives from the run's model/.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers
from harness import DATA

from mixtune import console
from mixtune.runs.folder import RunFolder

_WORDS = {"0": "negative", "1": "positive"}
_TESTED = 200  # Of the phone reviews.


def run(work: Path, mixture: dict[str, Any], overrides: str) -> RunFolder:
    (work / "conf/mixture").mkdir(parents=True)
    (work / "conf/mixture/own.yaml").write_text(json.dumps(mixture))
    command = [sys.executable, "-m", "mixtune", "--config-dir", "conf", "mixture=own", *overrides.split()]
    subprocess.run([*command, "tracking=none", "cache_dir=cache", "hydra.run.dir=run"], cwd=work, check=True)
    return RunFolder(work / "run")


def preferences(kind: str, data: Path, work: Path) -> None:
    file = "preferences_sharegpt.json" if kind == "dpo" else "chat_messages.json"
    sources = {"preferences": {"path": str(data / file), "holdout": 100}}
    run(
        work,
        {"sources": sources},
        f"objective={kind} train.seq_len=512 train.packing=false train.batch_size=8 train.lr=1e-5",
    )


def masked(kind: str, data: Path, work: Path) -> None:
    files = [file for file in sorted(data.glob("udhr/*.txt")) if len(file.read_text().splitlines()) > 20]
    sources = {file.stem: {"path": str(file), "holdout": 15} for file in files}
    run(
        work,
        {"sources": sources},
        "experiment=xlm train.seq_len=128 train.batch_size=4 train.epochs=1 train.lr=2e-5",
    )


def reviews(kind: str, data: Path, work: Path) -> None:
    lines = (data / "amazon_cells_labelled.txt").read_text().splitlines(keepends=True)
    (work / "train.txt").write_text("".join(lines[:-_TESTED]))
    (work / "test.txt").write_text("".join(lines[-_TESTED:]))
    table = {"format": "tsv", "quotes": False, "columns": ["text", "label"], "values": {"label": _WORDS}}
    asked = {"prompt": "review: {text}"} if kind == "seq2seq" else {}
    shape = table | asked | ({"response": "{label}"} if asked else {})
    sources = {
        "phones": {"path": str(work / "train.txt")},
        "films": {"path": str(data / "imdb_labelled.txt")},
    }
    mixture = {
        "sources": {name: source | shape | {"holdout": 50} for name, source in sources.items()},
        "score": {"path": str(work / "test.txt"), "label": "label"} | table | asked,
    }
    model = (
        "google-t5/t5-small train.lr=5e-4" if asked else "distilbert/distilbert-base-uncased train.lr=5e-5"
    )
    settings = (
        f"objective={kind} model.name={model} train.seq_len=128 train.batch_size=4 inference.baseline=true"
    )
    folder = run(work, mixture, f"{settings} inference.max_new_tokens=8")
    ours = [
        json.loads(line)["output"] for line in (folder.path / "predictions.jsonl").read_text().splitlines()
    ]
    texts = [line.rpartition("\t")[0] for line in lines[-_TESTED:]]
    if asked:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder.model)
        inputs = tokenizer([f"review: {text}" for text in texts], padding=True, return_tensors="pt")
        written = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder.model).generate(
            **inputs, max_new_tokens=8
        )
        theirs = tokenizer.batch_decode(written, skip_special_tokens=True)
    else:
        theirs = [
            each["label"] for each in transformers.pipeline("text-classification", str(folder.model))(texts)
        ]
    same = sum(one == other for one, other in zip(ours, theirs, strict=True))
    console.say(f"Stock transformers gives the same answer for {same} of {len(ours)} reviews.")


PARTS = {"dpo": preferences, "kto": preferences, "masked": masked, "seq2seq": reviews, "classify": reviews}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--data", type=Path, default=DATA)
    arguments = parser.parse_args()
    for kind in arguments.parts:
        with tempfile.TemporaryDirectory() as work:
            PARTS[kind](kind, arguments.data.resolve(), Path(work))


if __name__ == "__main__":
    main()
