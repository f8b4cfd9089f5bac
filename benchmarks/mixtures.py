"""Ways of choosing a mixture, on real models: python benchmarks/mixtures.py [SCENARIO ...]

Each result is stored as it comes, so the same command with the same --work continues.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import filelock
import mixture_scenarios as scenarios
from harness import DATA

from mixtune import console, files
from mixtune.config.compose import compose
from mixtune.config.overrides import override
from mixtune.data.prepare import prepare
from mixtune.experiments import search
from mixtune.mixing.plan import make_schedule
from mixtune.report.comparison import differ
from mixtune.runs import decision, text
from mixtune.runs.folder import RunFolder
from mixtune.tasks import job

SHARED = ["tracking=none", "backend=single", "train.batch_size=4", "train.precision=fp32"]
SHARED += ["train.eval_every=100", "train.checkpoint_every=500"]  # So only the last step costs either.
BASELINES = ("uniform", "proportional", "temperature", "unimax", "targets only")
HALF, SEARCHED = "adaptive, half as long", "searched"


def methods(scenario: scenarios.Scenario) -> dict[str, list[str]]:
    only = ", ".join(f"{name}: 1" for name in scenario.targets)
    found = {
        "uniform": ["sampler=weights"],
        "proportional": ["sampler=proportional"],
        "temperature": ["sampler=temperature"],
        "unimax": ["sampler=unimax"],
        "targets only": ["sampler=staged", f"sampler.stages=[{{weights: {{{only}}}}}]"],
        "adaptive": ["sampler=adaptive"],
        HALF: ["sampler=adaptive", f"train.steps={scenario.steps // 2}"],
        SEARCHED: ["sampler=staged"],
    }
    if not scenario.others:
        del found["targets only"], found[HALF]
    return found


def settings(work: Path, name: str, mixture: str) -> list[str]:
    scenario = scenarios.SCENARIOS[name]
    aim = [f"train.eval_sources=[{','.join(scenario.targets)}]", f"train.steps={scenario.steps}"]
    return [f"mixture={mixture}", *SHARED, *scenario.overrides, *aim, f"cache_dir={work / 'cache'}"]


def timed(task, overrides: list[str], work: Path, folder: RunFolder) -> float:
    """Run it as the command does, with its output in a file beside its folder."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with open(f"{folder.path}.log", "a") as log, redirect_stdout(log), redirect_stderr(log):
        start = time.perf_counter()
        task.run(compose(overrides, work / "conf"), folder, ["mixtune", *overrides])
    return time.perf_counter() - start


def find(work: Path, name: str) -> dict:
    """The scenario's one search, on the mixture that has no test examples."""
    stored, folder = work / f"results/{name}-search.json", RunFolder(work / f"runs/{name}-search")
    with filelock.FileLock(f"{folder.path}.lock"):
        if not stored.exists():
            seconds = timed(search, [*settings(work, name, name), "task=search", "seed=100"], work, folder)
            files.write_json(stored, files.read_json(folder.path / "search.json") | {"seconds": seconds})
            shutil.rmtree(folder.path)
    return files.read_json(stored)


def train(work: Path, name: str, method: str, seed: int) -> dict:
    """One run's result. Methods that come to the same shares have one run, whose folder is not kept."""
    scenario = scenarios.SCENARIOS[name]
    overrides = [*settings(work, name, f"{name}_tested"), "task=train", f"seed={seed}"]
    own = methods(scenario)[method]
    if method == SEARCHED:
        found = find(work, name)
        stages = decision.listed(found["mixtures"][found["winner"]]["stages"])
        mixture = compose(overrides, work / "conf").mixture
        own += [override("sampler.stages", decision.as_config(mixture, stages))]
    config = compose(overrides + own, work / "conf")
    schedule = make_schedule(config.sampler, config.mixture, config.train, seed, prepare(config))
    key = f"{name}-{text.digest(json.dumps([schedule.stages, schedule.provisional]), 8)}-{seed}"
    stored, folder = work / f"results/{key}.json", RunFolder(work / f"runs/{key}")
    with filelock.FileLock(f"{folder.path}.lock"):
        if not stored.exists():
            shutil.rmtree(folder.path, ignore_errors=True)
            seconds = timed(job, overrides + own, work, folder)
            metrics, plan = folder.summary()["metrics"], folder.plan()
            losses = {target: metrics[f"eval/loss/{target}_test"] for target in scenario.targets}
            shares = {source: facts["weight"] for source, facts in plan["sources"].items() if facts["weight"]}
            files.write_json(
                stored, {"losses": losses, "seconds": seconds, "shares": shares, "pilot": plan.get("pilot")}
            )
            shutil.rmtree(folder.path)
            console.say(
                f"{name}, {method}, seed {seed}: {statistics.fmean(losses.values()):.3f} in {seconds:.0f} s"
            )
    return files.read_json(stored)


def show(name: str, results: dict[str, list[dict]]) -> None:
    losses = {
        method: [statistics.fmean(each["losses"].values()) for each in runs]
        for method, runs in results.items()
    }
    means = {method: statistics.fmean(values) for method, values in losses.items()}
    best = min((method for method in BASELINES if method in means), key=means.__getitem__, default=None)
    rows = []
    for method, runs in results.items():
        junk = statistics.fmean(
            sum(each["shares"].get(source, 0) for source in scenarios.JUNK) for each in runs
        )
        spread = f" ± {statistics.stdev(losses[method]):.3f}" if len(runs) > 1 else ""
        gap = ""
        if best not in (None, method):
            is_noise = not differ(losses[method], losses[best])
            gap = f"{means[method] - means[best]:+.3f}" + ", within noise" * is_noise
        seconds = statistics.median(each["seconds"] for each in runs)
        rows.append([method, f"{means[method]:.3f}{spread}", gap, f"{junk:.1%}", f"{seconds:.0f}"])
    console.say(f"\n{name}")
    console.table(["method", "test loss", "from the best baseline", "junk", "seconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(scenarios.SCENARIOS))
    parser.add_argument("--methods", nargs="*", help="all by default")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, which share the cores")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--work", type=Path, default=Path("outputs/mixtures_benchmark"))
    arguments = parser.parse_args()
    work, seeds = arguments.work.resolve(), range(arguments.seeds)
    os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // arguments.jobs))
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        searches, runs = {}, {}
        for name in arguments.scenarios:
            scenarios.write(name, arguments.data, work / "conf")
            chosen = [
                each for each in methods(scenarios.SCENARIOS[name]) if each in (arguments.methods or [each])
            ]
            if SEARCHED in chosen:
                searches[name] = pool.submit(find, work, name)
            runs[name] = {
                each: [pool.submit(train, work, name, each, seed) for seed in seeds] for each in chosen
            }
        for name, futures in runs.items():
            show(name, {method: [future.result() for future in each] for method, each in futures.items()})
            if name in searches:
                found = searches[name].result()
                console.say(f"The search: {found['cost']:.2f} full runs, {found['seconds']:.0f} seconds.")


if __name__ == "__main__":
    main()
