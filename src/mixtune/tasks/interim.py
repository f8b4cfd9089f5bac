"""`train.score_every`: score the weights of a step on `inference.data`, as the finished model will be."""

import dataclasses
import gc
import json
from itertools import islice
from pathlib import Path
from typing import Any

from mixtune.config import chosen
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.inference import entries, suiting
from mixtune.inference.job import Job
from mixtune.inference.targets import local
from mixtune.inference.work import Work
from mixtune.runs import settings, text
from mixtune.runs.folder import RunFolder

ON_ALL, ON_HALF = f"{__name__}:score", f"{__name__}:score_half"


def check(config: Config, has_fixed_defaults: bool) -> str | None:
    """Returns the `digest`."""
    suiting.check_objective(config.inference, config.objective.kind)
    if (found := digest(config, has_fixed_defaults)) is None:  # Or it has read the data.
        entries.read_through(config.inference, before_training=True)
    elif not has_fixed_defaults and not any(islice(entries.read_entries(config.inference.data), 1, 2)):
        raise UserError(
            "train.select_by: half of inference.data chooses the step and the other half is reported, so it "
            "needs at least two records."
        )
    return found


def digest(config: Config, has_fixed_defaults: bool) -> str | None:
    """Of all that the scores depend on, if steps are judged by them."""
    if not config.selects_by_scores:
        return None
    stated = chosen.without_fixed_defaults(config) if has_fixed_defaults else config
    shaping = {
        key: setting.value
        for key, setting in settings.settings(stated).items()
        if key.startswith("inference.") and not setting.is_default
        if not (setting.may_change or key == "inference.data.path") or key.startswith("inference.scoring.")
    }
    return text.digest(json.dumps([entries.read_through(config.inference, True), shaping]), 16)


def score_half(config: Config, scratch: Path, device: Any) -> dict[str, float]:
    return score(config, scratch, device, entries.Part.CHOOSING)


def score(
    config: Config, scratch: Path, device: Any, part: entries.Part = entries.Part.ALL
) -> dict[str, float]:
    """In rank 0, on its device: the metrics of the model that was exported into the folder `scratch`."""
    import torch

    def answer(work: Work) -> None:
        local.answer(work, local.load(work, str(device), work.engine), shown=False)

    inference = dataclasses.replace(config.inference, model=None)
    torch.cuda.empty_cache()  # The engine sizes its batches by the memory that is free.
    try:
        return Job(inference, config.model, config.seed, RunFolder(scratch), part=part).scores(answer)
    finally:
        gc.collect()
        if device.type == "cuda":  # The peak is reported as the training's, and FSDP plans by it.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
