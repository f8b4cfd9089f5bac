"""What every rank of a training runs."""

from mixtune.training import setup
from mixtune.training.job import TrainingJob


def main(job: TrainingJob) -> None:
    if not job.config.train.score_every:  # Importing inference would delay the first step.
        return setup.train(job, None)
    from mixtune.tasks.interim import Scorer

    setup.train(job, Scorer(job.config, job.scores_half))
