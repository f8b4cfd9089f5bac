"""`mixtune.run` and `mixtune.load`.

`run` starts the command itself, in a process of its own. So the two cannot differ, and Hydra, logging, signal
handlers and the patches that mixtune makes to libraries never reach the caller's process.
"""

import dataclasses
import html
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mixtune.api import functions, given, process
from mixtune.config.schema import Config
from mixtune.config.training import model_in
from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder

__all__ = ["load", "run"]

Place = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Run:
    """A run folder. Each attribute is read when it is asked for."""

    folder: Path

    @property
    def model(self) -> Path:
        """The trained model's folder. Of a pipeline, that of its last training."""
        with suppress(UserError):
            if (path := Path(model_in(str(self.folder), ""))) != self.folder:
                return path
        raise FileNotFoundError(f"{self.folder} has no model/, as no training has finished in it.")

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics in summary.json: those of the exported step and of each inference."""
        return RunFolder(self.folder).summary()["metrics"]

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, one a step."""
        return RunFolder(self.folder).metrics()

    def _repr_html_(self) -> str | None:
        """A notebook shows the folder's report, if it has one."""
        if not (report := self.folder / "report.html").exists():
            return None
        page = html.escape(report.read_text("utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 600px; border: 0"></iframe>'


def load(folder: Place) -> Run:
    """The run, sweep or report in `folder`."""
    stored = RunFolder(Path(folder).expanduser())
    if not (stored.summary_file.exists() or (stored.path / "report.html").exists()):
        raise UserError(f"{stored.path} holds no run: it has no summary.json.")
    stored.summary()  # Raises if the summary is damaged or from a later release.
    return Run(stored.path)


def run(
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    sources: Mapping[str, Any] | None = None,
    score: Any = None,
    folder: Place | None = None,
    config_dir: Place | None = None,
) -> Run:
    """Do what the `mixtune` command does, and wait for it.

    `overrides` maps config keys and groups to values, or lists the command's arguments as they are typed.
    A transform, a scorer or a reward may be given as the function itself.
    `sources` maps names to records to train on, and `score` has those of `inference.data`. Each is a Dataset,
    a DataFrame, or dicts or strings. The same call on the same `folder` continues an interrupted run.

    A mistake in the config or the data raises ValueError, and a job that fails raises RuntimeError.
    """
    if isinstance(overrides, str):
        raise TypeError("overrides must be a dict, or a list of arguments such as ['train.lr=1e-4'].")
    if sources is not None and not isinstance(sources, Mapping):
        raise TypeError("sources must map names to records, as in {'data': records}.")
    with tempfile.TemporaryDirectory(prefix="mixtune-") as scratch:
        tables = {given.source_key(name): records for name, records in (sources or {}).items()}
        if score is not None:
            tables["inference.data"] = score
        paths = {key: given.write(tables[key], key, Path(scratch, str(at))) for at, key in enumerate(tables)}
        if isinstance(overrides, Mapping):
            overrides = functions.named(overrides, os.fspath(overrides.get("cache_dir", Config().cache_dir)))
        request = {
            "overrides": overrides if isinstance(overrides, Mapping) else list(overrides),
            "files": paths,
            "folder": folder and Path(folder).expanduser().absolute(),
            "config_dir": config_dir,
        }
        return Run(Path(process.call(request, Path(scratch)) or "."))
