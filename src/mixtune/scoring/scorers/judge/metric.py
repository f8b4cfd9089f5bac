"""The judge needs a model, so `inference/judging.py` asks it, once all outputs are there."""

from mixtune.scoring.reader import Reader
from mixtune.scoring.scorer import Metric
from mixtune.scoring.scorers.judge import JudgeConfig


def create(config: JudgeConfig, reader: Reader) -> Metric:
    metric = Metric()
    metric.optional = ("judge",)
    return metric
