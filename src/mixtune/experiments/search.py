"""`task=search`: try mixtures in short proxy runs, and confirm the best in full ones."""

from mixtune import console
from mixtune.config import chosen
from mixtune.config.schema import Config
from mixtune.data.prepared import PreparedSource
from mixtune.errors import UserError, suggest
from mixtune.experiments import children, refine, search_result
from mixtune.experiments.search_runs import SearchRuns
from mixtune.mixing.calibration import evaluated
from mixtune.runs import continuing
from mixtune.runs.folder import RunFolder
from mixtune.tasks import prepare


def run(config: Config, folder: RunFolder, command: list[str]) -> None:
    check(config)
    summary = folder.summary()
    if "fingerprints" in summary and summary.get("method") != config.search.method:
        raise UserError(
            f"the search in {folder.path} is of search.method=regmix, which was removed. task=report still "
            "compares its runs. For a new search, choose another hydra.run.dir."
        )
    # All of its runs share the settings that it began with. They are compared at their last step.
    began = chosen.values(folder.read_config()) if "fingerprints" in summary else {"train.select": "last"}
    config = chosen.filled(config, began)
    planned = prepare.make(config, continuing.versions(config, folder, parent=folder))
    config, sources, schedule = planned.config, planned.sources, planned.schedule
    targets = _targets(config, sources)
    fingerprints = {name: source.fingerprint for name, source in sources.items()}
    for name, earlier in summary.get("fingerprints", {}).items():
        if fingerprints.get(name, earlier) != earlier:
            raise UserError(
                f"source '{name}' has other tokens than when the search in {folder.path} began, and one "
                "search cannot span both. Choose another hydra.run.dir."
            )
    # Every mixture gets the same number of steps, whatever `train.epochs` would mean for it.
    runs = SearchRuns(config, folder, command, sources, list(config.mixture.trained), targets, schedule.steps)
    with children.parent_run(config.tracking, folder, "search", command):
        folder.write_config(config)
        folder.update_summary(fingerprints=fingerprints, method=config.search.method)
        planned.show()
        found = refine.search(runs)
        search_result.write(config.mixture, config.report.metric, folder, schedule.steps, found)


def check(config: Config) -> None:
    if (trained := len(config.mixture.trained)) < 2:
        raise UserError(f"a search needs two or more sources whose weight is not 0, and has {trained}.")
    losses = ["eval/loss", *(f"eval/loss/{name}" for name in config.mixture.sources)]
    if config.report.metric not in losses or not config.report.minimise:
        raise UserError(
            f"report.metric: a search minimises a held-out loss. {suggest(config.report.metric, losses)}"
        )
    if config.train.eval_part != "all":
        raise UserError(
            "a search chooses on the even held-out rows and confirms on the odd. Unset train.eval_part."
        )
    if not config.sampler.is_default or config.sampler.runs_own_code:
        console.notice("a search chooses the shares itself; the sampler only sets the length of its runs.")


def _targets(config: Config, sources: dict[str, PreparedSource]) -> list[str]:
    """The sources whose mean loss is `report.metric`."""
    one = config.report.metric.partition("eval/loss/")[2]
    targets = [one] if one else evaluated(config.train, sources)
    for name in targets:
        if len(sources[name].holdout) < 2:
            raise UserError(
                f"source '{name}' has {len(sources[name].holdout)} held-out rows, and a search needs one to "
                f"choose on and another to confirm on. Raise mixture.sources.{name}.holdout."
            )
    return targets
