"""Teachers on real models: python benchmarks/teachers.py [distil anchor]

`distil` also times the steps, beside a supervised run's and TRL's.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from harness import DATA
from training import SMOL, run_peer, run_sources

from mixtune import console

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _run(work: Path, sources: dict[str, Any], *overrides: str) -> Any:
    result, folder = run_sources(work, sources, "train.eval_every=0", *overrides)
    console.say(
        "".join(line for line in (work / "log").read_text().splitlines(True) if "the teacher" in line)
    )
    return result, folder


def _write(path: Path, records: list[Any]) -> str:
    path.write_text(json.dumps(records))
    return str(path)


def _before_and_after(folder: Any, name: str) -> list[float]:
    return [folder.metrics()[at][name] for at in (0, -1)]


def distil(work: Path, arguments: argparse.Namespace) -> None:
    """The teacher is first tuned on the very text that the students get."""
    lines = map(json.loads, (arguments.data / "gsm8k_train.jsonl").read_text().splitlines())
    turns = ((("user", line["question"]), ("assistant", line["answer"])) for line in lines)
    chats = [{"messages": [{"role": role, "content": text} for role, text in pair]} for pair in turns]
    chats = random.Random(0).sample(chats, 192)
    train = {"path": _write(work / "train.json", chats[:128]), "holdout": 0}
    test = {"path": _write(work / "test.json", chats[128:]), "holdout": 64, "weight": 0}
    run = ["train.packing=false", "train.batch_size=4", "train.seq_len=512", f"seed={arguments.seed}"]
    _, folder = _run(
        work, {"train": train, "test": test}, *run, f"model.name={LARGER}", "adapter=lora", "train.epochs=1"
    )
    teacher, seconds = str(folder.model), {}
    rows = [["the teacher", f"{_before_and_after(folder, 'eval/loss/test')[1]:.3f}", ""]]
    for name, own in {"plain": {}, "taught": {"teacher": teacher}}.items():
        sources = {"train": train | own, "test": test | {"teacher": teacher}}
        result, folder = _run(work, sources, *run, f"train.epochs={arguments.epochs}", "train.eval_every=32")
        for step in (x for x in folder.metrics() if "eval/loss" in x and (x["step"] or name == "plain")):
            loss = f"{step['eval/loss/test']:.3f} ± {step['eval/stderr/test']:.3f}"
            rows.append([f"{name}, step {step['step']}", loss, f"{step['eval/kl/test']:.3f}"])
        seconds[name] = result["seconds"] / (len(folder.metrics()) - 1)
    console.table(["", "held-out loss", "KL from the teacher"], rows)
    for size in arguments.peers:
        job = {
            "trainer": "gkd",
            "model": SMOL,
            "teacher": teacher,
            "data": _write(work / "some.json", chats[:32]),
        }
        result = run_peer(
            work, job | {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
        )
        tokens = [
            sum(len(turn["content"]) for x in part for turn in x["messages"]) / len(part)
            for part in (chats[:128], chats[:32])
        ]
        # It runs on a quarter of the examples, which are not quite of average length.
        seconds[f"TRL, {size} a pass"] = result["seconds"] / result["steps"] * tokens[0] / tokens[1]
    console.table(["", "seconds a step"], [[name, f"{value:.2f}"] for name, value in seconds.items()])


def anchor(work: Path, arguments: argparse.Namespace) -> None:
    """Every run has the same rows of the task. Dolly's contexts are passages of Wikipedia."""
    dolly = json.loads((arguments.data / "dolly_train.json").read_bytes())
    passages = [
        {"text": text} for text in dict.fromkeys(x["context"] for x in dolly) if 300 < len(text) < 1200
    ]
    answers = [{"text": x["response"]} for x in dolly if not x["context"] and 300 < len(x["response"]) < 1200]
    plays = {"path": str(arguments.data / "tiny_shakespeare.txt"), "split_on": "paragraph", "holdout": 100}
    evaluated = {"holdout": 32, "weight": 0}
    sources = {
        "plays": plays | {"weight": 3},
        "passages": evaluated | {"path": _write(work / "held.json", passages[:32])},
        "answers": evaluated | {"path": _write(work / "answers.json", answers[:32])},
    }
    general = {"path": _write(work / "general.json", passages[32:]), "holdout": 0, "weight": arguments.rows}
    run = ["train.seq_len=256", "train.steps=40", f"train.lr={arguments.lr}", f"seed={arguments.seed}"]
    changes, rows = {}, []
    for name, more in {"alone": None, "replay": general, "anchor": general | {"teacher": "base"}}.items():
        size = f"train.batch_size={3 + (arguments.rows if more else 0)}"
        _, folder = _run(work, sources | ({"general": more} if more else {}), *run, size)
        losses = [_before_and_after(folder, f"eval/loss/{source}") for source in sources]
        changes[name] = [after - before for before, after in losses]
        rows += [["before", *(f"{before:.3f}" for before, _ in losses)]] if not rows else []
        shares = (own / alone for own, alone in zip(changes[name], changes["alone"], strict=True))
        rows.append([name, *(f"{x[1]:.3f} ({share:.0%})" for x, share in zip(losses, shares, strict=True))])
    console.table(["held-out loss (share of the change alone)", *sources], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["distil", "anchor"])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=3, help="of the students")
    parser.add_argument("--peers", type=int, nargs="*", default=[1, 2], help="TRL's examples a pass")
    parser.add_argument("--lr", type=float, default=3e-4, help="of `anchor`")
    parser.add_argument("--rows", type=int, default=2, help="of general text, beside 3 of the task")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as work:
            {"distil": distil, "anchor": anchor}[part](Path(work), arguments)


if __name__ == "__main__":
    main()
