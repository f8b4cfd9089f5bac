"""The one entrypoint: arguments in, a task run, an exit status out."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mixtune import console
from mixtune.config import advice, compose, overrides, reference
from mixtune.errors import UserError, explain
from mixtune.experiments import submitting
from mixtune.launch import forkserver, outside, stop
from mixtune.launch.forkserver import library_defaults


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See mixtune --help.")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    flags = [
        parser.add_argument("--help", "-h", nargs="?", const=""),
        parser.add_argument("--version", action="store_true"),
        parser.add_argument("--multirun", "-m", action="store_true"),
        parser.add_argument("--config-dir", "-cd"),
        parser.add_argument("--from", dest="earlier"),
        parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"]),
        parser.add_argument("--package", "-p"),
        parser.add_argument("--resolve", action="store_true"),
        parser.add_argument("--info", "-i", nargs="?", const="all"),
    ]
    # The deepspeed and torch.distributed.launch commands add it, and set LOCAL_RANK as well.
    parser.add_argument("--local-rank", "--local_rank", type=int)
    # Hydra's own parser rejects a flag between two overrides.
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    for word in (word for word in unknown if word.startswith("-")):
        flag, _, value = word.partition("=")
        following = [*argv, ""][argv.index(word) + 1]
        if word == flag and not re.match(r"--?[a-z]|[\w.]+=", following):
            value = following
        overrides.refuse_credential(flag, value)
        names = [action.option_strings[0] for action in flags]
        hint = advice.for_flag(flag, value, names, overrides.groups([compose.CONF]))
        raise UserError(f"unknown flag {flag}. {hint}")
    arguments.overrides += unknown
    return arguments


def _from_folder(arguments: argparse.Namespace) -> argparse.Namespace:
    from mixtune.runs import repeating

    stored = _parse(repeating.arguments(arguments.earlier, arguments.overrides, arguments.multirun))
    flags = {name: value for name, value in vars(arguments).items() if value and name != "overrides"}
    return argparse.Namespace(**vars(stored) | flags)


def main() -> None:
    stop.install()
    try:
        execute(sys.argv[1:])
    except KeyboardInterrupt as error:
        _exit(130, "interrupted.", error)
    except UserError as error:
        _exit(2, str(error), error)
    except Exception as error:
        _exit(1, explain(error), error)


def _exit(status: int, message: str, error: BaseException) -> NoReturn:
    console.error("\n".join([message.rstrip(), *getattr(error, "__notes__", ())]))
    sys.exit(status)


def execute(argv: Sequence[str]) -> Path | None:
    """Do what the arguments say. Returns the folder of the run or the sweep, if they make one."""
    arguments = _parse(argv)
    if arguments.earlier:
        arguments = _from_folder(arguments)
    folders = compose.search_folders(arguments.config_dir)
    if arguments.help is not None:
        console.say(reference.help_text(arguments.help, folders))
        return None
    if arguments.version:
        from importlib.metadata import version

        console.say(f"mixtune {version('mixtune')}")
        return None
    os.environ.update(library_defaults() | dict(os.environ))
    if not outside.rank():
        forkserver.fork_servers()
    cleaned = compose.clean(arguments.overrides, folders)
    command = ["mixtune", "--config-dir", str(folders[0])] if arguments.config_dir else ["mixtune"]
    command += overrides.last_wins(arguments.overrides)
    if arguments.cfg or arguments.info:
        names = ("cfg", "package", "info")
        flags = [f"--{name}={value}" for name in names if (value := getattr(arguments, name))]
        if arguments.resolve:
            flags.append("--resolve")
        _hydra(lambda composed: None, folders, [*flags, *cleaned])
        return None
    if arguments.multirun:
        return _multirun(cleaned, arguments.config_dir)
    return _single_run(command, cleaned, folders)


def _hydra(function: Callable[[DictConfig], Any], folders: Sequence[Path], argv: Sequence[str]) -> None:
    # Hydra then raises errors instead of printing a traceback and exiting.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    sys.argv = ["mixtune", "--config-path", str(folders[0]), *argv]
    compose.register()
    with compose.readable_errors():
        hydra.main(config_path=None, config_name=compose.PRIMARY, version_base="1.3")(function)()


def _single_run(command: list[str], cleaned: list[str], folders: Sequence[Path]) -> Path | None:
    has_folder = "hydra.run.dir" in map(overrides.key_of, cleaned)
    if outside.rank() is not None and not has_folder:
        raise UserError("under torchrun or Slurm, set hydra.run.dir to a folder that all nodes share.")
    if outside.rank():
        outside.follow()
        return None

    jobs: list[tuple[DictConfig, Path]] = []

    def collect(composed: DictConfig) -> None:
        # The job runs after Hydra returns, or Hydra would add a line of its own to every error.
        jobs.append((composed, Path(HydraConfig.get().runtime.output_dir)))

    with nullcontext() if outside.rank() is None else outside.lead():
        _hydra(collect, folders, cleaned)
        ((composed, path),) = jobs
        try:
            command = command if has_folder else [*command, f"hydra.run.dir={path}"]
            if elsewhere := submitting.submitted(composed, command, path, has_folder):
                return elsewhere
            if composed.pipeline.get("stages"):
                _pipeline(composed, path, command, cleaned, folders)
            else:
                _task(composed, path, command)
        finally:
            with suppress(OSError):
                if not has_folder and os.listdir(path) == [".lock"]:
                    (path / ".lock").unlink()
                path.rmdir()  # Hydra made it; it stays only if something was written.
    return path


def _task(composed: DictConfig, path: Path, command: list[str]) -> None:
    config = compose.resolve(composed)
    # Imported only now, so that a config error is quick.
    from mixtune import tasks
    from mixtune.runs.folder import RunFolder

    tasks.module(config.task).run(config, RunFolder(path), command)


def _pipeline(
    composed: DictConfig, path: Path, command: list[str], cleaned: list[str], folders: Sequence[Path]
) -> None:
    if outside.rank() is not None:
        raise UserError("a pipeline starts its own ranks. Run it once, without torchrun or srun.")
    from mixtune.experiments import pipeline
    from mixtune.runs.folder import RunFolder

    pipeline.run(composed, RunFolder(path), command, cleaned, folders)


def _multirun(cleaned: list[str], config_dir: str | None) -> Path:
    if outside.rank() is not None:
        raise UserError("a sweep starts its own ranks. Run it once, without torchrun or srun.")
    from mixtune.experiments import sweep

    return sweep.run(cleaned, config_dir)
