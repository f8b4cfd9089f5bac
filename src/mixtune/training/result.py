"""Take the weights out of a training: to score them while it runs, and to export them at its end."""

import pkgutil
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from mixtune import console
from mixtune.config.schema import Config
from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import Interrupted, JobFailed, UserError
from mixtune.export import hf
from mixtune.launch import stop
from mixtune.models import lazy, load
from mixtune.runs.folder import RunFolder
from mixtune.training import selection
from mixtune.training.backends import WEIGHT
from mixtune.training.loop import Loop


@dataclass
class Result:
    """Every rank makes the same calls. Only rank 0 has the `tokenizer`, and gets the weights."""

    config: Config
    spec: load.Spec
    embeddings: load.Embeddings
    tokenizer: Tokenizer | None
    loop: Loop

    @contextmanager
    def _trained(self, best: int | None = None) -> Iterator[hf.Trained]:
        """The weights as they are now, or at the step `best`. No rank holds more than one whole tensor."""
        backend, world = self.loop.backend, self.loop.world
        with ExitStack() as sending:
            if best is not None:
                weights = self.loop.checkpoints.weights(best) if world.is_main else {}
            else:
                state = sending.enter_context(backend.gathered())
                weights = {name: state[f"{WEIGHT}/{name}"] for name in backend.shapes if world.is_main}
            if self.spec.adapter.kind == "lora":  # These are few, and the others need not wait for the merge.
                weights = {name: lazy.read(value) for name, value in weights.items()}
                sending.close()
            yield hf.Trained(self.embeddings, weights, hf.buffers_of(backend.objective.model), world.device)

    def scores(self, scorer: str, step: int) -> dict[str, float]:
        """`scorer` names a function of the config, a run folder with a model/, and a device."""
        folder, found = self.loop.folder, dict[str, Any]()
        scratch = RunFolder(folder.path / ".scoring.partial")
        with self._trained() as trained:
            if self.tokenizer is not None:
                shutil.rmtree(scratch.path, ignore_errors=True)
                try:
                    with stop.deferred(
                        False
                    ):  # It may take longer than a scheduler waits for the checkpoint.
                        hf.export(
                            self.spec, folder, self.tokenizer, trained, self.config.cache_dir, scratch.model
                        )
                        score = pkgutil.resolve_name(scorer)
                        found["scores"] = score(self.config, scratch.path, self.loop.world.device)
                except Interrupted:
                    found["error"] = ""
                except (UserError, JobFailed) as error:
                    found["error"] = f"train.score_every: step {step} could not be scored: {error}"
                finally:
                    shutil.rmtree(scratch.path, ignore_errors=True)
        if "error" in (found := self.loop.world.from_main(found)):
            raise selection.Unscored(found["error"])
        return found["scores"]

    def export(self, last: int) -> None:
        """The step that `train.select` asks for, once `last` has been trained."""
        loop = self.loop
        selected = loop.checkpoints.standing.selected(self.config.train)
        with self._trained(None if selected == last else selected) as trained:
            if self.tokenizer is not None:
                if best := loop.checkpoints.standing.best:
                    self._announce(best, last)
                hf.export(self.spec, loop.folder, self.tokenizer, trained, self.config.cache_dir)

    def _announce(self, best: selection.Record, last: int) -> None:
        loop, train, by = self.loop, self.config.train, self.config.train.select_by
        loop.folder.write_training(selected=best if train.select == "best" else None)
        where = "and is exported" if train.select == "best" else "but train.select=last exports the last"
        console.notice(f"step {best['step']} of {last} has the best {by}, {best[by]:.4g}, {where}.")
        first = loop.folder.before_training()
        if by in first and selection.is_better(first, best, train):
            console.notice(f"the model was better before training, when {by} was {first[by]:.4g}.")
