"""`search.method=refine`: start from the rules and from `sampler=adaptive`, and vary the best of them.

A proxy has as much less data as it has fewer steps, so it repeats each source as often as the full run would.
Nothing is extrapolated: the winner is a mixture that was trained in full.
"""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from mixtune import console
from mixtune.config.sources import Stage
from mixtune.errors import UserError
from mixtune.experiments import variations
from mixtune.experiments.search_result import SEARCHED, Found
from mixtune.experiments.search_runs import Choice, SearchRuns
from mixtune.experiments.variations import Mix
from mixtune.mixing.calibration import Stages
from mixtune.mixing.caps import CannotFill
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.rates import peak_share
from mixtune.mixing.samplers.adaptive import steering
from mixtune.mixing.schedule import Schedule
from mixtune.report.groups import Group
from mixtune.runs import decision

# Proxies use the even held-out rows. Full runs use the odd ones and another seed, to avoid bias.
_PROXY_BUDGET = 1.75  # Of five full runs; `adaptive` takes up to 1.25, and two more confirm.
_SHRINK = 6
_MIN_TRIALS = 4
_SETTLED = 4  # With this many steps per epoch, overfitting depends only on the number of epochs.
_ADAPTIVE, _VARIED = "adaptive", "best proxy"


@dataclasses.dataclass
class _Trial:
    names: list[str]  # Several rules can give the same shares.
    mix: Mix
    schedule: Schedule  # Of the full run.
    loss: float

    def record(self) -> dict[str, Any]:
        shares, stages = self.schedule.shares, self.schedule.stages
        return {"name": self.names[0], "weights": shares, "stages": stages, "loss": self.loss}


