"""`task=search`: train with `sampler=adaptive` and with each usual rule, and name the best."""

import copy
import dataclasses
import json
from typing import Any

from mixtune import console
from mixtune.config import chosen
from mixtune.config.keys import default
from mixtune.config.overrides import key_of, override
from mixtune.config.sampler import Sampler
from mixtune.config.schema import Config
from mixtune.config.tasks import Search
from mixtune.config.training import known_goal
from mixtune.errors import JobFailed, UserError
from mixtune.experiments import children, search_result
from mixtune.experiments.search_result import ADAPTIVE
from mixtune.mixing.calibration import Brief
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.samplers.adaptive import aim
from mixtune.report.groups import Group
from mixtune.report.runs import Run
from mixtune.runs import continuing
from mixtune.runs.folder import RunFolder
from mixtune.tasks import prepare

Choice = tuple[str, dict[str, Any]]  # An option of the `sampler` group, and its keys.


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    check(config)
    summary = folder.summary()
    if search_result.show_earlier(folder):
        return
    # All of its runs share the settings that it began with. They are compared at their last step.
    began = chosen.values(folder.read_config()) if "fingerprints" in summary else {"train.select": "last"}
    config = chosen.filled(config, began)
    planned = prepare.make(config, continuing.versions(config, folder, parent=folder))
    config, metric = planned.config, _metric(config)
    fingerprints = {name: source.fingerprint for name, source in planned.sources.items()}
    for name, earlier in summary.get("fingerprints", {}).items():
        if fingerprints.get(name, earlier) != earlier:
            raise UserError(
                f"source '{name}' has other tokens than when the search in {folder.path} began, and one "
                "search cannot span both. Choose another hydra.run.dir."
            )
    choices, groups = _choices(planned, command), {}
    with children.parent_run(config.tracking, folder, "search", command):
        folder.write_config(config)
        folder.update_summary(fingerprints=fingerprints)
        planned.show()
        for name, choice in choices.items():
            groups[name] = Group([], {"mixture": name})
            for seed in ((config.seed + number) % 2**32 for number in range(config.search.seeds or 1)):
                child = children.run_child(
                    folder, f"{name} seed={seed}", *_child(planned, choice, seed, command), quiet=True
                )
                if child.summary()["status"] != "finished":
                    raise JobFailed(f"the search stopped, as '{name}' failed.")
                if (value := child.summary()["metrics"].get(metric)) is None:
                    raise UserError(f"report.metric: the run in {child.path} has no {metric}.")
                console.say(f"   {metric} {value:.4f}")
                groups[name].runs.append(Run(child))
        search_result.write(config.mixture, metric, folder, groups)


def _metric(config: Config) -> str:
    return config.train.select_by if config.report.metric == "eval/loss" else config.report.metric


def check(config: Config) -> None:
    if (trained := len(config.mixture.trained)) < 2:
        raise UserError(f"a search needs two or more sources whose weight is not 0, and has {trained}.")
    measure, _, source = (metric := _metric(config)).removeprefix("eval/").partition("/")
    is_measured = measure in ("loss", *config.objective.measures) and source in ("", *config.mixture.sources)
    if not (metric.startswith("eval/") and is_measured and known_goal(metric)):
        raise UserError(
            f"a search goes by a measure of the holdouts, such as eval/loss or eval/loss/<source>, and not "
            f"by {metric}. To compare by that, sweep: -m sampler=adaptive,unimax train.select=last."
        )
    if not config.sampler.is_default or config.sampler.runs_own_code:
        console.notice("a search chooses the shares itself; the sampler only sets the length of its runs.")


def _choices(planned: prepare.Plan, command: list[str]) -> dict[str, Choice]:
    """Of rules that come to the same shares, the first."""
    config, sources = _child(planned, (ADAPTIVE, {}), 0, command)[0], planned.sources
    targets = aim.targets(Brief.of(config, planned.schedule, sources))
    if missing := [name for name in targets if not len(sources[name].holdout)]:
        raise UserError(f"a search compares on a holdout. Raise mixture.sources.{missing[0]}.holdout.")
    rules: dict[str, Choice] = {
        "uniform": ("temperature", {"alpha": 0.0}),
        "proportional": ("proportional", {}),
        "temperature 0.5": ("temperature", {}),
        "unimax": ("unimax", {}),
    }
    if only := {name: 1.0 for name in config.mixture.trained if name in targets}:
        rules["targets only"] = "staged", {"stages": [{"until": 1.0, "weights": only}]}
    distinct: dict[str, str] = {}
    for name, choice in rules.items():
        own = _child(planned, choice, 0, command)[0]
        try:
            shares = make_schedule(own.sampler, own.mixture, own.train, own.seed, sources).shares
        except UserError as error:
            console.notice(f"the rule '{name}' is left out: {error}")
            continue
        if (first := distinct.setdefault(json.dumps([round(x, 2) for x in shares.values()]), name)) != name:
            console.notice(f"the rule '{name}' has the shares of '{first}'.")
    return {ADAPTIVE: (ADAPTIVE, {})} | {name: rules[name] for name in distinct.values()}


def _child(planned: prepare.Plan, choice: Choice, seed: int, command: list[str]) -> tuple[Config, list[str]]:
    """One run's config, and the command that would run it by itself."""
    own, (kind, settings) = planned.config.sampler, choice
    config = dataclasses.replace(copy.deepcopy(planned.config), search=Search(), task="train", seed=seed)
    config.sampler = Sampler.of(kind, batching=own.batching, **settings)
    # Every mixture gets the same number of steps, whatever `train.epochs` would mean for it.
    train: dict[str, Any] = {"steps": planned.schedule.steps, "until": None, "select_by": _metric(config)}
    if config.train.eval_part == "all" and any(source.evaluates_all for source in planned.sources.values()):
        train["eval_part"] = "odd"  # The pilot needs rows that are not reported.
    config.train = dataclasses.replace(config.train, **train)
    keys: dict[str, Any] = {"sampler": kind, "task": "train", "seed": seed}
    keys |= {f"train.{key}": value for key, value in train.items()}
    for field in dataclasses.fields(own):
        if getattr(own, field.name) != default(field) and field.name not in ("kind", "batching"):
            keys[f"sampler.{field.name}"] = default(field)
    keys |= {f"sampler.{key}": value for key, value in settings.items()}
    if config.mixture.stages:
        keys["mixture.stages"] = config.mixture.stages = []
    for name, source in config.mixture.trained.items():
        keys[f"mixture.sources.{name}.weight"] = source.weight = None
    kept = [
        x
        for x in command
        if (key := key_of(x) or "") not in keys and not key.startswith(("search.", "hydra.run.dir"))
    ]
    return config, kept + [override(key, value) for key, value in keys.items()]
