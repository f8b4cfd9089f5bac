"""What a search found: said plainly, stored in search.json, and written as a mixture to train on."""

import copy
import dataclasses
import itertools
import math
import shlex
from collections.abc import Sequence
from typing import Any

import yaml

from mixtune import console, files
from mixtune.config import keys
from mixtune.config.sources import Mixture
from mixtune.mixing.schedule import Schedule
from mixtune.redaction import public
from mixtune.report import output
from mixtune.report.comparison import Comparison, differ
from mixtune.report.groups import Group
from mixtune.runs import decision
from mixtune.runs.folder import RunFolder

FORMAT_VERSION = 1
SEARCHED = "searched"
_TIE = 0.005  # Of a loss. The seeds of one mixture differ by about as much.
_NAMED = 4  # Proxy runs in the verdict.
_UNUSED = 1e-9  # A weight of 0 would change what is evaluated.


@dataclasses.dataclass
class Found:
    method: str
    groups: dict[str, Group]  # The full runs, by mixture. Names with the same shares have one group.
    rules: list[str]
    trials: list[dict[str, Any]]
    rank_correlation: float
    cost: float  # In full runs.
    # For a rule that had only a proxy run: its schedule, and the loss that this suggests for a full run.
    estimated: dict[str, tuple[Schedule, float]] = dataclasses.field(default_factory=dict)
    leads_in_proxies: bool = False


def write(mixture: Mixture, metric: str, folder: RunFolder, steps: int, found: Found) -> None:
    groups, searched = found.groups, found.groups[SEARCHED]
    # In a tie a rule wins.
    ranked = sorted(
        groups, key=lambda name: (groups[name].mean(metric), name not in found.rules, name != SEARCHED)
    )
    rules = [name for name in ranked if name in found.rules]
    leads = ranked[0] == SEARCHED
    is_close = searched.mean(metric) < (1 + _TIE) * groups[ranked[0]].mean(metric)
    if is_close and len(searched.runs) == 1 and found.leads_in_proxies:
        ranked.sort(key=SEARCHED.__ne__)
    mixtures: dict[str, dict[str, Any]] = {
        name: {
            "weights": {source: plan["weight"] for source, plan in groups[name].runs[0].sources.items()},
            "stages": groups[name].runs[0].plan["stages"],
            "losses": groups[name].values(metric),
            "mean": groups[name].mean(metric),
        }
        for name in ranked
    }
    for name, (schedule, mean) in found.estimated.items():
        planned = {"weights": schedule.shares, "stages": schedule.stages}
        mixtures[name] = planned | {"losses": [], "mean": mean, "estimated": True}
    gaps = [differ(searched.values(metric), groups[name].values(metric)) for name in rules]
    # Its last point is known even where a damaged metrics.jsonl has lost the others.
    curve = {steps: searched.mean(metric)} | searched.curve(metric)
    result = {
        "format_version": FORMAT_VERSION,
        "method": found.method,
        "metric": metric,
        "rank_correlation": found.rank_correlation,
        "winner": ranked[0],
        "best_baseline": rules[0],
        "beat_baselines": leads and (found.leads_in_proxies if None in gaps else all(gaps)),
        "steps": steps,
        "steps_to_match": steps_to_reach(curve, mixtures[rules[0]]["mean"]),
        "cost": found.cost,
        "mixtures": mixtures,
        "trials": found.trials,
    }
    files.write_json(folder.path / "search.json", result)
    best_file, winner = folder.path / "mixture" / "best.yaml", mixtures[ranked[0]]
    files.write_text(best_file, mixture_yaml(mixture, winner["weights"], ranked[0], winner["stages"]))
    means = {f"search/{name}": entry["mean"] for name, entry in mixtures.items()}
    folder.update_summary(metrics={"search/rank_correlation": found.rank_correlation, **means})

    first = {name: next(other for other in ranked if groups[other] is groups[name]) for name in ranked}
    distinct = {name: groups[name] for name in ranked if name == first[name]}
    console.say()
    shares = [
        [source, *(f"{mixtures[name]['weights'][source]:.1%}" for name in distinct)]
        for source in mixture.sources
    ]
    console.table(["share of rows", *distinct], shares)
    console.say()
    comparison = Comparison(metric, True, list(distinct.values()), [])
    output.show(comparison, folder, verdict(result), [Group(groups[ranked[0]].runs, {"mixture": ranked[0]})])
    use = shlex.join(["--config-dir", str(folder.path), "mixture=best"])
    console.say(f"The winner, {ranked[0]}, is in {best_file}. Train on it with: {use}")


