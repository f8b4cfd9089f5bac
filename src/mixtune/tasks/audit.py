"""`task=audit`, and the part of it that `task=plan` shows."""

import shlex

from mixtune import console, files
from mixtune.audit import checks, doubts, output, page
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.imports import require_extra
from mixtune.runs.folder import RunFolder

_IN_A_PLAN = 10_000  # Examples, of all sources together.


def check(config: Config) -> None:
    if not config.mixture.sources:
        raise UserError("mixture.sources is empty. Choose a mixture, such as mixture=file.")
    if config.benchmark.tasks:
        require_extra("benchmark", "benchmark.tasks")


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    check(config)
    info = doubts.find_model(config)
    with folder.claim():
        audit = checks.read(config)
        checks.run(audit)
        doubts.run(audit, config, info)
        output.write(audit, folder.path / "audit.json")
        lists = output.write_lists(audit, folder.path / "exclude", config.cache_dir)
        overrides = {shlex.quote(override): records for override, records in lists.items()}
        files.write_text(folder.path / "audit.html", page.render(audit, overrides))
    output.show(audit)
    console.say(f"\nThe examples are in {folder.path / 'audit.html'}")
    if overrides:
        console.say(f"To train without {sum(overrides.values()):,} of these records, add:")
        console.say("\n".join(f"  {override}" for override in overrides))


def preview(config: Config) -> None:
    most = max(_IN_A_PLAN // len(config.mixture.sources), 100)
    try:
        checks.run(audit := checks.read(config, most))
    except UserError as error:  # The tokens may be in the cache when their stream is out of reach.
        console.notice(f"the quick checks of the data are skipped: {error}")
        return
    whole = all(source.is_whole for source in audit.collections)
    scope = "the records" if whole else f"the first {most:,} examples of each source"
    console.say(f"\nQuick checks of {scope}; task=audit does more, and lists what it finds:")
    output.show(audit)
