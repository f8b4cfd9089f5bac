"""What a search found: said plainly, stored in search.json, and written as a mixture to train on."""

import copy
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mixtune import console, files
from mixtune.config import keys
from mixtune.config.sources import Mixture
from mixtune.config.training import known_goal
from mixtune.redaction import public
from mixtune.report import output
from mixtune.report.comparison import Comparison, differ
from mixtune.report.groups import Group
from mixtune.runs import decision
from mixtune.runs.folder import RunFolder

FORMAT_VERSION = 2  # Version 1 also has proxy runs, as `trials`.
ADAPTIVE = "adaptive"
_UNUSED = 1e-9  # A weight of 0 would change what is evaluated.


def write(mixture: Mixture, metric: str, folder: RunFolder, groups: dict[str, Group]) -> None:
    minimises = known_goal(metric) == "min"
    # In a tie a rule wins.
    ranked = sorted(groups, key=lambda x: (groups[x].mean(metric) * (1 if minimises else -1), x == ADAPTIVE))
    mixtures: dict[str, dict[str, Any]] = {
        name: {
            "weights": {source: plan["weight"] for source, plan in groups[name].runs[0].sources.items()},
            "stages": groups[name].runs[0].plan["stages"],
            "losses": groups[name].values(metric),
            "mean": groups[name].mean(metric),
        }
        for name in ranked
    }
    rule, winner = next(name for name in ranked if name != ADAPTIVE), mixtures[ranked[0]]
    is_real = differ(mixtures[ADAPTIVE]["losses"], mixtures[rule]["losses"])
    result = {"format_version": FORMAT_VERSION, "metric": metric, "winner": ranked[0], "best_baseline": rule}
    result |= {"beat_baselines": ranked[0] == ADAPTIVE and bool(is_real), "mixtures": mixtures}
    files.write_json(folder.path / "search.json", result)
    files.write_text(
        _best_file(folder), mixture_yaml(mixture, winner["weights"], ranked[0], winner["stages"])
    )
    folder.update_summary(metrics={f"search/{name}": entry["mean"] for name, entry in mixtures.items()})

    console.say()
    shares = [[x, *(f"{mixtures[name]['weights'][x]:.1%}" for name in ranked)] for x in mixture.sources]
    console.table(["share of rows", *ranked], shares)
    console.say()
    gap = abs(mixtures[ADAPTIVE]["mean"] - mixtures[rule]["mean"])
    how = {
        True: "That is beyond the noise of seeds.",
        False: "That is within the noise of seeds.",
        None: "That is one seed: search.seeds=3 tests it against the noise of seeds.",
    }
    verdict = (
        f"{ADAPTIVE} {'leads' if ranked[0] == ADAPTIVE else 'trails'} the best rule, {rule}, by {gap:.4f}."
    )
    comparison = Comparison(metric, minimises, [groups[name] for name in ranked], [])
    output.show(comparison, folder, [f"{verdict} {how[is_real]}"], [groups[ranked[0]]])
    _name_winner(ranked[0], folder)


def show_earlier(folder: RunFolder) -> bool:
    """Whether `folder` has the result of a search with proxy runs. That is kept, as nothing can redo it."""
    if not (path := folder.path / "search.json").exists():
        return False
    files.check_version(result := files.read_json(path), FORMAT_VERSION, path)
    if is_earlier := result["format_version"] == 1:
        console.notice("an earlier release finished this search. task=report compares its runs.")
        _name_winner(result["winner"], folder)
    return is_earlier


def _best_file(folder: RunFolder) -> Path:
    return folder.path / "mixture" / "best.yaml"


def _name_winner(name: str, folder: RunFolder) -> None:
    use = shlex.join(["--config-dir", str(folder.path), "mixture=best"])
    console.say(f"The winner, {name}, is in {_best_file(folder)}. Train on it with: {use}")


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
