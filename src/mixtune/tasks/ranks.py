"""What every rank of a training runs."""

from contextlib import ExitStack

from mixtune.config.objective import Format
from mixtune.training import setup
from mixtune.training.job import TrainingJob


def main(job: TrainingJob) -> None:
    config, scorer, rewarder = job.config, None, None
    # Importing inference delays the first step, so only a run that needs it does.
    with ExitStack() as stack:
        if config.train.score_every:
            from mixtune.tasks.interim import Scorer

            scorer = Scorer(config, job.scores_half, job.seen)
        if config.objective.examples is Format.PROMPTS:
            from mixtune.inference.rewards.process import RewardProcess

            rewarder = stack.enter_context(RewardProcess(config, job.sources, job.schedule.steps))
        setup.train(job, scorer, rewarder)
