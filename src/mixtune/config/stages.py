"""Weights that change during a run, as a sampler or a mixture lists them."""

import itertools
from dataclasses import dataclass

from mixtune.config.keys import Section, key
from mixtune.errors import UserError


@dataclass
class Stage(Section):
    until: float = key(1.0, "The fraction of the run at which this stage ends.", above=0, maximum=1)
    weights: dict[str, float] = key({}, "Weight per source during this stage; 0 where omitted.", minimum=0)


def check_order(stages: list[Stage], where: str) -> None:
    for index, (before, stage) in enumerate(itertools.pairwise(stages), 1):
        if stage.until <= before.until:
            raise UserError(
                f"{where}.stages.{index}.until is {stage.until:g}, but the stage before it ends at "
                f"{before.until:g}. List the stages in order, each with a larger `until`."
            )
    if stages and stages[-1].until != 1:
        raise UserError(
            f"{where}.stages.{len(stages) - 1}.until is {stages[-1].until:g}, which leaves the "
            "end of the run without weights. Set it to 1, or add a stage."
        )
