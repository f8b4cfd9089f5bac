"""`task=report`: compare runs."""

from mixtune.config.schema import Config
from mixtune.report import output
from mixtune.runs.folder import RunFolder


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    output.write(config.report, config.report.runs or [output.default_place(folder)], folder)
