"""`sampler=adaptive` under GRPO, beside equal shares: python benchmarks/mixture_rewards.py

Pythia first learns a little of each task, from answers of which two in five are shuffled. One is taught
right. It takes the options of `mixtures.py`, and continues as that does.
"""

import multiprocessing
import random
import shutil
import statistics
import string
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mixture_data
import yaml
from mixture_data import CHANGES, Records
from mixture_scenarios import Dealer
from mixtures import ADAPTIVE, Result, parse, run_job, staged

from mixtune import console, files
from mixtune.runs.folder import RunFolder

STEPS, HELD_OUT, WARMING = 140, 300, 120
SHARED = ["tracking=none", "backend=single", "task=train", "train.precision=fp32", "train.seq_len=96"]
SHARED += ["train.eval_every=0", "train.checkpoint_every=0", "train.batch_size=8", "train.packing=false"]
METHODS = {
    "uniform": ["sampler=temperature", "sampler.alpha=0", f"train.steps={STEPS}"],
    "uniform, 70%": ["sampler=temperature", "sampler.alpha=0", f"train.steps={STEPS * 7 // 10}"],
    "the learnable two, 70%": [*staged((1.0, {"easy": 1, "requests": 1})), f"train.steps={STEPS * 7 // 10}"],
    f"{ADAPTIVE}, 70%": ["sampler=adaptive", f"train.steps={STEPS * 7 // 10}"],
    ADAPTIVE: ["sampler=adaptive", f"train.steps={STEPS}"],
}


def tasks(data: Path) -> dict[str, Records]:
    draw, pools = random.Random(0), mixture_data.pools(data)

    def made(prompts: dict[str, object]) -> Records:
        return [{"prompt": prompt, "response": str(answer)} for prompt, answer in prompts.items()]

    numbers = [(draw.randint(12, 99), draw.randint(12, 99)) for _ in range(900)]
    words = ["".join(draw.choices(string.ascii_lowercase, k=4)) for _ in range(450)]
    symbols = [*((word, "word") for word in words), *((a * b, "number") for a, b in numbers[:450])]
    draw.shuffle(symbols)
    kinds = {"open_qa": "question", "classification": "sorting", "creative_writing": "writing"}
    requests = [each for each in pools["requests"] if each["label"] in kinds and len(each["text"]) < 90]
    requests = [each for at, each in enumerate(requests) if each["label"] != "open_qa" or at % 4 == 0]
    texts = [each["text"][:70] for each in pools["phones"] + pools["sums"][:990]]
    origins = list(zip(texts, ["review"] * 990 + ["problem"] * 990, strict=True))
    draw.shuffle(origins)
    return {
        "known": made({f"Symbol: {symbol}\nKind:": kind for symbol, kind in symbols}),
        "easy": made({f"Text: {text}\nFrom:": origin for text, origin in origins}),
        "requests": made({f"Request: {each['text']}\nType:": kinds[each["label"]] for each in requests}),
        "opinions": [each for each in pools["phone_opinions"] if len(each["prompt"]) < 110],
        "hopeless": made({f"{a} * {b} =": a * b for a, b in numbers}),
    }


def warm_up(work: Path, data: Path) -> None:
    for made in ("mixture", "rewards"):
        (work / "conf" / made).mkdir(parents=True, exist_ok=True)
    dealer, formats, rewarded = Dealer(data, work / "conf/rewards"), {}, {}
    for name, records in tasks(data).items():
        first = records[:WARMING]
        formats[name] = dealer.source(
            f"{name}_format", first if name == "known" else CHANGES["sloppy"](first)
        )
        path = dealer.file(name, records[WARMING:])
        rewarded[name] = {"path": path, "prompt": "{prompt}", "label": "response", "holdout": HELD_OUT}
    for mixture, sources in {"formats": formats, "rewards": rewarded}.items():
        (work / f"conf/mixture/{mixture}.yaml").write_text(
            yaml.safe_dump({"sources": sources}, sort_keys=False)
        )
    own = ["mixture=formats", "model.name=EleutherAI/pythia-14m", "train.lr=1e-4", "train.epochs=2"]
    run_job([*SHARED, *own], work, RunFolder(work / "runs/formats"))


def train(work: Path, method: str, seed: int, tag: str) -> Result:
    key = f"rewards-{method.replace(', ', '-').rstrip('%')}-{seed}{tag * (ADAPTIVE in method)}"
    stored, folder = work / f"results/{key}.json", RunFolder(work / f"runs/{key}")
    if not stored.exists():
        shutil.rmtree(folder.path, ignore_errors=True)
        own = ["mixture=rewards", f"model.name={work / 'runs/formats/model'}", "objective=grpo"]
        own += ["objective.max_new_tokens=5", "train.lr=2.5e-6", f"seed={seed}", *METHODS[method]]
        seconds, (first, *_, last) = run_job([*SHARED, *own], work, folder), folder.metrics()
        shares = {name: source["weight"] for name, source in folder.plan()["sources"].items()}
        before, after = ({name: x[f"eval/reward/{name}"] for name in shares} for x in (first, last))
        files.write_json(stored, {"seconds": seconds, "before": before, "rewards": after, "shares": shares})
        shutil.rmtree(folder.path)
        console.say(f"{method}, seed {seed}: {files.read_json(stored)}")
    return files.read_json(stored)


def _spread(values: list[float]) -> str:
    return f"{statistics.fmean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if values[1:] else "")


def main() -> None:
    arguments, rows = parse(list(METHODS)), []
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        pool.submit(warm_up, arguments.work, arguments.data).result()
        started = {
            method: [
                pool.submit(train, arguments.work, method, x, arguments.tag) for x in range(arguments.seeds)
            ]
            for method in arguments.scenarios
        }
        results = {method: [run.result() for run in runs] for method, runs in started.items()}
    for method, runs in results.items():
        names = list(runs[0]["rewards"])
        for part, label in {"before": "before", "rewards": method, "shares": "its shares"}.items():
            if part != "before" or not rows:
                mean = _spread([statistics.fmean(run[part].values()) for run in runs]) * (part != "shares")
                seconds = f"{statistics.median(run['seconds'] for run in runs):.0f}" * (part == "rewards")
                rows.append([label, mean, *(_spread([run[part][x] for run in runs]) for x in names), seconds])
    console.table(["held-out reward", "mean", *names, "seconds"], rows)


if __name__ == "__main__":
    main()
