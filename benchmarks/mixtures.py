"""Ways of choosing a mixture, on real models: python benchmarks/mixtures.py [SCENARIO ...]

Each run is the real command. Run it again with the same --work to continue.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import mixture_scenarios as scenarios
from harness import DATA

from mixtune import console, files
from mixtune.report.comparison import differ
from mixtune.runs.folder import RunFolder

STEPS = 64
SHARED = ["task=train", "tracking=none", "backend=single", "train.seq_len=128", "train.batch_size=4"]
BASELINES = ("uniform", "proportional", "temperature", "unimax", "targets only")


def methods(scenario: scenarios.Scenario) -> dict[str, list[str]]:
    only = ", ".join(f"{name}: 1" for name in scenario.targets)
    found = {
        "uniform": ["sampler=weights"],
        "proportional": ["sampler=proportional"],
        "temperature": ["sampler=temperature"],
        "unimax": ["sampler=unimax"],
        "targets only": ["sampler=staged", f"sampler.stages=[{{weights: {{{only}}}}}]"],
        "adaptive": ["sampler=adaptive"],
        "adaptive, half as long": ["sampler=adaptive", f"train.steps={STEPS // 2}"],
    }
    if not scenario.others:
        del found["targets only"], found["adaptive, half as long"]
    return found


def run(work: Path, name: str, method: str, seed: int) -> dict:
    """One run's result, which is stored. Its folder is not kept, as it takes over a gigabyte."""
    stored, scenario = work / f"results/{name}-{method}-{seed}.json", scenarios.SCENARIOS[name]
    if stored.exists():
        return files.read_json(stored)
    folder = RunFolder(work / "run")
    shutil.rmtree(folder.path, ignore_errors=True)
    command = [sys.executable, "-m", "mixtune", "--config-dir", str(work / "conf"), f"mixture={name}_tested"]
    command += [*SHARED, *scenario.overrides, f"train.eval_sources=[{','.join(scenario.targets)}]"]
    command += [f"train.steps={STEPS}", *methods(scenario)[method], f"seed={seed}"]
    command += [f"cache_dir={work / 'cache'}", f"hydra.run.dir={folder.path}"]
    environment, start = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    metrics, plan = folder.summary()["metrics"], folder.plan()
    result = {
        "losses": {target: metrics[f"eval/loss/{target}_test"] for target in scenario.targets},
        "seconds": time.perf_counter() - start,
        "shares": {source: facts["weight"] for source, facts in plan["sources"].items() if facts["weight"]},
        "pilot": plan.get("pilot"),
    }
    files.write_json(stored, result)
    shutil.rmtree(folder.path)
    console.say(f"{name}, {method}, seed {seed}: {json.dumps(result['losses'])}")
    return result


def show(name: str, results: dict[str, list[dict]]) -> None:
    losses = {
        method: [statistics.fmean(each["losses"].values()) for each in runs] for method, runs in results.items()
    }
    means = {method: statistics.fmean(values) for method, values in losses.items()}
    best = min((method for method in BASELINES if method in means), key=means.__getitem__, default=None)
    rows = []
    for method, runs in results.items():
        junk = statistics.fmean(sum(each["shares"].get(source, 0) for source in scenarios.JUNK) for each in runs)
        spread = f" ± {statistics.stdev(losses[method]):.3f}" if len(runs) > 1 else ""
        gap = ""
        if best not in (None, method):
            is_noise = len(runs) < 2 or not differ(losses[method], losses[best])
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
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--work", type=Path, default=Path("outputs/mixtures_benchmark"))
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    for name in arguments.scenarios:
        scenarios.write(name, arguments.data, work / "conf")
        chosen = [each for each in methods(scenarios.SCENARIOS[name]) if each in (arguments.methods or [each])]
        show(name, {each: [run(work, name, each, seed) for seed in range(arguments.seeds)] for each in chosen})


if __name__ == "__main__":
    main()
