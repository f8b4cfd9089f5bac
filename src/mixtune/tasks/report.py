"""`task=report`: compare runs."""

from contextlib import suppress

from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.report import output, trail
from mixtune.runs.folder import RunFolder


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    places = [*config.report.runs] or [str(output.default_place(folder))]
    if len(places) == 1 and _is_pipeline(RunFolder(places[0])):
        trail.write(RunFolder(places[0]), folder)
    else:
        output.write(config.report, places, folder)


def _is_pipeline(folder: RunFolder) -> bool:
    with suppress(UserError):  # The comparison says what is damaged.
        return "pipeline" in folder.summary()
    return False