class _Proxies:
    def __init__(self, runs: SearchRuns) -> None:
        settings, self._runs = runs.config.search, runs
        self.steps = settings.proxy_steps or max(1, runs.steps // _SHRINK)
        self.most = settings.trials or max(_MIN_TRIALS, int(_PROXY_BUDGET * runs.steps / self.steps))
        self.trials: list[_Trial] = []
        self._shrunk = _shrunk(runs, self.steps)

    def best(self) -> _Trial:
        return min(self.trials, key=lambda trial: trial.loss)

    def add(self, name: str, mix: Mix, schedule: Schedule) -> None:
        """Unless the same shares were tried already."""
        runs = self._runs
        for trial in self.trials:
            if _are_alike(trial.schedule, schedule):
                trial.names.append(name)
                return
        choice = _staged(runs, decision.listed(schedule.stages))
        choice.keys |= self._shrunk
        loss = runs.proxy(len(self.trials) + 1, choice, self.steps)
        self.trials.append(_Trial([name], mix, schedule, loss))


def _shrunk(runs: SearchRuns, steps: int) -> dict[str, Any]:
    """The keys that make a run of so many steps a small copy of the full run."""
    train, scale = runs.config.train, min(1.0, steps / runs.steps)
    keys: dict[str, Any] = {"train.subset": train.subset * scale}
    if train.warmup >= 1:
        keys["train.warmup"] = min(train.warmup / runs.steps, 0.999)
    # An epoch of a step or two overfits less than the full run's, so the learning rate is raised. The power
    # is the one at which distilgpt2's proxies ranked mixtures as its full runs did.
    rows = min((runs.sources[name].rows for name in runs.targets if name in runs.trained), default=math.inf)
    full, small = (min(_SETTLED, part * rows / train.batch_size) for part in (1, scale))
    keys["train.lr"] = float(f"{train.lr * (full / small) ** 0.25:.4g}") if small < full else train.lr
    # The shares keep to the caps already, which on so few rows could round to no draw at all.
    capped = [name for name in runs.trained if runs.config.mixture.sources[name].max_epochs]
    return keys | {f"mixture.sources.{name}.max_epochs": None for name in capped}


def search(runs: SearchRuns) -> Found:
    config, proxies, seeds = runs.config, _Proxies(runs), runs.config.search.seeds
    numbers = range(1, (seeds or 1) + 1)
    console.say(
        f"A run of sampler=adaptive, up to {proxies.most} proxy runs of {proxies.steps} steps, and then "
        + (f"{seeds} seeds of the best and of every rule." if seeds else "the best rule and the best proxy.")
    )
    steered = runs.confirm(_ADAPTIVE, Choice("adaptive", {"train.eval_sources": runs.targets}), numbers[:1])
    decided = decision.read(steered.runs[0].folder) or {}
    findings = {name: steering.Finding(**fields) for name, fields in decided["targets"].items()}
    rows = {name: runs.sources[name].rows for name in runs.trained}
    run = steering.Run(rows, runs.steps, config.train.batch_size, peak_share(config.train, runs.steps))
    replay = Choice("staged", {"sampler.stages": [Stage(**stage) for stage in decided["stages"]]})
    proxies.add(_ADAPTIVE, Mix(steering.amounts(findings, run), True), _schedule(runs, replay))
    rules = _rules(runs)
    for name, choice in list(rules.items()):
        try:
            schedule = _schedule(runs, choice)
        except UserError as error:
            console.notice(f"the rule '{name}' is left out: {error}")
            del rules[name]
        else:
            proxies.add(name, Mix(schedule.shares, False), schedule)
    _vary(runs, proxies, findings, run)

    named = {name: trial for trial in proxies.trials for name in trial.names}
    best_rule = min(rules, key=lambda name: named[name].loss)
    groups = {_ADAPTIVE: steered}
    steered.runs += runs.confirm(_ADAPTIVE, replay, numbers[1:]).runs
    for trial in proxies.trials:
        if (names := [name for name in trial.names if name in rules]) and (seeds or best_rule in names):
            groups |= dict.fromkeys(names, runs.confirm(names[0], rules[names[0]], numbers))
    if varied := [trial for trial in proxies.trials if not {_ADAPTIVE, *rules} & set(trial.names)]:
        named[_VARIED] = min(varied, key=lambda trial: trial.loss)
        stages = decision.listed(named[_VARIED].schedule.stages)
        groups[_VARIED] = runs.confirm(_VARIED, _staged(runs, stages), numbers)
    return _result(runs, proxies, groups, named, list(rules), decided["cost"])


def _rules(runs: SearchRuns) -> dict[str, Choice]:
    rules = {
        "uniform": Choice("weights", {f"mixture.sources.{name}.weight": 1.0 for name in runs.trained}),
        "proportional": Choice("proportional"),
        "temperature 0.5": Choice("temperature"),
        "unimax": Choice("unimax"),
    }
    if 0 < len(only := [name for name in runs.trained if name in runs.targets]) < len(runs.trained):
        rules["targets only"] = _staged(runs, [(runs.steps, dict.fromkeys(only, 1.0))])
    return rules


def _vary(
    runs: SearchRuns, proxies: _Proxies, findings: dict[str, steering.Finding], run: steering.Run
) -> None:
    moves = variations.moves(findings, run, runs.config.search.concentration, runs.config.seed)
    # A move may change nothing, so the bound ends a search that has nowhere left to go.
    for name, move in itertools.islice(moves, 10 * proxies.most):
        if len(proxies.trials) >= proxies.most:
            return
        mix = move(proxies.best().mix)
        stages = steering.arrange(mix.amounts, findings if mix.targets_last else (), run)
        try:
            proxies.add(name, mix, _schedule(runs, _staged(runs, stages)))
        except CannotFill:
            continue  # The sources' own max_epochs rule this move out.


def _result(
    runs: SearchRuns,
    proxies: _Proxies,
    groups: dict[str, Group],
    named: dict[str, _Trial],
    rules: list[str],
    pilot: float,
) -> Found:
    from scipy.stats import spearmanr

    metric = runs.config.report.metric
    means = {name: group.mean(metric) for name, group in groups.items()}
    pairs = np.array(list({(named[name].loss, mean) for name, mean in means.items()}))
    correlation = float(spearmanr(*pairs.T).statistic) if np.ptp(pairs, axis=0).all() else 0.0
    full = len({run.folder.path for group in groups.values() for run in group.runs})
    cost = full + pilot + len(proxies.trials) * proxies.steps / runs.steps

    searched = min((name for name in groups if name not in rules), key=means.__getitem__)
    anchor = min((name for name in groups if name in rules), key=means.__getitem__)
    estimated = {
        name: (named[name].schedule, means[anchor] + named[name].loss - named[anchor].loss)
        for name in rules
        if name not in groups
    }
    groups[SEARCHED] = groups[searched] if searched == _ADAPTIVE else groups.pop(searched)
    groups[SEARCHED].varied = {"mixture": f"{SEARCHED} ({searched})"}
    leads = all(named[searched].loss < named[name].loss for name in rules)
    trials = [trial.record() for trial in proxies.trials]
    return Found("refine", groups, rules, trials, correlation, cost, estimated, leads)


def _schedule(runs: SearchRuns, choice: Choice) -> Schedule:
    config = runs.child(choice, {"train.steps": runs.steps})[0]
    return make_schedule(config.sampler, config.mixture, config.train, config.seed, runs.sources)


def _staged(runs: SearchRuns, stages: Stages) -> Choice:
    mixture = runs.child(Choice("staged"), {})[0].mixture
    return Choice("staged", {"sampler.stages": decision.as_config(mixture, stages)})


def _are_alike(first: Schedule, second: Schedule) -> bool:
    return first.ends == second.ends and all(
        math.isclose(share, second.shares_at(end)[name], rel_tol=0.03, abs_tol=1e-3)
        for end in first.ends
        for name, share in first.shares_at(end).items()
    )
