"""The real command, with a last rank that dies while it writes a checkpoint, or cannot see them at all."""

import os
import signal

from mixtune import cli
from mixtune.tasks import ranks, train
from mixtune.training import checkpoints
from mixtune.training.checkpoints.writing import Writer
from mixtune.training.job import TrainingJob


def command():
    train._RANK_MAIN = f"{__name__}:rank_main"
    cli.main()


def rank_main(job: TrainingJob):
    fault, write, start = os.environ["FAULT"], Writer._write_file, checkpoints.Checkpoints.__init__

    def dying(self, path, tensors):
        if self.manifest["step"] == int(fault):
            write(self, path, dict(list(tensors.items())[:3]))
            os.kill(os.getpid(), signal.SIGKILL)
        return write(self, path, tensors)

    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        if fault == "blind":
            checkpoints.Checkpoints.__init__ = lambda self, where, *rest, **more: start(
                self, f"{where}-own", *rest, **more
            )
        else:
            Writer._write_file = dying
    ranks.main(job)
