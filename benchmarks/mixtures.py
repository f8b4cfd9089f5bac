"""Ways of choosing a mixture, on real models: python benchmarks/mixtures.py [SCENARIO ...]

Each result is stored as it comes, so the same command with the same --work continues. Every rule and every
point of the grid runs on the first seed. Uniform, the best point, the best rule and a rule within 1% of it
run on all.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import filelock
import mixture_scenarios as scenarios
from harness import DATA
from mixture_scenarios import SCENARIOS, Scenario

from mixtune import console, files
from mixtune.config.compose import compose
from mixtune.config.overrides import override
from mixtune.report.comparison import differ
from mixtune.runs import text
from mixtune.runs.folder import RunFolder
from mixtune.tasks import job

SHARED = ["tracking=none", "backend=single", "train.batch_size=4", "inference.baseline=false"]
SHARED += ["train.eval_every=0", "train.checkpoint_every=0"]  # So only the last step costs either.
ADAPTIVE = "adaptive"
_CLOSE = 0.01
Methods = dict[str, list[str]]
Result = dict[str, Any]


def staged(*stages: tuple[float, dict[str, float]]) -> list[str]:
    return ["sampler=staged", override("sampler.stages", [{"until": x, "weights": y} for x, y in stages])]


def rules(scenario: Scenario) -> Methods:
    found = {name: [f"sampler={name}"] for name in ("proportional", "temperature", "unimax")}
    only = staged((1.0, dict.fromkeys(scenario.targets | scenario.kept, 1)))
    return {"uniform": ["sampler=temperature", "sampler.alpha=0"], **found, "targets only": only}


def grid(scenario: Scenario) -> Methods:
    """The targets beside the right helpers: late in the run at each share, and throughout at one."""

    def weights(sizes: dict[str, float], share: float) -> dict[str, float]:
        return {name: round(share * size / sum(sizes.values()), 4) for name, size in sizes.items()}

    targets = {name: trained**0.5 for name, (trained, _) in scenario.targets.items()}
    rest, points = scenario.helpers or dict.fromkeys(scenario.kept, 1), {}
    for share in scenario.grid:
        if scenario.kept or share == statistics.median(scenario.grid):
            mixed = weights(targets, share) | weights(rest, 1 - share)
            points[f"{share:.0%} throughout"] = staged((1.0, mixed))
        if not scenario.kept:
            start = min(0.5, round(1 - share, 2))
            late = weights(targets, share) | weights(rest, max(0, 1 - start - share))
            points[f"{share:.0%} late"] = staged((start, rest), (1.0, late))
    return points


def adaptive(scenario: Scenario) -> list[str]:
    aim = [] if scenario.metric == "eval/loss" else [f"train.select_by={scenario.metric}"]
    return [
        "sampler=adaptive",
        *aim,
        *([override("sampler.keep", list(scenario.kept))] * bool(scenario.kept)),
    ]


def run_job(overrides: list[str], work: Path, folder: RunFolder) -> float:
    """Run it as the command does, with its output in a file beside its folder. Returns the seconds."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with open(f"{folder.path}.log", "a") as log, redirect_stdout(log), redirect_stderr(log):
        start, overrides = time.perf_counter(), [*overrides, f"cache_dir={work / 'cache'}"]
        job.run(compose(overrides, work / "conf"), folder, ["mixtune", *overrides])
    return time.perf_counter() - start


def train(work: Path, name: str, own: list[str], seed: int, tag: str) -> Result:
    """One run's result. Its folder is not kept."""
    scenario = SCENARIOS[name]
    shared = [
        f"mixture={name}",
        *SHARED,
        *scenario.overrides,
        f"train.steps={scenario.steps}",
        f"seed={seed}",
    ]
    shared.append(override("train.eval_sources", list(scenario.targets)))
    key = f"{name}-{text.digest(json.dumps([*shared, *own]), 8)}{tag}"
    stored, folder = work / f"results/{key}.json", RunFolder(work / f"runs/{key}")
    with filelock.FileLock(f"{folder.path}.lock"):
        if not stored.exists():
            shutil.rmtree(folder.path, ignore_errors=True)
            result: Result = {"seconds": run_job([*shared, *own, "task=train"], work, folder)}
            result["pilot_seconds"] = files.read_json(folder.training_file).get("pilot_seconds", 0)
            plan, (first, *_, last) = folder.plan(), folder.metrics()
            if scenario.metric.startswith("eval/"):
                tested = [last[f"{scenario.metric}/{target}_test"] for target in scenario.targets]
                result["score"] = statistics.fmean(tested)
            else:
                test = work / f"conf/{name}/{next(iter(scenario.targets))}_test.jsonl"
                run_job([*shared, "task=infer", f"mixture.score.path={test}"], work, folder)
                result["score"] = folder.summary()["metrics"][scenario.metric]
            kept = [f"eval/loss/{source}_test" for source in scenario.kept]
            result["forgot"] = max((last[metric] - first[metric] for metric in kept), default=0)
            result["shares"] = {source: facts["weight"] for source, facts in plan["sources"].items()}
            files.write_json(stored, result | {part: plan.get(part) for part in ("stages", "pilot")})
            shutil.rmtree(folder.path)
            console.say(f"{name}, seed {seed}, {own}: {result['score']:.4f} in {result['seconds']:.0f} s")
    return files.read_json(stored)


