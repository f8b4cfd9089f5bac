"""GRPO beside TRL: python benchmarks/rewards.py [speed learning]

Both train SmolLM2-135M-Instruct in full, on the same prompts with the same rewards, in a fresh process.
"""

import argparse
import json
import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from harness import DATA, report
from training import PRECISION, SMOL, run_peer, run_sources

from mixtune import console

PROMPTS, GROUP = 4, 8  # In a step.
HELD_OUT = 200
PEER = "rewards_peer.py"


def peer_settings(name: str) -> dict[str, Any]:
    """From words such as `by4-fp32-eager`."""
    words = name.split("-")
    size = next((int(word[2:]) for word in words if word.startswith("by")), GROUP)
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": PROMPTS * GROUP // size}
    choices: dict[str, dict[str, Any]] = {
        "fp32": {"precision": "fp32"},
        "eager": {"attention": "eager"},
        "static": {"cache_implementation": "static"},
        "half": {"weights": "bfloat16"},  # Small updates are then lost to rounding.
    }
    for word in words:
        settings |= choices.get(word, {})
    return settings | {"model": SMOL, "num_generations": GROUP}


def _write(path: Path, records: list[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def _ours(work: Path, sources: dict[str, Any], *overrides: str) -> Any:
    return run_sources(work, sources, "objective=grpo", f"train.batch_size={PROMPTS}", *overrides)


def speed(work: Path, arguments: argparse.Namespace) -> None:
    """Every step has all of the same prompts. Nothing is replaced, as this reward differs in every group."""
    questions = (arguments.data / "gsm8k_test.jsonl").read_text().splitlines()[:PROMPTS]
    path = _write(work / "speed.jsonl", [{"prompt": json.loads(line)["question"]} for line in questions])
    (work / "reward.py").write_text("def e(completions, **_): return [c.count('e') for c in completions]")
    sources = {"maths": {"path": path, "holdout": 0, "reward": {"_target_": "reward.e"}}}
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.repeats):
        for name in [*(["by2-static"] if arguments.peers is None else arguments.peers), "mixtune"]:
            if name == "mixtune":
                run = [f"train.steps={arguments.steps or 2}", "objective.max_new_tokens=64", "train.lr=1e-6"]
                result, folder = _ours(work, sources, *run)
                assert all(step["rows"] == {"maths": PROMPTS} for step in folder.metrics()[1:])
                result["length"] = statistics.fmean(step["length/maths"] for step in folder.metrics()[1:])
                result["sampling"] = statistics.median(x["sampling_seconds"] for x in folder.metrics()[1:])
            else:
                job = {
                    "data": {"maths": path},
                    "max_steps": arguments.steps or 2,
                    "max_completion_length": 64,
                }
                result = run_peer(work, job | peer_settings(name), PEER)
            console.say(f"{name}: {json.dumps(result)}")
            results["seconds a step"][name].append(result["median_step"])
            results["GB at the peak"][name].append(result["peak_gb"])
    for unit, measured in results.items():
        report(f"{PROMPTS} prompts with {GROUP} replies of up to 64 tokens, {PRECISION}", measured, unit)


def tasks(data: Path) -> dict[str, list[dict[str, str]]]:
    draw, reviews = random.Random(0), []
    for line in (data / "amazon_cells_labelled.txt").read_text().splitlines():
        text, label = line.rsplit("\t", 1)
        prompt = f"Review: {text}\nIs this review positive or negative? Answer in one word."
        reviews.append({"prompt": prompt, "answer": ["negative", "positive"][int(label)]})
    reviews = list({each["prompt"]: each for each in reviews}.values())
    pairs = [(a, b) for a in range(1, 32) for b in range(1, 32)]
    sums = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]
    return {name: draw.sample(records, 900) for name, records in {"reviews": reviews, "sums": sums}.items()}


def learning(work: Path, arguments: argparse.Namespace) -> None:
    """Evaluations are not timed. mixtune has twice the steps, in half the time."""
    steps, parts = arguments.steps or 24, dict[str, dict[str, str]](train={}, test={})
    for name, records in tasks(arguments.data).items():
        parts["test"][name] = _write(work / f"{name}_test.jsonl", records[:HELD_OUT])
        parts["train"][name] = _write(work / f"{name}.jsonl", records[HELD_OUT:])
    sources = {
        x: {"path": parts["train"][x], "eval_path": parts["test"][x], "label": "answer"}
        for x in parts["test"]
    }
    run = [f"train.steps={2 * steps}", "objective.max_new_tokens=16", f"train.eval_every={steps // 2}"]
    _, folder = _ours(work, sources, *run, f"seed={arguments.seed}", *arguments.overrides)
    seconds, rows = 0.0, []
    for step in folder.metrics():
        seconds += step.get("step_seconds", 0)
        if "eval/reward" in step:
            cells = (f"{step[f'eval/reward/{x}']:.3f} ± {step[f'eval/stderr/{x}']:.3f}" for x in sources)
            rows.append(["mixtune", step["step"], f"{seconds:.0f}", *cells])
    console.table(["", "step", "seconds", *sources], rows)
    for name in ["by4-static"] if arguments.peers is None else arguments.peers:
        job = {
            "data": parts["train"],
            "held_out": parts["test"],
            "max_steps": steps,
            "max_completion_length": 16,
        }
        job |= {"learning_rate": arguments.peer_lr or folder.read_config().train.lr, "seed": arguments.seed}
        curve: Any = run_peer(work, job | peer_settings(name), PEER)["curve"]
        rows = [
            [f"TRL {name}", step, f"{seconds:.0f}", *(f"{x:.3f}" for x in rewards)]
            for step, seconds, *rewards in curve
        ]
        console.table(["", "step", "seconds", *sources], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "learning"])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", nargs="*", help="TRL's settings, such as by4-fp32-eager")
    parser.add_argument("--peer-lr", type=float, help="else the one that mixtune chose")
    parser.add_argument("--overrides", nargs="*", default=[], help="for mixtune's run in `learning`")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as work:
            {"speed": speed, "learning": learning}[part](Path(work), arguments)


if __name__ == "__main__":
    main()
