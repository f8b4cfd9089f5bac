"""`train.score_every`: score the weights of a step on `inference.data`, with the live model."""

import dataclasses
import gc
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mixtune.config import chosen
from mixtune.config.keys import Affects
from mixtune.config.schema import Config
from mixtune.errors import UserError
from mixtune.inference import compatibility, entries
from mixtune.inference.job import Job
from mixtune.inference.targets.local import target as local
from mixtune.inference.work import Work
from mixtune.models import locate
from mixtune.runs import settings, text
from mixtune.runs.folder import RunFolder

if TYPE_CHECKING:
    from mixtune.data.tokenizer import Tokenizer
    from mixtune.models.load import Spec


def check(config: Config, has_fixed_defaults: bool) -> str | None:
    """Returns the `digest`."""
    compatibility.check_objective(config.inference, config.objective)
    if (key := digest(config, has_fixed_defaults)) is None:  # Or it has read the data.
        entries.read_through(config.inference, before_training=True)
    elif not has_fixed_defaults and not any(islice(entries.read_entries(config.inference.data), 1, 2)):
        raise UserError(
            "train.select_by: half of inference.data chooses the step and the other half is reported, so it "
            "needs at least two records."
        )
    return key


def digest(config: Config, has_fixed_defaults: bool) -> str | None:
    """A hash of all that the scores depend on, if they select the best step."""
    if not config.selects_by_scores:
        return None
    stated = chosen.without_fixed_defaults(config) if has_fixed_defaults else config
    shaping = {
        key: setting.value
        for key, setting in settings.settings(stated).items()
        if key.startswith("inference.") and not setting.is_default
        if setting.affects is Affects.OUTPUTS or key.startswith("inference.scoring.")
    }
    return text.digest(json.dumps([entries.read_through(config.inference, True), shaping]), 16)


@dataclasses.dataclass
class Scorer:
    """Runs in rank 0, on its device."""

    config: Config
    on_half: bool
    seen: list[int] | None  # The records that training has.

    def dtype(self, device: Any, trained_in: Any) -> Any:
        from mixtune.models.precision import DTYPES

        usual = DTYPES["fp32"] if device.type == "cpu" else trained_in
        return DTYPES.get(self.config.inference.precision, usual)

    def __call__(self, model: Any, spec: "Spec", tokenizer: "Tokenizer") -> dict[str, float]:
        import torch

        from mixtune.models import classifier

        def answer(work: Work) -> None:
            work.tokenizer = tokenizer
            local.answer(work, model, shown=False)

        config, part = self.config, entries.Part.CHOOSING if self.on_half else entries.Part.ALL
        info = locate.locate(config.model.name, config.model.revision, "model.name")
        info = dataclasses.replace(info, classes=list(spec.heads[0].classes) if spec.heads else [])
        torch.cuda.empty_cache()  # The engine sizes its batches by the memory that is free.
        with tempfile.TemporaryDirectory() as scratch, classifier.first_head(model, spec.heads, tokenizer):
            inference = dataclasses.replace(config.inference, model=None)
            try:
                job = Job(inference, config.model, config.seed, RunFolder(Path(scratch)), part=part)
                return job.scores(info, answer, None if self.seen is None else set(self.seen))
            finally:
                gc.collect()
