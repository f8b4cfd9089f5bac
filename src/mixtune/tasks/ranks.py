"""What every rank of a training runs."""

from mixtune.tasks.interim import Scorer
from mixtune.training import setup
from mixtune.training.job import TrainingJob


def main(job: TrainingJob) -> None:
    setup.train(job, Scorer(job.config, job.scores_half))
