"""The runs of a mixture search: proxies on the even held-out rows, and full runs on the odd."""

import copy
import dataclasses
import functools
import shutil
from collections.abc import Iterable
from typing import Any

from mixtune import console
from mixtune.config.keys import default
from mixtune.config.overrides import key_of, override
from mixtune.config.sampler import Sampler
from mixtune.config.schema import Config
from mixtune.config.tasks import Search
from mixtune.config.training import absolute_if_local
from mixtune.data.prepared import PreparedSource
from mixtune.errors import JobFailed
from mixtune.experiments import children
from mixtune.report.groups import Group
from mixtune.report.runs import Run
from mixtune.runs import settings
from mixtune.runs.folder import RunFolder
from mixtune.runs.stored import Damaged

# Enough points on a confirming run's curve to say when it reached a loss.
_EVALUATIONS = 10


@dataclasses.dataclass
class Choice:
    """What a run mixes by: an option of the `sampler` group, and the config keys that go with it."""

    sampler: str
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class SearchRuns:
    config: Config
    folder: RunFolder
    command: list[str]
    sources: dict[str, PreparedSource]
    trained: list[str]
    targets: list[str]
    steps: int

    def proxy(self, trial: int, choice: Choice, steps: int) -> float:
        """Train briefly. All trials share a seed, so that only the mixture differs."""
        keys: dict[str, Any] = {"train.steps": steps, "train.eval_part": "even", "train.eval_every": 0}
        keys |= {"tracking.log_model": False, "tracking.register_model": None}
        model = self.config.model
        if self.config.search.proxy_model:
            keys |= {"model.name": absolute_if_local(self.config.search.proxy_model), "model.revision": None}
            if not model.tokenizer._target_:
                # Other tokens would pack into other rows, and the even ones would overlap the odd.
                keys["model.tokenizer.name"] = model.tokenizer.name or model.name
        folder = self._train(f"proxy {trial}", choice, keys)
        # Only its loss is wanted, and a dozen models would fill a disk.
        for heavy in (folder.checkpoints, folder.model, folder.adapter):
            shutil.rmtree(heavy, ignore_errors=True)
        return folder.summary()["metrics"][self.config.report.metric]

    def confirm(self, name: str, choice: Choice, numbers: Iterable[int]) -> Group:
        """Train in full, on seeds and held-out rows that no proxy saw. `numbers` count seeds from 1."""
        keys = {"train.steps": self.steps, "train.eval_part": "odd"}
        keys["train.eval_every"] = max(1, self.steps // _EVALUATIONS)
        seeds = [(self.config.seed + number) % 2**32 for number in numbers]
        folders = [self._train(f"{name} seed={seed}", choice, keys | {"seed": seed}) for seed in seeds]
        return Group([Run(folder) for folder in folders], {"mixture": name})

    def child(self, choice: Choice, overrides: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
        """A run's config, and the overrides that make it from the search's."""
        config = dataclasses.replace(copy.deepcopy(self.config), search=Search())
        config.sampler = Sampler.of(choice.sampler, batching=config.sampler.batching)
        keys: dict[str, Any] = {"task": "train", "train.until": None, **overrides}
        for field in dataclasses.fields(self.config.sampler):  # Undo the search's own, for the command.
            is_set = getattr(self.config.sampler, field.name) != default(field)
            if is_set and field.name not in ("kind", "batching"):
                keys[f"sampler.{field.name}"] = default(field)
        if config.mixture.stages:
            keys["mixture.stages"] = []
        keys |= {f"mixture.sources.{name}.weight": None for name in self.trained} | choice.keys
        for key, value in keys.items():
            *sections, last = key.split(".")
            if sections[:2] == ["mixture", "sources"]:
                setattr(config.mixture.sources[".".join(sections[2:])], last, value)
            elif hasattr(section := functools.reduce(getattr, sections, config), last):
                setattr(section, last, value)
        return config, {"sampler": choice.sampler, **keys}

    def _train(self, name: str, choice: Choice, overrides: dict[str, Any]) -> RunFolder:
        config, keys = self.child(choice, overrides)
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
        kept = [word for word in self.command if key_of(word) not in dropped]
        return kept + [override(key, value) for key, value in keys.items()]