def steps_to_reach(curve: dict[int, float], loss: float) -> float | None:
    """When `curve` first falls to `loss`, read off the straight line between two evaluations."""
    points = sorted(curve.items())
    if points[0][1] <= loss:
        return points[0][0]
    for (before, above), (after, below) in itertools.pairwise(points):
        if below <= loss:
            return before + (after - before) * (above - loss) / (above - below)
    return None


def verdict(result: dict[str, Any]) -> list[str]:
    lines = [_proxies(result), _outcome(result)]
    baseline = result["best_baseline"]
    if (matched := result["steps_to_match"]) is None:
        return [*lines, f"It never reached the final loss of {baseline}."]
    when = f"after {math.ceil(matched)} of {result['steps']} steps ({matched / result['steps']:.0%})"
    return [*lines, f"It reached the final loss of {baseline} {when}."]


def _proxies(result: dict[str, Any]) -> str:
    trials = result["trials"]
    line = f"The search trained as much as {result['cost']:.1f} full runs, with {len(trials)} proxy runs."
    ranked = sorted(trials, key=lambda trial: trial["loss"])[:_NAMED]
    return f"{line} The best were: {', '.join('{name} ({loss:.4f})'.format(**trial) for trial in ranked)}."


def _outcome(result: dict[str, Any]) -> str:
    baseline, mixtures = result["best_baseline"], result["mixtures"]
    gap = f"{abs(mixtures[SEARCHED]['mean'] - mixtures[baseline]['mean']):.4f}"
    if result["winner"] == SEARCHED and mixtures[SEARCHED]["mean"] >= mixtures[baseline]["mean"]:
        return (
            f"The searched mixture trails {baseline} by {gap} in the full runs, which one seed cannot tell "
            "from a tie. It is chosen as it led every rule in the proxy runs."
        )
    if mixtures[SEARCHED]["mean"] == mixtures[baseline]["mean"]:
        return f"Nothing beat the baseline {baseline}: the searched mixture ties with it."
    if result["winner"] != SEARCHED:
        return f"Nothing beat the baseline {baseline}: the searched mixture is behind it by {gap}."
    if len(mixtures[SEARCHED]["losses"]) == 1:
        proxies = "and led every rule" if result["beat_baselines"] else "but trailed a rule"
        return (
            f"The searched mixture leads {baseline} by {gap} in the full runs, {proxies} in the proxy runs. "
            "That is one seed: search.seeds=3 tests the lead against the noise of seeds."
        )
    if result["beat_baselines"]:
        return f"The searched mixture beat every baseline beyond the noise of seeds, {baseline} by {gap}."
    return (
        f"Nothing clearly beat the baselines: the searched mixture leads {baseline} by {gap}, but its "
        "lead over at least one baseline is within the noise of seeds."
    )


def mixture_yaml(
    mixture: Mixture, shares: dict[str, float], winner: str, stages: Sequence[dict[str, Any]] = ()
) -> str:
    """`stages` are as in plan.json."""
    mixture = copy.deepcopy(mixture)
    for name, source in mixture.trained.items():
        source.weight = float(f"{shares[name] or _UNUSED:.4g}")
    written: dict[str, Any] = {"sources": {name: keys.stated(spec) for name, spec in mixture.sources.items()}}
    if len(stages) > 1:
        written["stages"] = [vars(stage) for stage in decision.as_config(mixture, decision.listed(stages))]
    if mixture.score:
        written["score"] = keys.stated(mixture.score)
    header = (
        f"# The winner of a mixture search ({winner}). The weights are shares of rows, for sampler=weights.\n"
    )
    return header + yaml.safe_dump(public(written, "mixture"), sort_keys=False, allow_unicode=True)