def rank(scenario: Scenario, runs: list[Result]) -> tuple[bool, float]:
    """Lower is better. A method that forgets what must be kept comes last."""
    score = statistics.fmean(run["score"] for run in runs)
    return statistics.fmean(run["forgot"] for run in runs) > 0, score if "loss" in scenario.metric else -score


def measure(name: str, pool: Executor, arguments: argparse.Namespace) -> dict[str, list[Result]]:
    scenario, results = SCENARIOS[name], dict[str, list[Result]]()

    def run(methods: Methods, seeds: int, tag: str = "") -> None:
        started = {
            method: [pool.submit(train, arguments.work, name, own, seed, tag) for seed in range(seeds)]
            for method, own in methods.items()
        }
        results.update({method: [run.result() for run in runs] for method, runs in started.items()})

    if arguments.only != ADAPTIVE:
        usual, points = rules(scenario), grid(scenario)
        run(usual | points, 1)
        by_rank = sorted(results, key=lambda method: rank(scenario, results[method]))
        # Rules may come to the same shares.
        first, *others = reversed({results[x][0]["score"]: x for x in by_rank[::-1] if x in usual}.items())
        close = [rule for score, rule in others[:1] if abs(score / first[0] - 1) < _CLOSE]
        best = ["uniform", first[1], *close, next(x for x in by_rank if x in points)]
        run({method: (usual | points)[method] for method in best}, arguments.seeds)
    if arguments.only != "others":
        run({ADAPTIVE: adaptive(scenario)}, arguments.seeds, arguments.tag)
    return results


def show(name: str, results: dict[str, list[Result]]) -> None:
    scenario, rows = SCENARIOS[name], []
    scores = {method: [run["score"] for run in runs] for method, runs in results.items()}
    means = {method: statistics.fmean(values) for method, values in scores.items()}
    most = max(map(len, results.values()))
    ranked = sorted((x for x in results if len(results[x]) == most), key=lambda x: rank(scenario, results[x]))
    rule = next((method for method in ranked if method in rules(scenario)), None)
    ceiling = next((method for method in ranked if method != ADAPTIVE), None)
    for method, runs in results.items():
        spread = f" ± {statistics.stdev(scores[method]):.3f}" if len(runs) > 1 else ""
        gap = gain = ""
        if rule and ceiling and len(runs) == most:
            gap = f"{means[method] - means[rule]:+.3f}" + ", noise" * (
                not differ(scores[method], scores[rule])
            )
            gain = f"{(means[method] - means['uniform']) / (means[ceiling] - means['uniform'] or 1):.0%}"
        harm = max(sum(run["shares"][source] for source in scenario.harmful) for run in runs)
        forgot = f"{statistics.fmean(run['forgot'] for run in runs):+.3f}" * bool(scenario.kept)
        cost = statistics.median(
            x["seconds"] / (x["seconds"] - x["pilot_seconds"]) if x["pilot"] else 1 for x in runs
        )
        rows.append([method, f"{means[method]:.3f}{spread}", gap, gain, f"{harm:.1%}", forgot, f"{cost:.2f}"])
    console.say(f"\n{name}")
    heads = ["from the best rule", "of the grid's gain", "most harmful", "forgot", "time with the pilot"]
    console.table(["method", scenario.metric, *heads], rows)


def parse(names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=names)
    parser.add_argument("--only", choices=(ADAPTIVE, "others"))
    parser.add_argument("--tag", default="", help="keeps the results of one design of `adaptive` apart")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument(
        "--work", type=lambda path: Path(path).resolve(), default="outputs/mixtures_benchmark"
    )
    os.environ["OMP_NUM_THREADS"] = "1"
    return parser.parse_args()


def main() -> None:
    arguments = parse(list(SCENARIOS))
    for name in arguments.scenarios:
        scenarios.write(name, arguments.data, arguments.work / "conf")
    with (
        ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool,
        ThreadPoolExecutor(len(arguments.scenarios)) as waiting,
    ):
        measured = {name: waiting.submit(measure, name, pool, arguments) for name in arguments.scenarios}
        for name, results in measured.items():
            show(name, results.result())


if __name__ == "__main__":
    main()
