"""The models that a training holds beside its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from mixtune.config.schema import Config
from mixtune.config.sources import BASE
from mixtune.config.training import Adapter
from mixtune.data.prepared import PreparedSource
from mixtune.models import load
from mixtune.runs import teachers


def spec_of(config: Config, teacher: Mapping[str, Any]) -> load.Spec:
    return load.Spec(teachers.model_of(config, teacher), Adapter(), 0, config.train.seq_len)


class Beside(NamedTuple):
    live: int = 0  # The parameters of the teachers that grade sampled replies, and so stay.
    cached: int = 0  # Those of the largest other teacher, which is gone before the first step.
    lends_initial: bool = False  # Whether the model that the run began with is run,
    keeps_initial: bool = False  # also after the first update.

    @staticmethod
    def of(config: Config, sources: Mapping[str, PreparedSource], found: teachers.Found) -> "Beside":
        named = {x.teacher for x in config.mixture.sources.values()}
        live = {x.teacher for name, x in config.mixture.sources.items() if sources[name].train.are_prompts}
        with torch.device("meta"):
            sizes = {
                name: load.build(spec_of(config, x), 0, empty_init=True).num_parameters()
                for name, x in found.items()
            }
        keeps = config.objective.keeps_initial_model or BASE in live
        cached = max((size for name, size in sizes.items() if name not in live), default=0)
        return Beside(sum(sizes.get(name or "", 0) for name in live), cached, keeps or BASE in named, keeps)
