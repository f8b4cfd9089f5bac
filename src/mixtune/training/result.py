"""Export the model at the end of a training."""

from contextlib import ExitStack

from mixtune import console
from mixtune.export import hf
from mixtune.models import lazy
from mixtune.runs.folder import RunFolder
from mixtune.training.backends.base import WEIGHT
from mixtune.training.best_step import BestStep, Record
from mixtune.training.checkpoints import Checkpoints
from mixtune.training.model import Started


def export(
    model: Started, last: int, best_step: BestStep, saved: Checkpoints, folder: RunFolder, cache_dir: str
) -> None:
    """A collective: export the step that `train.select` asks for.

    Only rank 0 gets the weights, and no rank holds more than one whole tensor."""
    backend, world, selected = model.policy.backend, model.policy.world, best_step.selected
    with ExitStack() as sending:
        if selected is not None and selected != last:
            weights = saved.weights(selected) if world.is_main else {}
        else:
            state = sending.enter_context(backend.gathered())
            weights = {name: state[f"{WEIGHT}/{name}"] for name in backend.shapes if world.is_main}
        if model.spec.adapter.kind == "lora":  # These are few, and the others need not wait for the merge.
            weights = {name: lazy.read(value) for name, value in weights.items()}
            sending.close()
        buffers = hf.buffers_of(backend.objective.model)
        trained = hf.Trained(model.embeddings, weights, buffers, world.device)
        if model.tokenizer is not None:
            if best_step.best:
                _announce(best_step, best_step.best, last, folder)
            hf.export(model.spec, folder, model.tokenizer, trained, cache_dir)


def _announce(best_step: BestStep, best: Record, last: int, folder: RunFolder) -> None:
    is_exported, by = best_step.selected is not None, best_step.train.select_by
    folder.write_training(selected=best if is_exported else None)
    where = "and is exported" if is_exported else "but train.select=last exports the last"
    console.notice(f"step {best['step']} of {last} has the best {by}, {best[by]:.4g}, {where}.")
    first = folder.before_training()
    if by in first and best_step.is_better(first, best):
        console.notice(f"the model was better before training, when {by} was {first[by]:.4g}.")
