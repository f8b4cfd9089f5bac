"""That each objective teaches a real model: python benchmarks/learning.py [PART ...]

Answers on the reviews are compared with those that stock transformers gives from the run's model/. The
part `gguf` compares a tuned model's answers with those that llama-server gives from its export.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from harness import DATA

import mixtune
from mixtune import console
from mixtune.runs.folder import RunFolder

_WORDS = {"0": "negative", "1": "positive"}
_TESTED = 200  # Of the phone reviews.
_SERVED = 30  # Of Dolly's questions.


def run(work: Path, mixture: dict[str, Any], overrides: str) -> RunFolder:
    (work / "conf/mixture").mkdir(parents=True)
    (work / "conf/mixture/own.yaml").write_text(json.dumps(mixture))
    command = [sys.executable, "-m", "mixtune", "--config-dir", "conf", "mixture=own", "train.epochs=1"]
    command += overrides.split()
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


def qlora(kind: str, data: Path, work: Path) -> None:
    """The first step beside peft's on bitsandbytes' own layers, and then some training."""
    name, lines = "HuggingFaceTB/SmolLM2-135M-Instruct", (data / "gsm8k_train.jsonl").read_text().splitlines()
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), [json.loads(each) for each in lines]
    ids = torch.tensor([tokenizer.encode("\n".join(each["question"] for each in texts[:8]))[:256]])
    settings = {"adapter": "lora", "model.quantize": "nf4", "train.precision": "fp32", "tracking": "none"}
    settings |= {"task": "train", "train.seq_len": 256, "cache_dir": str(work / "cache")}
    (work / "one.jsonl").write_text(json.dumps({"input_ids": ids[0].tolist()}) + "\n")
    one = {"mixture": "file", "mixture.sources.data": {"path": str(work / "one.jsonl"), "holdout": 0}}
    first = mixtune.run(settings | one | {"train.steps": 1, "train.batch_size": 1}, folder=work / "one")
    packed = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=packed
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    ).train()
    (loss := model(input_ids=ids, labels=ids).loss).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.requires_grad])
    ours = first.history[-1]
    console.say(f"First loss {ours['loss']:.6f}, and peft's {loss:.6f}.")
    console.say(f"First gradient norm {ours['grad_norm']:.6f}, and peft's {norm:.6f}.")
    maths = [{"prompt": each["question"], "completion": each["answer"]} for each in texts[:500]]
    longer = {"train.steps": 20, "train.batch_size": 2, "train.lr": 5e-4}
    history = mixtune.run(settings | longer, sources={"maths": maths}, folder=work / "run").history
    console.say(
        f"The held-out loss goes from {history[0]['eval/loss']:.3f} to {history[-1]['eval/loss']:.3f}."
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


def gguf(kind: str, data: Path, work: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import llama_cpp

    dolly = json.loads((data / "dolly_train.json").read_bytes())
    records = [each for each in dolly if not each["context"] and len(each["response"]) < 300]
    recipe = {
        "mixture.sources.dolly": {"prompt": "{instruction}", "response": "{response}"},
        "tracking": "none",
    }
    recipe |= {
        "train": {"seq_len": 256, "batch_size": 1, "steps": 10, "lr": 1e-4},
        "cache_dir": work / "cache",
    }
    recipe |= {"inference": {"data": {"prompt": "{instruction}"}, "max_new_tokens": 32}}
    asked = records[-_SERVED:]
    run = mixtune.run(recipe, sources={"dolly": records[:200]}, score=asked, folder=work / "run")
    ours = [
        json.loads(line)["output"] for line in (run.folder / "predictions.jsonl").read_text().splitlines()
    ]
    for dtype in ("fp32", "q8_0"):
        mixtune.run({"task": "export", "export.format": "gguf", "export.dtype": dtype}, folder=run.folder)
        with llama_cpp.served(run.folder / f"export/model-{dtype}.gguf", "--ctx-size", "512") as (_, ask):
            chats = ([{"role": "user", "content": each["instruction"]}] for each in asked)
            answers = [
                ask("/v1/chat/completions", messages=chat, temperature=0, max_tokens=32) for chat in chats
            ]
        theirs = [each["choices"][0]["message"]["content"] for each in answers]
        same = sum(one == other for one, other in zip(ours, theirs, strict=True))
        console.say(f"In {dtype}, llama-server gives the same answer to {same} of {len(ours)} questions.")


PARTS = {
    "gguf": gguf,
    "qlora": qlora,
    "dpo": preferences,
    "kto": preferences,
    "masked": masked,
    "seq2seq": reviews,
    "classify": reviews,
}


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
