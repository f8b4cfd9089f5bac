"""Find run folders, and read of each what a comparison needs."""

import collections
import functools
import glob
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mixtune import console
from mixtune.config.overrides import OF_A_STAGE
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.runs import settings, stored
from mixtune.runs.folder import REPLACED, TRAIN, RunFolder

# outputs/, a sweep or a search, a job; and one to spare for a folder of the user's.
_MAX_DEPTH = 3
OF_REPLIES = ("reward/", "length/", "entropy/", "cut_off/", "equal_groups/")


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.summary = folder.summary()
        # A job whose config was refused has none.
        has_config = folder.config_file.exists() or self.summary["status"] == "finished"
        self.config: Config | None = folder.read_config() if has_config else None
        self.settings = _settings(folder, self.config) if self.config else {}
        # Under the first two releases, a later `task=infer` replaced the `command`.
        command = self.summary.get("training_command") or self.summary.get("command", [])
        self.command = [word for word in command if "hydra.run.dir=" not in word]
        self.seed = self.config.seed if self.config else None
        self.plan = folder.plan() if folder.plan_file.exists() else {"sources": {}, "stages": []}
        self.sources = self.plan["sources"]
        metrics = self.summary["metrics"]
        self.metrics = {name: value for name, value in metrics.items() if isinstance(value, int | float)}

    @property
    def has_results(self) -> bool:
        """Whether it can be ranked. A finished training can, even if a later inference failed."""
        statuses = {name: stage["status"] for name, stage in (self.summary.get("stages") or {}).items()}
        if TRAIN in statuses:
            return statuses[TRAIN] == "finished"
        if self.config and self.config.only_scores and "finished" in statuses.values():
            return True
        # Before stages had a status, only a finished training put its last step among the metrics.
        return self.summary["status"] == "finished" or "step" in self.metrics

    @functools.cached_property
    def _history(self) -> tuple[dict[str, dict[int, float]], collections.Counter[str]]:
        curves: dict[str, dict[int, float]] = collections.defaultdict(dict)
        rows: collections.Counter[str] = collections.Counter()
        for record in self.folder.metrics():
            rows.update(record.get("rows", {}))
            for name, value in record.items():
                is_drawn = name == "loss" or name.startswith(
                    ("eval/loss", "eval/reward/", "eval/kl/", *OF_REPLIES)
                )
                if is_drawn and isinstance(value, int | float) and math.isfinite(value):
                    curves[name][record["step"]] = value
        return dict(curves), rows

    @functools.cached_property
    def before(self) -> dict[str, float]:
        """The metrics before training, under the same names as the final ones."""
        return self.folder.before_training()

    def curve(self, name: str) -> dict[int, float]:
        return self._history[0].get(name, {})

    def realised(self, source: str) -> float:
        rows = self._history[1]
        return rows[source] / max(rows.total(), 1)

    def predictions(self, limit: int) -> Iterator[tuple[str, dict[str, Any]]]:
        """The first records of each inference, with its name."""
        for name, file in self.folder.predictions_files().items():
            yield from ((name, record) for record in stored.predictions(file, limit))

    def evaluated_on(self) -> str:
        """What its `eval/loss` was measured on."""
        assert self.config
        held_out = [name for name in self.sources if f"eval/loss/{name}" in self.metrics]
        names = sorted(self.config.train.eval_sources or held_out)
        part = self.settings.get("train.eval_part")
        planned = [self.sources.get(name, {}) for name in names]
        fingerprints = [source.get("holdout_fingerprint", source.get("fingerprint")) for source in planned]
        return json.dumps([part and part.value, fingerprints])


def _settings(folder: RunFolder, config: Config) -> dict[str, settings.Setting]:
    """In a pipeline's stage, those of the stages before it take the place of the paths to their results."""
    by_key = settings.settings(config)
    for earlier in folder.summary().get("stage", {}).get("after", ()):
        other = RunFolder(folder.path.with_name(earlier))
        if other.config_file.exists():
            prefix = f"{OF_A_STAGE}{other.summary().get('stage', {}).get('name')}."
            by_key = {key: x for key, x in by_key.items() if f"/{earlier}/" not in f"{x.value}/"}
            for key, setting in _settings(other, other.read_config()).items():
                if key != "seed":
                    by_key[key if key.startswith(OF_A_STAGE) else prefix + key] = setting
    return by_key


def find_runs(places: Iterable[str | Path]) -> list[Run]:
    folders: dict[Path, None] = {}
    for place in map(str, places):
        matches = [place] if Path(place).exists() else sorted(glob.glob(place))
        paths = [folder for match in matches for folder in _run_folders(Path(match), _MAX_DEPTH)]
        if not paths:
            raise UserError(f"there is no run in {place}. Set report.runs to run or sweep folders.")
        folders |= dict.fromkeys(folder.resolve() for folder in paths)
    runs = []
    for folder in folders:
        try:
            runs.append(Run(RunFolder(folder)))
        except UserError as error:
            console.notice(f"{folder} is left out: {error}")
    return [run for run in runs if run.config is None or run.config.task not in ("plan", "prepare")]


def _is_replaced(path: Path) -> bool:
    return path.name == REPLACED and (path.parent / "summary.json").is_file()


def _run_folders(path: Path, depth: int) -> Iterator[Path]:
    if (path / "summary.json").is_file():
        try:
            summary = RunFolder(path).summary()
            # A pipeline is compared by its last scores, unless its stages are named.
            if depth < _MAX_DEPTH and not summary.get("stage", {}).get("is_last", True):
                return
            is_run = "kind" not in summary
        except UserError:
            # A damaged run is reported when it is read. The file may also be a sweep's, or another program's.
            is_run = (path / ".lock").exists() or RunFolder(path).plan_file.exists()
            is_run = is_run and not any(path.glob("*/summary.json"))
        if is_run:
            yield path
            return
    # MLflow's artifacts are copies of run folders.
    if depth and path.is_dir() and path.name != "mlartifacts" and not _is_replaced(path):
        for inner in sorted(path.iterdir()):
            yield from _run_folders(inner, depth - 1)
