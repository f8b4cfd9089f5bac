"""`task=search`: fit the loss to the weights of short proxy runs, then test the predicted best fairly."""

import copy
import dataclasses
import functools
import shutil
from typing import Any

import numpy as np

from mixtune import console
from mixtune.config.experiments import Search
from mixtune.config.sampler import Sampler
from mixtune.config.schema import Config
from mixtune.config.training import absolute_if_local
from mixtune.data.prepare import prepare
from mixtune.data.prepared import PreparedSource
from mixtune.errors import JobFailed, UserError, suggest
from mixtune.experiments import children, regression, search_result
from mixtune.mixing.plan import make_schedule
from mixtune.planning import display
from mixtune.report.groups import Group
from mixtune.report.runs import Run
from mixtune.runs import settings
from mixtune.runs.folder import RunFolder
from mixtune.runs.stored import Damaged

# Enough points on a confirming run's curve to say when it reached a loss.
_EVALUATIONS = 10


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    trained = [name for name, source in config.mixture.sources.items() if source.weight != 0]
    _check(config, trained)
    sources = prepare(config)
    _check_targets(config, sources)
    fingerprints = {name: source.fingerprint for name, source in sources.items()}
    for name, earlier in folder.summary().get("fingerprints", {}).items():
        if fingerprints.get(name, earlier) != earlier:
            raise UserError(
                f"source '{name}' has other tokens than when the search in {folder.path} began, and one fit "
                "cannot span both. Choose another hydra.run.dir."
            )
    # Every mixture gets the same number of steps, whatever `train.epochs` would mean for it.
    schedule = make_schedule(config.sampler, config.mixture, config.train, config.seed, sources)
    steps = schedule.steps
    search = _Search(config, folder, command, trained, steps)
    sizes = np.array([sources[name].tokens for name in trained], dtype=float)
    concentration, seed = config.search.concentration, config.seed
    with children.parent_run(config.tracking, folder, "search", command):
        folder.write_config(config)
        folder.update_summary(fingerprints=fingerprints)
        display.show_brief(config.train, sources, schedule)
        console.say(
            f"{config.search.trials} proxy runs of {search.proxy_steps} steps, then "
            f"{4 * config.search.seeds} runs of {steps} steps to confirm."
        )
        weights = np.array(
            [regression.draw(sizes, concentration, seed, n) for n in range(config.search.trials)]
        )
        losses = np.array([search.proxy(trial, drawn) for trial, drawn in enumerate(weights, 1)])
        correlation = regression.rank_correlation(weights, losses)
        best = regression.predict_best(weights, losses, sizes, concentration, seed)
        groups = {
            search_result.SEARCHED: search.confirm(search_result.SEARCHED, "weights", best.tolist()),
            "uniform": search.confirm("uniform", "weights", [1.0] * len(trained)),
            "proportional": search.confirm("proportional", "proportional"),
            "temperature 0.5": search.confirm("temperature 0.5", "temperature"),
        }
        trials = [
            {"weights": dict(zip(trained, drawn, strict=True)), "loss": loss}
            for drawn, loss in zip(weights.tolist(), losses.tolist(), strict=True)
        ]
        search_result.write(config.mixture, config.report.metric, folder, steps, trials, correlation, groups)


def _check(config: Config, trained: list[str]) -> None:
    if len(trained) < 2:
        raise UserError(f"a search needs two or more sources whose weight is not 0, and has {len(trained)}.")
    if config.search.trials <= len(trained):
        raise UserError(
            f"search.trials={config.search.trials} cannot fit the weights of {len(trained)} sources. "
            f"Set it to {4 * len(trained)} or more."
        )
    losses = ["eval/loss", *(f"eval/loss/{name}" for name in config.mixture.sources)]
    if config.report.metric not in losses or not config.report.minimise:
        raise UserError(
            f"report.metric: a search minimises a held-out loss. {suggest(config.report.metric, losses)}"
        )
    if config.train.eval_part != "all":
        raise UserError(
            "a search fits on the even held-out rows and confirms on the odd. Unset train.eval_part."
        )
    if config.sampler.kind != "weights" or config.sampler._target_:
        console.notice("a search chooses fixed weights itself; the sampler only sets the length of its runs.")


