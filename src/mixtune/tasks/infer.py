"""`task=infer`, and the last stage of `task=run`: score a model on `inference.data`."""

from mixtune.config.schema import Config
from mixtune.inference.job import Job
from mixtune.runs.folder import RunFolder


def job(config: Config, folder: RunFolder) -> Job:
    return Job(
        config.inference, config.model, config.seed, folder, config.task == "run", config.objective.kind
    )
