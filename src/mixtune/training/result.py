"""Export the model at the end of a training."""

from contextlib import ExitStack
from dataclasses import dataclass

from mixtune import console
from mixtune.data.tokenizer import Tokenizer
from mixtune.export import hf
from mixtune.models import lazy, load
from mixtune.runs.folder import RunFolder
from mixtune.training.backends.base import WEIGHT, Backend
from mixtune.training.best_step import BestStep, Record
from mixtune.training.checkpoints import Checkpoints


@dataclass
class Result:
    """Every rank makes the same calls. Only rank 0 has the `tokenizer`, and gets the weights."""

    folder: RunFolder
    cache_dir: str
    spec: load.Spec
    embeddings: load.Embeddings
    tokenizer: Tokenizer | None
    backend: Backend
    checkpoints: Checkpoints
    best_step: BestStep

    def export(self, last: int) -> None:
        """Export the step that `train.select` asks for. No rank holds more than one whole tensor."""
        backend, world, selected = self.backend, self.backend.world, self.best_step.selected
        with ExitStack() as sending:
            if selected is not None and selected != last:
                weights = self.checkpoints.weights(selected) if world.is_main else {}
            else:
                state = sending.enter_context(backend.gathered())
                weights = {name: state[f"{WEIGHT}/{name}"] for name in backend.shapes if world.is_main}
            if self.spec.adapter.kind == "lora":  # These are few, and the others need not wait for the merge.
                weights = {name: lazy.read(value) for name, value in weights.items()}
                sending.close()
            buffers = hf.buffers_of(backend.objective.model)
            trained = hf.Trained(self.embeddings, weights, buffers, world.device)
            if self.tokenizer is not None:
                if self.best_step.best:
                    self._announce(self.best_step.best, last)
                hf.export(self.spec, self.folder, self.tokenizer, trained, self.cache_dir)

    def _announce(self, best: Record, last: int) -> None:
        is_exported, by = self.best_step.selected is not None, self.best_step.train.select_by
        self.folder.write_training(selected=best if is_exported else None)
        where = "and is exported" if is_exported else "but train.select=last exports the last"
        console.notice(f"step {best['step']} of {last} has the best {by}, {best[by]:.4g}, {where}.")
        first = self.folder.before_training()
        if by in first and self.best_step.is_better(first, best):
            console.notice(f"the model was better before training, when {by} was {first[by]:.4g}.")
