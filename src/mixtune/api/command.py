"""The process of `mixtune.run`: its request becomes the command's arguments."""

import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from mixtune import cli, files
from mixtune.api import process
from mixtune.config import compose, overrides
from mixtune.config.schema import Config
from mixtune.data.store import cache
from mixtune.errors import UserError
from mixtune.launch import forkserver, jobs, outside, stop
from mixtune.runs.settings import parse_overrides


def arguments(request: dict[str, Any]) -> list[str]:
    typed, config_dir = request["overrides"], request["config_dir"]
    if isinstance(typed, dict):
        typed = list(overrides.from_values(typed, overrides.groups(compose.search_folders(config_dir))))
    given = parse_overrides(typed)
    is_new = not any(word.startswith("--from") for word in typed)
    added = ["--config-dir", config_dir] if config_dir else []
    if (
        any(key.startswith("mixture.") for key in request["files"])
        and is_new
        and _has_sample(given, config_dir)
    ):
        added.append("mixture=none")
    cache_dir = overrides.value_of(given["cache_dir"]) if "cache_dir" in given else Config().cache_dir
    cache_dir = os.path.expanduser(cache_dir)
    for key, file in request["files"].items():
        if f"{key}.path" in given:
            raise UserError(f"{key} is given both as records and as {key}.path. Remove one.")
        added.append(overrides.override(f"{key}.path", _move_to_cache(Path(file), cache_dir)))
    if request["folder"]:
        key = "hydra.sweep.dir" if {"-m", "--multirun"} & set(typed) else "hydra.run.dir"
        typed = [*typed, overrides.override(key, Path(request["folder"]))]
    return [*added, *typed]


def _has_sample(given: dict[str, str], config_dir: str | None) -> bool:
    """Whether nothing chooses a mixture, so that the demo's sources would join the given ones."""
    if given.keys() & {"mixture", "pipeline"}:
        return False
    if "experiment" not in given:
        return True
    names = given["experiment"].split(",")
    answers = {compose.chosen("mixture", [f"experiment={name}"], config_dir) == "sample" for name in names}
    if len(answers) > 1:
        raise UserError("only some of these experiments choose a mixture. Set mixture=none, or another.")
    return answers.pop()


def _move_to_cache(file: Path, cache_dir: str) -> Path:
    """The file is named by its hash, so that the same records are the same source in every run."""
    with file.open("rb") as stream:
        path = Path(cache_dir, "given", files.hash_stream(stream).hexdigest() + file.suffix).absolute()
    with cache.writable(cache_dir), files.atomic(path) as scratch:
        shutil.move(file, scratch)
    return path


def _stop_with_the_caller() -> None:
    os.read(0, 1)  # The caller never writes, so this returns when the caller exits.
    os.kill(os.getpid(), signal.SIGTERM)


def main(scratch: Path) -> None:
    stop.install()
    try:
        request = json.loads((scratch / process.REQUEST).read_bytes())
        if not outside.rank():
            forkserver.fork_servers()  # It needs a process without threads.
        threading.Thread(target=_stop_with_the_caller, daemon=True).start()
        sys.stdin = None  # That thread has it.
        folder = cli.execute(arguments(request)) or request["folder"]
        result = {"kind": "done", "value": folder and str(folder)}
    except BaseException as error:
        result = jobs.of_error(error) | {"notes": getattr(error, "__notes__", [])}
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    (scratch / process.OUTCOME).write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
