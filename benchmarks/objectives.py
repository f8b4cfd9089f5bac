"""The other objectives beside TRL and the stock Trainer: python benchmarks/objectives.py [dpo masked seq2seq]

Each contender trains for one epoch, on the same examples and as many a step, in the same precision, in a
fresh process. The steps are timed, and with them the scoring of DPO's references.
"""

import argparse
import json
import random
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from harness import DATA, report
from training import PRECISION, SMOL, run_mixtune, run_peer
from transformers import AutoTokenizer

from mixtune import console

MODELS = {"dpo": SMOL, "masked": "google-bert/bert-base-multilingual-cased", "seq2seq": "google-t5/t5-small"}
STEP = {"dpo": 8, "masked": 32, "seq2seq": 32}  # Examples.
STEPS = {"dpo": 2, "masked": 4, "seq2seq": 4}
LONGEST = 512  # Longer examples are left out, so that no contender truncates.


def dpo(data: Path, tokenizer: Any) -> list[dict[str, Any]]:
    roles, found = {"human": "user", "gpt": "assistant", "system": "system"}, []
    for record in json.loads((data / "preferences_sharegpt.json").read_bytes()):
        parts = {
            "prompt": record["conversations"],
            "chosen": [record["chosen"]],
            "rejected": [record["rejected"]],
        }
        pair = {
            name: [{"role": roles[turn["from"]], "content": turn["value"]} for turn in turns]
            for name, turns in parts.items()
        }
        sides = [
            tokenizer.apply_chat_template(pair["prompt"] + pair[side]) for side in ("chosen", "rejected")
        ]
        if max(len(side["input_ids"]) for side in sides) <= LONGEST and pair["chosen"] != pair["rejected"]:
            found.append(pair)
    return found


def masked(data: Path, tokenizer: Any) -> list[dict[str, Any]]:
    lines = [line for file in sorted(data.glob("udhr/*.txt")) for line in file.read_text().splitlines()]
    known = (line for line in lines if set(tokenizer.tokenize(line)) - {tokenizer.unk_token})
    return [{"text": line} for line in known if len(tokenizer.encode(line)) <= LONGEST]


def seq2seq(data: Path, tokenizer: Any) -> list[dict[str, Any]]:
    pairs = (
        {
            "prompt": "\n\n".join(filter(None, [each["instruction"], each["context"]])),
            "completion": each["response"],
        }
        for each in json.loads((data / "dolly_train.json").read_bytes())[:1000]
    )
    return [each for each in pairs if sum(len(tokenizer.encode(text)) for text in each.values()) <= LONGEST]


def peer_settings(name: str, step: int) -> dict[str, Any]:
    """From words such as `sorted-by4-eager`."""
    words = name.split("-")
    size = next((int(word[2:]) for word in words if word.startswith("by")), step)
    settings: dict[str, Any] = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": step // size,
    }
    choices = {
        "lean": {"gradient_checkpointing": False},
        "sorted": {"train_sampling_strategy": "group_by_length"},
        "eager": {"attention": "eager"},
        "precomputed": {"precompute_ref_log_probs": True},
    }
    for word in words:
        settings |= choices.get(word, {})
    return settings


# The fastest that were found on a CPU. TRL cannot sort pairs by length.
PEERS = {"dpo": ["lean-by1"], "masked": ["sorted-by4"], "seq2seq": ["sorted-by4"]}


def compare(kind: str, work: Path, arguments: argparse.Namespace) -> None:
    model, step = MODELS[kind], STEP[kind]
    examples = globals()[kind](arguments.data, AutoTokenizer.from_pretrained(model))
    examples = random.Random(0).sample(examples, step * (arguments.steps or STEPS[kind]))
    (work / "peer.json").write_text(json.dumps(examples))
    overrides = [f"objective={kind}", f"model.name={model}", "task=train", "backend=single", "mixture=file"]
    overrides += [f"mixture.sources.data.path={work / 'peer.json'}", "mixture.sources.data.holdout=0"]
    overrides += [f"train.seq_len={LONGEST}", "train.packing=false", f"train.batch_size={step}"]
    overrides += ["train.epochs=1", f"train.precision={PRECISION}", f"cache_dir={work / 'cache'}"]
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.repeats):
        for name in [*(PEERS[kind] if arguments.peers is None else arguments.peers), "mixtune"]:
            if name == "mixtune":
                result, folder = run_mixtune(work, overrides)
                assert folder.plan()["sources"]["data"]["examples"] == len(examples)
                if kind == "dpo":
                    (seconds,) = re.findall(r"were scored in ([\d.]+) s", (work / "log").read_text())
                    result["seconds"] += float(seconds)
                shutil.rmtree(work / "cache")
                shutil.rmtree(folder.path)
            else:
                job = {"trainer": kind, "model": model, "data": str(work / "peer.json")}
                result = run_peer(work, job | peer_settings(name, step))
            console.say(f"{name}: {json.dumps(result)}")
            results["examples a second"][name].append(len(examples) / result["seconds"])
            results["GB at the peak"][name].append(result["peak_gb"])
    for unit, measured in results.items():
        report(f"{kind}: {len(examples)} examples, {model}, {PRECISION}", measured, unit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(MODELS))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--peers", nargs="*", help="their settings, such as sorted-by4-eager")
    arguments = parser.parse_args()
    for kind in arguments.parts:
        with tempfile.TemporaryDirectory() as work:
            compare(kind, Path(work), arguments)


if __name__ == "__main__":
    main()
