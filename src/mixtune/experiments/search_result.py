"""What a search found: said plainly, stored in search.json, and written as a mixture to train on."""

import math
import shlex
from typing import Any

import yaml

from mixtune import console, files
from mixtune.config import keys
from mixtune.config.sources import Mixture
from mixtune.experiments import regression
from mixtune.report import output
from mixtune.report.comparison import Comparison, differ
from mixtune.report.groups import Group
from mixtune.runs.folder import RunFolder

FORMAT_VERSION = 1
SEARCHED = "searched"
_WEAK_FIT = 0.5


def write(
    mixture: Mixture,
    metric: str,
    folder: RunFolder,
    steps: int,
    trials: list[dict[str, Any]],
    correlation: float,
    groups: dict[str, Group],
) -> None:
    # In a tie the baseline wins.
    ranked = sorted(groups, key=lambda name: (groups[name].mean(metric), name == SEARCHED))
    baseline = next(name for name in ranked if name != SEARCHED)
    searched = groups[SEARCHED]
    mixtures: dict[str, dict[str, Any]] = {
        name: {
            "weights": {source: plan["weight"] for source, plan in groups[name].runs[0].sources.items()},
            "losses": groups[name].values(metric),
            "mean": groups[name].mean(metric),
        }
        for name in ranked
    }
    # Its last point is known even where a damaged metrics.jsonl has lost the others.
    curve = {steps: searched.mean(metric)} | searched.curve(metric)
    result = {
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "rank_correlation": correlation,
        "winner": ranked[0],
        "best_baseline": baseline,
        "beat_baselines": ranked[0] == SEARCHED
        and all(differ(searched.values(metric), groups[name].values(metric)) for name in ranked[1:]),
        "steps": steps,
        "steps_to_match": regression.steps_to_reach(curve, mixtures[baseline]["mean"]),
        "mixtures": mixtures,
        "trials": trials,
    }
    files.write_json(folder.path / "search.json", result)
    best_file = folder.path / "mixture" / "best.yaml"
    files.write_text(best_file, mixture_yaml(mixture, mixtures[ranked[0]]["weights"], ranked[0]))
    means = {f"search/{name}": each["mean"] for name, each in mixtures.items()}
    folder.update_summary(metrics={"search/rank_correlation": correlation, **means})

    console.say()
    shares = [
        [source, *(f"{mixtures[name]['weights'][source]:.1%}" for name in ranked)]
        for source in mixture.sources
    ]
    console.table(["share of rows", *ranked], shares)
    console.say()
    output.show(Comparison(metric, True, [groups[name] for name in ranked], []), folder, verdict(result))
    use = shlex.join(["--config-dir", str(folder.path), "mixture=best"])
    console.say(f"The winner, {ranked[0]}, is in {best_file}. Train on it with: {use}")


def verdict(result: dict[str, Any]) -> list[str]:
    baseline, mixtures = result["best_baseline"], result["mixtures"]
    gap = f"{abs(mixtures[SEARCHED]['mean'] - mixtures[baseline]['mean']):.4f}"
    fit = f"The fit's cross-validated rank correlation is {result['rank_correlation']:.2f}"
    lines = [f"{fit}, over {len(result['trials'])} proxy runs."]
    if result["rank_correlation"] < _WEAK_FIT:
        lines.append("That is weak: raise search.trials or search.proxy_steps, or hold out more.")
    if result["beat_baselines"]:
        lines.append(
            f"The searched mixture beat all three baselines beyond the noise of seeds, {baseline} by {gap}."
        )
    elif mixtures[SEARCHED]["mean"] == mixtures[baseline]["mean"]:
        lines.append(f"Nothing beat the baseline {baseline}: the searched mixture ties with it.")
    elif result["winner"] == SEARCHED:
        lines.append(
            f"Nothing clearly beat the baselines: the searched mixture leads {baseline} by {gap}, but its "
            "lead over at least one baseline is within the noise of seeds."
        )
    else:
        lines.append(f"Nothing beat the baseline {baseline}: the searched mixture is behind it by {gap}.")
    if (matched := result["steps_to_match"]) is None:
        return [*lines, f"It never reached the final loss of {baseline}."]
    when = f"after {math.ceil(matched)} of {result['steps']} steps ({matched / result['steps']:.0%})"
    return [*lines, f"It reached the final loss of {baseline} {when}."]


def _stated(section: keys.Section) -> dict[str, Any]:
    defaults = vars(type(section)())
    return {name: value for name, value in vars(section).items() if value != defaults[name]}


def mixture_yaml(mixture: Mixture, shares: dict[str, float], winner: str) -> str:
    written: dict[str, Any] = {"sources": {}}
    for name, source in mixture.sources.items():
        written["sources"][name] = _stated(source) | {"weight": float(f"{shares[name]:.4g}")}
    if mixture.score:
        written["score"] = _stated(mixture.score)
    header = (
        f"# The winner of a mixture search ({winner}). The weights are shares of rows, for sampler=weights.\n"
    )
    return header + yaml.safe_dump(written, sort_keys=False, allow_unicode=True)
