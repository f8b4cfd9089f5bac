"""Weights that change during a run, as a sampler or a mixture lists them."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import Section, key
from mixtune.errors import UserError, suggest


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


def check_weights(stages: list[Stage], section: str, sources: Mapping[str, Any]) -> None:
    """Refuse weights that leave nothing to draw, or that name a source which is not there."""
    trained = [name for name, source in sources.items() if source.weight != 0]
    for index, stage in enumerate(stages if sources else ()):
        where = f"{section}.stages.{index}.weights"
        for name in stage.weights:
            if name not in sources:
                raise UserError(f"{where}: there is no source '{name}'. {suggest(name, sources)}")
        if not any(stage.weights.get(name) for name in trained):
            raise UserError(
                f"{where} leaves nothing to train on. Give a weight above 0 to one of: {', '.join(trained)}."
            )