def _check_targets(config: Config, sources: dict[str, PreparedSource]) -> None:
    held_out = [name for name, source in sources.items() if len(source.holdout)]
    one = config.report.metric.partition("eval/loss/")[2]
    for name in [one] if one else config.train.eval_sources or held_out or list(sources):
        if len(sources[name].holdout) < 2:
            raise UserError(
                f"source '{name}' has {len(sources[name].holdout)} held-out rows, and a search needs one to "
                f"fit on and another to confirm on. Raise mixture.sources.{name}.holdout."
            )


@dataclasses.dataclass
class _Search:
    config: Config
    folder: RunFolder
    command: list[str]
    trained: list[str]
    steps: int

    @property
    def proxy_steps(self) -> int:
        return self.config.search.proxy_steps or max(1, self.steps // 4)

    def proxy(self, trial: int, weights: np.ndarray) -> float:
        """Train briefly on `weights`. All trials share a seed, so that only the mixture differs."""
        keys: dict[str, Any] = {
            "train.steps": self.proxy_steps,
            "train.eval_part": "even",
            "train.eval_every": 0,
        }
        keys |= {"tracking.log_model": False, "tracking.register_model": None}
        model = self.config.model
        if self.config.search.proxy_model:
            keys |= {"model.name": absolute_if_local(self.config.search.proxy_model), "model.revision": None}
            # Other tokens would pack into other rows, and the even ones would overlap the odd.
            keys |= (
                {}
                if model.tokenizer._target_
                else {"model.tokenizer.name": model.tokenizer.name or model.name}
            )
        folder = self._train(f"proxy {trial}", "weights", weights.tolist(), keys)
        # Only its loss is wanted, and two dozen models would fill a disk.
        for heavy in (folder.checkpoints, folder.model, folder.adapter):
            shutil.rmtree(heavy, ignore_errors=True)
        return folder.summary()["metrics"][self.config.report.metric]

    def confirm(self, name: str, sampler: str, weights: list[float] | None = None) -> Group:
        """Train in full, with seeds and held-out rows that the fit never saw."""
        keys = {"train.steps": self.steps, "train.eval_part": "odd"}
        keys["train.eval_every"] = max(1, self.steps // _EVALUATIONS)
        seeds = [(self.config.seed + number) % 2**32 for number in range(1, self.config.search.seeds + 1)]
        folders = [
            self._train(f"{name} seed={seed}", sampler, weights, keys | {"seed": seed}) for seed in seeds
        ]
        return Group([Run(folder) for folder in folders], {"mixture": name})

    def _train(self, name: str, sampler: str, weights: list[float] | None, keys: dict[str, Any]) -> RunFolder:
        config = dataclasses.replace(copy.deepcopy(self.config), search=Search())
        keys = {"task": "train", "train.until": None, **keys}
        for key, value in keys.items():
            *sections, last = key.split(".")
            setattr(functools.reduce(getattr, sections, config), last, value)
        config.sampler = Sampler(kind=sampler, batching=config.sampler.batching)
        keys = {"sampler": sampler, **keys}
        for field, default in dataclasses.asdict(Sampler(batching=config.sampler.batching)).items():
            if field != "kind" and getattr(self.config.sampler, field) != default:
                keys[f"sampler.{field}"] = default
        for index, source in enumerate(self.trained):
            config.mixture.sources[source].weight = weights[index] if weights else None
            keys[f"mixture.sources.{source}.weight"] = config.mixture.sources[source].weight
        folder = children.run_child(self.folder, name, config, self._command(keys), quiet=True)
        if folder.summary()["status"] != "finished":
            raise JobFailed(f"the search stopped, as '{name}' failed.")
        metric = config.report.metric
        if not isinstance(loss := folder.summary()["metrics"].get(metric), int | float):
            raise Damaged(folder.summary_file, f"it has no {metric}", "remove it and run the search again")
        console.say(f"   {metric} {loss:.4f}")
        return folder

    def _command(self, keys: dict[str, Any]) -> list[str]:
        """The command that would run one child by itself."""
        typed = settings.parse_overrides(self.command)
        dropped = [key for key in typed if key in keys or key.startswith(("search.", "hydra.run.dir"))]
        kept = [word for word in self.command if word.lstrip("+").partition("=")[0] not in dropped]
        return kept + [children.override(key, value) for key, value in keys.items()]
